#include <future>
#include <sstream>

#include "adaptors/device/stand_ins.h"
#include "adaptors/library/checks.h"
#include "comm/window/window.h"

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
    EXPECT_PRED_FORMAT2(testing::IsSubstring,
                        concat(own.adaptor == "hccl" ? "abort " : "leave ", rank + 1, '\n'),
                        own.journal());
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

// --- Windows ---

/// The window starts with one number from each rank, which all put there and then sum in place.
void expect_puts_and_sums(Communicator& peers, Window& window) {
  const Device& device = *window.device();
  const int ranks = peers.ranks();
  const size_t bytes = ranks * sizeof(uint64_t);
  const auto pinned = device.allocate_pinned(bytes);
  const auto* const seen = reinterpret_cast<const uint64_t*>(pinned.get());
  for (int peer = 0; peer < ranks; ++peer) {
    window.run(Access::put_value(peers.rank() + 10 * peer, peer, peers.rank() * sizeof(uint64_t)));
    window.run(Access::signal(peer, 3));
  }
  for (int peer = 0; peer < ranks; ++peer) {
    window.run(Access::wait(peer, 3, 1));
  }
  const auto sum = [&](size_t offset) {
    Task task = Task::all_reduce(window.data() + offset, window.data(), ranks, DataType::kUInt64,
                                 Reduction::kSum);
    task.on_device = true;
    peers.run(task);
    window.run(Access::get(pinned.get(), bytes, peers.rank(), 0));
  };
  const uint64_t calls = peers.library_calls();
  sum(0);
  EXPECT_EQ(peers.library_calls(), calls + 1);
  for (int slot = 0; slot < ranks; ++slot) {
    EXPECT_EQ(seen[slot], ranks * slot + 5 * ranks * (ranks - 1));
  }
  // The others add zeros, from another place, which a library with windows must not be given.
  sum(peers.rank() == 0 ? 0 : 512);
  EXPECT_EQ(peers.library_calls(), calls + (window.in_library() != nullptr ? 1 : 2));
  EXPECT_EQ(seen[1], ranks + 5 * ranks * (ranks - 1));
  peers.run(Task::barrier());
}

TEST(VendorWindows, TheLibraryMakesThemAndGivesThePeersThatItReaches) {
  const Maker& own = maker("nccl");
  const auto body = [&](Communicator& peers) {
    const auto window = peers.open_window(5000, true);
    ASSERT_NE(window->in_library(), nullptr);
    int (*find_peer)(void*, size_t, int, void**) = nullptr;
    SharedObject({own.stand_in()}, "").bind(find_peer, "ncclGetPeerDevicePointer");
    for (int peer = 0; peer < 4; ++peer) {
      void* address = nullptr;
      EXPECT_EQ(find_peer(window->in_library()->handle, 0, peer, &address), 0);
      EXPECT_EQ(window->data_of(peer), address);
      EXPECT_EQ(address != nullptr, peer / 2 == peers.rank() / 2);
    }
    expect_puts_and_sums(peers, *window);
  };
  own.job(4, body).expect_success();
}

TEST(VendorWindows, CloseOnceAllRanksHaveLetGoAndMayOutliveTheCommunicator) {
  const Maker& own = maker("nccl");
  std::shared_ptr<Window> kept;
  const auto events = [&] {
    std::string words;
    std::istringstream lines(own.journal());
    for (std::string line; std::getline(lines, line);) {
      words += line.substr(0, line.find(' ') + 1);
    }
    return words;
  };
  const auto body = [&](Communicator& peers) {
    auto first = peers.open_window(64, true);
    if (peers.rank() == 0) {
      first.reset();
    }
    kept = peers.open_window(64, true);
    EXPECT_EQ(events(), "join allocate register allocate register ");
    first.reset();
    EXPECT_EQ(peers.open_window(64, false)->in_library(), nullptr);
    EXPECT_THROW(peers.open_window(64 + peers.rank(), true), UsageError);
  };
  const auto afterwards = [&](int) {
    EXPECT_TRUE(events().ends_with("register deregister free allocate free ")) << events();
    kept.reset();
    EXPECT_TRUE(events().ends_with("allocate free leave free ")) << events();
  };
  own.job(2, body, afterwards).expect_success();
}

TEST(VendorWindows, WaitForTheirTurnOnTheDevice) {
  const Maker& own = maker("nccl");
  const auto body = [&](Communicator& peers) {
    Turns::Place earlier = peers.device()->library_turns().join();
    auto opened = std::async(std::launch::async, [&] { return peers.open_window(64, true); });
    EXPECT_EQ(opened.wait_for(Duration(50)), std::future_status::timeout);
    EXPECT_EQ(own.journal().find("allocate"), std::string::npos);
    earlier.reset();
    EXPECT_NE(opened.get()->in_library(), nullptr);
  };
  own.job(2, body).expect_success();
}

TEST(VendorWindows, ArePlaitsOwnIfTheLibraryHasNone) {
  const Setting fault("STAND_IN_FAULT", "decline");
  for (const std::string adaptor : {"nccl", "rccl", "cncl"}) {
    const auto body = [&](Communicator& peers) {
      testing::internal::CaptureStderr();
      const auto window = peers.open_window(5000, true);
      EXPECT_EQ(testing::internal::GetCapturedStderr().find(
                    "[window] nccl makes no windows on these devices, so Plait does.") !=
                    std::string::npos,
                adaptor == "nccl" && peers.rank() == 0);
      EXPECT_EQ(window->in_library(), nullptr);
      EXPECT_NE(window->data_of(1 - peers.rank()), nullptr);
      expect_puts_and_sums(peers, *window);
    };
    maker(adaptor).job(2, body).expect_success();
  }
}

TEST(VendorWindows, ALibraryThatFailsOrHangsFailsEveryRank) {
  const auto open_with = [](const char* fault, Duration timeout = kPatience) {
    return maker("nccl").job(2, [&](Communicator& peers) {
      peers.set_timeout(timeout);
      setenv("STAND_IN_FAULT", peers.rank() == 1 ? fault : "", 1);
      peers.open_window(64, true);
    });
  };
  std::array jobs = {open_with("die"), open_with("refuse"), open_with("block", 4 * kBrief)};
  jobs[0].expect({0}, {"PeerLost", "Lost rank 1"});
  jobs[1].expect({0, 1}, {"ncclCommWindowRegister gave error 3 (internal error)."});
  jobs[2].expect({0, 1}, {" for nccl to make a window. Turn on that library's own logging"});
}

TEST(VendorWindows, TheirEntriesComeTogetherOrNotAtAll) {
  const Setting file("PLAIT_LIBRARY_FILE", maker("nccl").stand_in());
  const auto cut_at = [](size_t bytes) {
    return outcome_of_loading("nccl", [&] {
      const_cast<plait_adaptor_t&>(find_adaptor(PLAIT_LIBRARY_ADAPTOR, "nccl")).bytes = bytes;
    });
  };
  EXPECT_EQ(cut_at(offsetof(plait_library_adaptor_t, allocate_window)), "ok");
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "lacks the entry `close_window`",
                      cut_at(offsetof(plait_library_adaptor_t, close_window)));
}

}  // namespace
}  // namespace plait::comm
