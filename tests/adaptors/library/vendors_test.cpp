#include "adaptors/device/stand_ins.h"
#include "adaptors/library/checks.h"

namespace plait::comm {
namespace {

struct Maker {
  std::string adaptor;
  std::string file;
  std::string device;
  std::string summed;  ///< The types that the library itself adds.
  size_t variants = 1;

  std::string stand_in() const {
    return concat(PLAIT_BUILD_DIR "/stand-ins/", adaptor, "/lib", file, ".so");
  }
  std::string journal() const {
    const char* (*read)() = nullptr;
    SharedObject({stand_in()}, "").bind(read, "stand_in_journal");
    return read();
  }

  /// No rank has device 0, where a thread starts.
  Job job(
      int ranks, const std::function<void(Communicator&)>& body,
      const std::function<void(int)>& afterwards = [](int) {}) const {
    const Setting runtime("PLAIT_DEVICE_RUNTIME", stand_in_runtime(device));
    const Setting library("PLAIT_LIBRARY_FILE", stand_in());
    return {ranks, [&](SharedStore& store, const Group& group) {
              const std::string outcome = outcome_of([&] {
                Communicator peers(store, group, kPatience,
                                   {Device::open(device, group.rank + 1), adaptor});
                body(peers);
              });
              afterwards(group.rank);
              if (outcome != "ok") {
                throw std::runtime_error(outcome);
              }
            }};
  }
};

const std::string kWide = "int32 uint32 int64 uint64 float16 float32 float64";
const Maker kMakers[] = {
    {"nccl", "nccl", "cuda", "int8 uint8 " + kWide + " bfloat16", 10},
    {"rccl", "rccl", "hip", "int8 uint8 " + kWide + " bfloat16", 10},
    {"ixccl", "nccl", "cuda", kWide + " bfloat16", 7},
    {"duccl", "nccl", "cuda", kWide + " bfloat16", 7},
    {"mccl", "mccl", "maca", kWide + " bfloat16", 7},
    {"musaccl", "mccl", "musa", kWide},
    {"eccl", "eccl", "tops", "int32 uint32 float16 float32 bfloat16"},
    {"tccl", "tccl", "tx", ""},
    {"cncl", "cncl", "cnrt", "int32 uint32 int64 uint64 float16 float32 bfloat16"},
    {"hccl", "hccl", "ascend", "int32 float16 float32"},
    {"xccl", "bkcl", "cuda", ""},
};

const Maker& maker(const std::string& adaptor) {
  return *std::ranges::find(kMakers, adaptor, &Maker::adaptor);
}

class VendorLibraries : public testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(StandIn, VendorLibraries, testing::ValuesIn([] {
                           std::vector<std::string> names;
                           std::ranges::transform(kMakers, std::back_inserter(names),
                                                  &Maker::adaptor);
                           return names;
                         }()),
                         [](const auto& info) { return info.param; });

TEST_P(VendorLibraries, ConformAndEmulateWhatTheyLack) {
  const Maker& own = maker(GetParam());
  const auto left = [&](int rank) {
    EXPECT_TRUE(own.journal().starts_with(concat("join ", rank + 1))) << own.journal();
    EXPECT_TRUE(own.journal().ends_with(
        concat(own.adaptor == "hccl" ? "abort " : "leave ", rank + 1, '\n')))
        << own.journal();
  };
  // Sends can only wait for each other in a circle from three ranks on.
  const bool orders_sends = own.adaptor == "eccl" || own.adaptor == "hccl";
  own.job(orders_sends ? 3 : 2, expect_conformance, left).expect_success();
}

TEST_P(VendorLibraries, OfferOnlyWhatTheyHave) {
  const Maker& own = maker(GetParam());
  const Setting runtime("PLAIT_DEVICE_RUNTIME", stand_in_runtime(own.device));
  const Setting file("PLAIT_LIBRARY_FILE", own.stand_in());
  Job(1, [&](SharedStore&, const Group&) {
    const LibraryAdaptor adaptor = load_library_adaptor(own.adaptor);
    const Library library(adaptor, {0, 2, kPatience, "lo", "", Device::open(own.device, 1)});
    std::string summed;
    for (int index = 0; index < kDataTypes; ++index) {
      if (const auto type = static_cast<DataType>(index); library.supports(PLAIT_REDUCE, type)) {
        summed += concat(summed.empty() ? "" : " ", name_of(type));
      }
    }
    EXPECT_EQ(summed, own.summed);
    EXPECT_EQ(variants_of(adaptor).size(), own.variants);
  }).expect_success();
}

void spoil(Communicator& peers, const char* fault) {
  setenv("STAND_IN_FAULT", peers.rank() == 1 ? fault : "", 1);
  sum_zeros(peers);
}

TEST(VendorFaults, ARankThatDiesInsideIsNamedAndTheOthersAbort) {
  for (const char* adaptor : {"nccl", "cncl", "hccl", "xccl"}) {
    const Maker& own = maker(adaptor);
    own.job(
           2, [](Communicator& peers) { spoil(peers, "die"); },
           [&](int) { EXPECT_TRUE(own.journal().ends_with("abort 1\n")) << own.journal(); })
        .expect({0}, {"PeerLost", "Lost rank 1"});
  }
}

TEST(VendorFaults, TheLibrarysErrorReachesEveryRank) {
  const auto fail_with = [](const char* adaptor, const char* fault) {
    return maker(adaptor).job(2, [&](Communicator& peers) { spoil(peers, fault); });
  };
  std::array jobs = {fail_with("nccl", "refuse"), fail_with("nccl", "late"),
                     fail_with("cncl", "late"), fail_with("hccl", "late")};
  jobs[0].expect({0, 1}, {"In the nccl adaptor: ncclAllReduce gave error 3 (internal error). The "
                          "library's own log may say more."});
  for (Job& job : std::span(jobs).subspan(1)) {
    job.expect({0, 1}, {"A call on the stream gave error ", "(internal error)"});
  }
}

TEST(VendorFaults, ACallThatNeverReturnsTimesOut) {
  maker("nccl")
      .job(2,
           [](Communicator& peers) {
             sum_zeros(peers);
             peers.set_timeout(kBrief);
             spoil(peers, "block");
           })
      .expect({0, 1}, {"Timeout"});
}

TEST(VendorVariants, ApplyToOneCommunicatorEach) {
  const Setting users("NCCL_PROTO", "LL128");
  for (const auto& [adaptor, tree] : {std::pair("nccl", "Ring;allreduce:Tree"), {"rccl", "Tree"}}) {
    const Maker& own = maker(adaptor);
    own.job(2,
            [&](Communicator& peers) {
              EXPECT_EQ(peers.join_variants().size(), own.variants);
              for (const std::string& line :
                   {concat("algorithm= protocol=LL128 channels=0"),
                    concat("algorithm=", tree, " protocol=Simple channels=0"),
                    concat("algorithm= protocol=LL128 channels=8")}) {
                EXPECT_PRED_FORMAT2(testing::IsSubstring, line, own.journal());
              }
            })
        .expect_success();
  }
}

std::string outcome_of_loading(const char* adaptor, const std::function<void()>& first = [] {}) {
  return Job(1,
             [&](SharedStore&, const Group&) {
               first();
               load_library_adaptor(adaptor);
             })
      .outcome(0);
}

TEST(VendorFiles, OneThatIsMissingOrWrongIsNamed) {
  const std::string missing = outcome_of_loading("eccl");
  EXPECT_TRUE(
      missing.starts_with("UsageError [eccl] In the eccl adaptor: Cannot load libeccl.so ("))
      << missing;
  EXPECT_TRUE(
      missing.ends_with("Install Enflame's ECCL, and name its folder in LD_LIBRARY_PATH or "
                        "its file in PLAIT_LIBRARY_FILE."));
  const Setting file("PLAIT_LIBRARY_FILE", maker("mccl").stand_in());
  EXPECT_TRUE(outcome_of_loading("nccl").ends_with(
      "libmccl.so has no ncclSend. Check that it is the right library, and recent enough."));
}

TEST(VendorFiles, ACopyThatIsLoadedServes) {
  EXPECT_EQ(outcome_of_loading("rccl", [] { SharedObject({maker("rccl").stand_in()}, ""); }), "ok");
}

TEST(VendorFiles, ATableOfAnotherVersionIsRefused) {
  const auto age = [] {
    const_cast<plait_adaptor_t&>(find_adaptor(PLAIT_LIBRARY_ADAPTOR, "nccl")).version = 2;
  };
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "nccl has a table of version 2, but this Plait knows",
                      outcome_of_loading("nccl", age));
}

}  // namespace
}  // namespace plait::comm
