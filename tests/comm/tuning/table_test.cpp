#include "comm/tuning/table.h"

#include <thread>

#include "base/error.h"
#include "comm/tuning/scratch_table.h"

namespace plait::comm {
namespace {

namespace fs = std::filesystem;

// For every test of this program: the user's own table is neither read nor written.
const int kNoUserTable = setenv("PLAIT_TUNING", "off", 1);

constexpr Method kRing = {Algorithm::kRing, 65536};
constexpr Method kTree = {Algorithm::kTree, 4096};

using TableTest = ScratchTable;

std::string with_entries(const std::string& entries) {
  return R"({"version": 1, "topologies": {"pair": {"all_reduce": [)" + entries + "]}}}";
}

template <class Action>
std::string refusal_of(const Action& action) {
  try {
    action();
  } catch (const UsageError& error) {
    return error.what();
  }
  return "not refused";
}

TEST_F(TableTest, AMissingFileIsNoTableAndCheckingLeavesNothing) {
  EXPECT_TRUE(load_choices("pair").empty());
  check_can_save(path_);
  EXPECT_TRUE(fs::is_empty(folder_));
}

TEST_F(TableTest, SavingKeepsWhatWasNotTunedAgain) {
  save_verdicts(path_, "trio", {{Collective::kBarrier, 0, kTree}});
  save_verdicts(path_, "pair",
                {{Collective::kAllReduce, 33, kRing},
                 {Collective::kAllReduce, 12, kRing},
                 {Collective::kAllReduce, 13, kRing},
                 {Collective::kBroadcast, 13, kRing}});
  const Choices saved = save_verdicts(
      path_, "pair", {{Collective::kAllReduce, 12, kTree}, {Collective::kAllReduce, 13}});
  EXPECT_EQ(saved, (Choices{{Collective::kBroadcast, 13, kRing},
                            {Collective::kAllReduce, 12, kTree},
                            {Collective::kAllReduce, 33, kRing}}));
  EXPECT_EQ(load_choices("pair"), saved);
  EXPECT_EQ(load_choices("trio"), (Choices{{Collective::kBarrier, 0, kTree}}));
  EXPECT_TRUE(load_choices("quartet").empty());
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_), {}), 1);
}

TEST_F(TableTest, WritersTakeTurnsAndReadersSeeWholeFiles) {
  constexpr int kWriters = 4;
  constexpr int kSaves = 5;
  std::vector<std::jthread> writers(kWriters);
  for (int writer = 0; writer < kWriters; ++writer) {
    writers[writer] = std::jthread([&, writer] {
      for (int save = 0; save < kSaves; ++save) {
        save_verdicts(path_, "pair", {{Collective::kReduce, writer * kSaves + save, kRing}});
        EXPECT_GT(read_table(path_)["pair"].size(), save);
      }
    });
  }
  writers.clear();
  EXPECT_EQ(load_choices("pair").size(), kWriters * kSaves);
}

TEST_F(TableTest, SavingMakesFoldersAndFollowsALink) {
  const fs::path deep = folder_ / "a/b/table.json";
  save_verdicts(deep, "pair", {});
  fs::create_symlink(deep, path_);
  save_verdicts(path_, "pair", {{Collective::kGather, 5, kTree}});
  EXPECT_TRUE(fs::is_symlink(path_));
  EXPECT_EQ(read_table(deep)["pair"].size(), 1);
}

TEST_F(TableTest, ReadsAByteOrderMarkAndWindowsLineEnds) {
  write("\xef\xbb\xbf" +
        with_entries("\r\n{\"bytes\": 1024, \"algorithm\": \"ring\", \"burst\": 65536}\r\n"));
  EXPECT_EQ(load_choices("pair"), (Choices{{Collective::kAllReduce, 10, kRing}}));
}

TEST_F(TableTest, PassesOverUnknownKeysAndTakesTheLastOfEqualOnes) {
  std::string others;
  for (int number = 0; number < 2000; ++number) {
    others += concat(R"("other )", number, R"(": {}, )");
  }
  write(concat(R"({"version": 1, "later": )", std::string(50, '['), std::string(50, ']'),
               R"(, "topologies": {)", others, R"("pair": {"all_reduce": [{"bytes": 1024, )",
               R"("algorithm": "tree", "algorithm": "ring", "burst": 65536, "later": 1}]}}})"));
  EXPECT_EQ(load_choices("pair"), (Choices{{Collective::kAllReduce, 10, kRing}}));
}

TEST_F(TableTest, AFlawedFileIsNamedAndNeverOverwritten) {
  const std::string entry = R"({"bytes": 8, "algorithm": "ring", "burst": 64})";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "is not JSON"},
      {"// Saving would lose this.\n" + with_entries(entry), "is not JSON at line 1"},
      {with_entries(entry).substr(0, 40), "is not JSON"},
      {std::string(100'000, '[') + std::string(100'000, ']'), "at its top. Give it \"version\""},
      {std::string((16 << 20) + 1, ' '), "more than the limit"},
      {R"({"version": 2, "anything": []})", "reads up to version 1. Upgrade Plait"},
      {R"({"version": 1e999})", "too large"},
      {R"({"version": 1})", "Give it \"topologies\""},
      {R"({"version": 1, "topologies": []})", "has [] at topologies. Write an object"},
      {R"({"version": 1, "topologies": {"pair": 3}})",
       R"(has 3 at topologies."pair". Write an object)"},
      {R"({"version": 1, "topologies": {"pair": {"send": []}}})",
       R"(at topologies."pair"."send". Put it under one of barrier, broadcast)"},
      {with_entries("7"), R"(has 7 at topologies."pair"."all_reduce"[0]. Give it "bytes")"},
      {with_entries(R"({"bytes": 12, "algorithm": "ring", "burst": 64})"),
       "[0].bytes. Write a power of two"},
      {with_entries(R"({"bytes": -8, "algorithm": "ring", "burst": 64})"),
       "[0].bytes. Write a power of two"},
      {with_entries(R"({"bytes": 8, "algorithm": "ring", "burst": 0})"),
       "[0].burst. Write a whole number from 1 to"},
      {with_entries(R"({"bytes": 8, "algorithm": "rng", "burst": 64})"),
       "[0].algorithm. There is no such algorithm"},
      {with_entries(R"({"bytes": 8, "algorithm": "direct", "burst": 64, "kernel": 1})"),
       "[0].kernel. Write true or false"},
      {with_entries(R"({"bytes": 8, "algorithm": "ring", "burst": 64, "kernel": true})"),
       "only all_reduce by direct and two_shot"},
      {with_entries(entry + ',' + entry),
       R"(has 8 at topologies."pair"."all_reduce"[1].bytes. Give one choice)"}};
  for (const auto& [text, flaw] : cases) {
    write(text);
    const std::string message = refusal_of([] { load_choices("another"); });
    EXPECT_PRED_FORMAT2(testing::IsSubstring, flaw, message);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, path_.string(), message);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "set PLAIT_TUNING", message);
    EXPECT_EQ(refusal_of([&] { save_verdicts(path_, "another", {}); }), message);
    EXPECT_TRUE(contents() == text) << flaw;
  }
}

TEST_F(TableTest, RefusesPlacesThatCannotHoldATable) {
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "cannot be read: Is a directory",
                      refusal_of([&] { read_table(folder_); }));
  write("a file");
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "Cannot save the table",
                      refusal_of([&] { check_can_save(path_ / "below.json"); }));
}

TEST_F(TableTest, ThePlaceFollowsTheSettings) {
  const auto place_with = [](const char* tuning, const char* cache, const char* home) {
    setenv("PLAIT_TUNING", tuning, 1);
    setenv("XDG_CACHE_HOME", cache, 1);
    setenv("HOME", home, 1);
    return table_path().value_or("none").string();
  };
  const auto check_all = [&] {
    const bool right = place_with("t.json", "/c", "/h") == "t.json" &&
                       place_with("off", "/c", "/h") == "none" &&
                       place_with("", "/c", "/h") == "/c/plait/tuning.json" &&
                       place_with("", "relative", "/h") == "/h/.cache/plait/tuning.json" &&
                       place_with("", "", "") == "none";
    _exit(right ? 0 : 1);
  };
  EXPECT_EXIT(check_all(), testing::ExitedWithCode(0), "");  // In a child, to spare this HOME.
}

}  // namespace
}  // namespace plait::comm
