#include "comm/tuning/tuner.h"

#include <algorithm>

#include "comm/job.h"
#include "comm/tuning/scratch_table.h"
#include "comm/tuning/search.h"

namespace plait::comm {
namespace {

using TunerTest = ScratchTable;

const TuningRange kRange = {.collectives = {Collective::kAllGather, Collective::kSend},
                            .least_bytes = 3000,
                            .most_bytes = 7000};
// No search tries this burst.
constexpr Method kOdd = {Algorithm::kRing, 4160};

/// Checks that `communicator` follows the saved table in the classes of `kRange` and beside them.
void expect_follows_table(Communicator& communicator) {
  const Choices saved = load_choices(communicator.signature());
  for (int size_class = 9; size_class <= 13; ++size_class) {
    const Call call = largest_call(Collective::kAllGather, size_class);
    const auto choice = std::ranges::find(saved, size_class, &Choice::size_class);
    EXPECT_EQ(communicator.method_for(call),
              choice == saved.end() ? communicator.modelled_method(call) : choice->method);
    EXPECT_EQ(communicator.method_for(call) == kOdd, size_class == 13);
  }
}

TEST_F(TunerTest, RanksAgreeAndTheTableIsSavedAndReused) {
  Job(3, [&](Communicator& communicator) {
    if (communicator.rank() == 0) {
      save_verdicts(path_, communicator.signature(),
                    {{Collective::kAllGather, 11, kOdd}, {Collective::kAllGather, 13, kOdd}});
    }
    const std::vector<Verdict> verdicts = tune(communicator, kRange);
    ASSERT_EQ(verdicts.size(), 3);  // Parts of 1000 to 2333 bytes.
    EXPECT_EQ(verdicts.front().size_class, 10);
    EXPECT_EQ(revised({{Collective::kAllGather, 13, kOdd}}, verdicts),
              load_choices(communicator.signature()));
    expect_follows_table(communicator);
  }).expect_success();
  Job(3, expect_follows_table).expect_success();
}

TEST_F(TunerTest, TheKernelIsOpenedByATableThatNamesItAndByTuningAllReduces) {
  constexpr Method kKernel = {.algorithm = Algorithm::kTwoShot, .burst = 4160, .kernel = true};
  const Call call = largest_call(Collective::kAllReduce, 12);
  Job(2, [&](Communicator& communicator) {
    communicator.set_choices({{call.collective, 12, kKernel}});
    EXPECT_EQ(communicator.method_for(call), communicator.modelled_method(call));
    tune(communicator, {{call.collective}, 8, 8});
    communicator.set_choices({{call.collective, 12, kKernel}});
    EXPECT_EQ(communicator.method_for(call), kKernel);
    if (communicator.rank() == 0) {
      save_verdicts(path_, communicator.signature(), {{call.collective, 12, kKernel}});
    }
  }).expect_success();
  Job(2, [&](Communicator& communicator) {
    EXPECT_EQ(communicator.method_for(call), kKernel);
    EXPECT_EQ(Stopwatch(communicator, Buffers::ordinary(4096)).count_wrong(call, true, {}), 0);
  }).expect_success();
  // Any reader of version 1 knows this name.
  EXPECT_PRED_FORMAT2(testing::IsSubstring, R"("algorithm": "two_shot")", contents());
}

TEST_F(TunerTest, AFailureToSaveReachesEveryRankAndHarmsNone) {
  write("a file");
  setenv("PLAIT_TUNING", (path_ / "below.json").c_str(), 1);
  Job(3, [&](Communicator& communicator) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring,
                        "UsageError [tuning] Cannot save the table " + path_.string(),
                        outcome_of([&] { tune(communicator, kRange); }));
    communicator.run(Task::barrier());
  }).expect_success();
}

TEST_F(TunerTest, ACorruptTableStopsEveryRankFromConnecting) {
  write("{");
  Job(2, [](Communicator&) {}).expect({0, 1}, {"UsageError", path_.string(), "is not JSON"});
}

TEST_F(TunerTest, WorksWithoutATableAndRefusesAFallingRange) {
  setenv("PLAIT_TUNING", "off", 1);
  Job(2, [](Communicator& communicator) {
    EXPECT_EQ(tune(communicator, {.least_bytes = 1, .most_bytes = 1}).size(),
              kTunedCollectives.size());
    EXPECT_THROW(tune(communicator, {.least_bytes = 9, .most_bytes = 8}), UsageError);
  }).expect_success();
  EXPECT_FALSE(std::filesystem::exists("off"));
}

}  // namespace
}  // namespace plait::comm
