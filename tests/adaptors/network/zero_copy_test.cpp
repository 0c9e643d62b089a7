#include <poll.h>

#include "adaptors/device/stand_ins.h"
#include "adaptors/network/networks.h"
#include "comm/equipped.h"
#include "comm/measure/workload.h"
#include "comm/net/notices.h"

namespace plait::comm {
namespace {

using enum Collective;

constexpr size_t kPart = 70'001;  // Of int32, so just enough.
constexpr size_t kRoom = 5 * kPart * sizeof(int32_t);

class Registered {
 public:
  explicit Registered(Communicator& peers, size_t bytes = kRoom)
      : peers_(peers), buffers_(Buffers::of(peers, bytes)) {
    const bool on_device = peers.device() != nullptr;
    first =
        peers.register_memory(on_device ? buffers_.twins[0].get() : buffers_.first.get(), bytes);
    second =
        peers.register_memory(on_device ? buffers_.twins[1].get() : buffers_.second.get(), bytes);
  }

  // Checks the result, and returns how many calls went without a copy.
  uint64_t run(const Call& call, bool in_place = false) {
    const Workload workload(call, peers_.rank(), peers_.ranks(), buffers_, in_place);
    workload.reset();
    const uint64_t before = peers_.zero_copy_calls();
    peers_.wait(*peers_.start(workload.tasks()));
    EXPECT_EQ(workload.count_wrong(), 0) << call << (in_place ? " in place" : "");
    return peers_.zero_copy_calls() - before;
  }

  void run_all() {
    const int ranks = peers_.ranks();
    const bool is_alone = peers_.topology().host_of.back() == ranks - 1;
    for (const Collective collective : {kBroadcast, kAllGather, kAllReduce, kReduceScatter, kReduce,
                                        kGather, kScatter, kAllToAll, kAllToAllV}) {
      for (const bool in_place : {false, true}) {
        const int root = has_root(collective) && in_place ? ranks - 1 : 0;
        const bool is_served = reduces(collective) ? is_alone && collective != kReduce
                                                   : !in_place || collective < kAllToAll;
        EXPECT_EQ(run({collective, kInt, {}, root, kPart}, in_place), is_served)
            << name_of(collective) << (in_place ? " in place" : "");
      }
    }
    const auto& hosts = peers_.topology().host_of;
    const auto is_far = [&](int step) -> uint64_t {
      return hosts[(peers_.rank() + step) % ranks] != hosts[peers_.rank()];
    };
    EXPECT_EQ(run({kSend, kInt, {}, 0, kPart}), is_far(1) + is_far(ranks - 1));
  }

 private:
  Communicator& peers_;
  Buffers buffers_;

 public:
  std::shared_ptr<void> first;
  std::shared_ptr<void> second;
};

class ZeroCopyOn : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { SKIP_WITHOUT_NETWORK(GetParam()); }
};

INSTANTIATE_TEST_SUITE_P(Each, ZeroCopyOn, testing::Values("ucx", "verbs"),
                         [](const auto& info) { return info.param; });

TEST_P(ZeroCopyOn, EveryCallIsRightWhereverTheRanksAre) {
  for (const std::string hosts : {"0,1,2", "0,1,0", "0,1,1,2"}) {
    const Setting clusters("PLAIT_CLUSTERS", hosts);
    const Setting links("PLAIT_INTERFACE", hosts == "0,1,2" ? "lo,lo" : "");
    on_network("shm+" + GetParam(), hosts.size() / 2 + 1, [](Communicator& peers) {
      Registered(peers).run_all();
    }).expect_success();
  }
}

// Holds up whichever thread first touches the page of `address`.
void slow_down_page(void* address) {
  static char* page = nullptr;
  page = static_cast<char*>(address) - reinterpret_cast<uintptr_t>(address) % getpagesize();
  struct sigaction action = {};
  action.sa_flags = SA_RESETHAND;
  action.sa_handler = [](int) {
    poll(nullptr, 0, 100);
    mprotect(page, 1, PROT_READ | PROT_WRITE);
  };
  ASSERT_EQ(sigaction(SIGSEGV, &action, nullptr), 0);
  ASSERT_EQ(mprotect(page, 1, PROT_NONE), 0);
}

// The slow page is in the root's own block, or in that of its neighbour, which is the last.
TEST_P(ZeroCopyOn, NoBlockOfABroadcastIsPassedOnBeforeItHasLanded) {
  for (const std::string hosts : {"0,1,2", "0,1,2,0"}) {
    const Setting clusters("PLAIT_CLUSTERS", hosts);
    on_network("shm+" + GetParam(), hosts.size() / 2 + 1, [](Communicator& peers) {
      const auto memory = peers.allocate(kRoom);
      auto* const input = static_cast<int32_t*>(memory.get());
      const std::span output(input + 2 * kPart, kPart);
      const Values expected = values_of(0, kPart);
      if (peers.rank() == 0) {
        std::ranges::copy(expected, input);
        slow_down_page(peers.ranks() == 3 ? input : input + kPart - 1);
      }
      peers.run(Task::broadcast(input, output.data(), kPart, kInt, 0));
      EXPECT_TRUE(std::ranges::equal(output, expected));
      EXPECT_EQ(peers.zero_copy_calls(), 1);
    }).expect_success();
  }
}

TEST_P(ZeroCopyOn, WhatIsSmallOrNotRegisteredOnEveryRankIsStaged) {
  on_network(GetParam(), 2, [](Communicator& peers) {
    Registered buffers(peers);
    for (const Collective collective : {kAllGather, kAllToAllV, kSend}) {
      EXPECT_EQ(buffers.run({collective, kInt, {}, 0, 1001}), 0);
    }
    if (peers.rank() == 1) {
      buffers.second.reset();
    }
    EXPECT_EQ(buffers.run({kAllGather, kInt, {}, 0, kPart}), 0);
    EXPECT_EQ(buffers.run({kSend, kInt, {}, 0, kPart}), 1);  // To rank 0.
    EXPECT_EQ(
        Registered(peers).run({kAllReduce, DataType::kBFloat16, Reduction::kAverage, 0, 2 * kPart}),
        1);
  }).expect_success();
}

TEST_P(ZeroCopyOn, ASendWhoseTagIsNotYetWantedIsSetAside) {
  on_network(GetParam(), 2, [](Communicator& peers) {
    const auto memory = peers.allocate(kRoom);
    const std::span values(static_cast<int32_t*>(memory.get()), 2 * kPart);
    const Values expected = values_of(0, values.size());
    for (const int turn : {0, 1}) {
      const int tag = peers.rank() == 0 ? turn : 1 - turn;
      int32_t* const part = &values[tag * kPart];
      if (peers.rank() == 0) {
        std::copy_n(&expected[tag * kPart], kPart, part);
        peers.run(Task::send(part, kPart, kInt, 1, tag));
      } else {
        EXPECT_EQ(peers.run(Task::receive(part, kPart, kInt, kAnyRank, tag)), 0);
      }
    }
    EXPECT_TRUE(std::ranges::equal(values, expected));
    EXPECT_EQ(peers.zero_copy_calls(), 1);
  }).expect_success();
}

TEST_P(ZeroCopyOn, AReceiveOfAnotherSizeIsADisagreement) {
  on_network(GetParam(), 2, [](Communicator& peers) {
    const auto memory = peers.allocate(kRoom);
    peers.run(peers.rank() == 0 ? Task::send(memory.get(), kPart, kInt, 1)
                                : Task::receive(memory.get(), kPart + 1, kInt, 0));
  }).expect({1}, {"The ranks disagree"});
}

TEST_P(ZeroCopyOn, ARegistrationMayOutliveItsCommunicatorAndAFork) {
  on_network(GetParam(), 2, [](SharedStore& store, const Group& group) {
    auto peers = std::make_unique<Communicator>(store, group, kPatience);
    Registered buffers(*peers);
    if (fork() == 0) {
      buffers.first.reset();
      peers.reset();
      buffers.second.reset();
      _exit(0);
    }
    int status = -1;
    wait(&status);
    EXPECT_EQ(status, 0);
    EXPECT_EQ(buffers.run({kAllGather, kInt, {}, 0, kPart}), 1);
    peers.reset();
    buffers.first = buffers.second = nullptr;
    EXPECT_TRUE(GetParam() != "verbs" || verbs_stand_in().objects == 0);
  }).expect_success();
}

TEST_P(ZeroCopyOn, TheOfferOfASenderThatHasFailedIsNotTaken) {
  on_network(GetParam(), 2, [](SharedStore& store, const Group& group) {
    Communicator peers(store, group, kPatience);
    const auto memory = peers.allocate(kRoom);
    exchange(store, group, "allocated", "", kPatience);
    if (group.rank == 1) {
      const auto request = peers.start({Task::send(memory.get(), kPart, kInt, 0)});
      EXPECT_FALSE(peers.wait(*request, Duration(20)));
      peers.abort();
      peers.drain();
    }
    exchange(store, group, "aborted", "", kPatience);
    if (group.rank == 0) {
      EXPECT_PRED_FORMAT2(testing::IsSubstring, "Lost rank 1, which failed", outcome_of([&] {
                            peers.run(Task::receive(memory.get(), kPart, kInt, 1));
                          }));
    }
    exchange(store, group, "refused", "", kPatience);
  }).expect_success();
}

// How far the reads have come when the rank dies is left to chance.
TEST_P(ZeroCopyOn, SurvivorsMayFreeTheirBuffersAndShrink) {
  on_network(GetParam(), 3, [](SharedStore& store, const Group& group) {
    constexpr size_t kBytes = size_t{2} << 20;
    Communicator peers(store, group, kPatience);
    auto memory = peers.allocate(3 * kBytes);
    auto* const data = static_cast<char*>(memory.get());
    const Task task = Task::all_gather(data + group.rank * kBytes, data, kBytes, DataType::kUInt8);
    const std::string outcome = outcome_of([&] {
      for (peers.run(task); true;) {
        const auto request = peers.start({task});
        if (group.rank == 2 && !peers.wait(*request, Duration(0))) {
          raise(SIGKILL);
        }
        peers.wait(*request);
      }
    });
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "Lost rank 2: its process", outcome);
    memory.reset();
    EXPECT_EQ(Registered(*peers.shrink({2})).run({kAllGather, kInt, {}, 0, kPart}), 1);
  }).expect({0, 1}, {"ok"});
}

TEST(ZeroCopyOnUcx, LongCallsTakeSeveralRounds) {
  SKIP_WITHOUT_NETWORK("ucx");
  on_network("ucx", 2, [](Communicator& peers) {
    constexpr size_t kCount = (size_t{8} << 20) + 1001;
    Registered buffers(peers, kCount * 8);
    EXPECT_EQ(buffers.run({kBroadcast, DataType::kInt64, {}, 1, kCount}, true), 1);
    EXPECT_EQ(buffers.run({kAllReduce, DataType::kInt64, {}, 0, kCount / 2}, true), 1);
  }).expect_success();
}

TEST(ZeroCopyOnUcx, ReadsOnALinkThatDiesTakeAnother) {
  SKIP_WITHOUT_NETWORK("ucx");
  SKIP_WITHOUT_HOSTS();
  const std::array<Notices, 2> all_notices;
  on_two_ucx_links([&](Communicator& peers, const TwoHosts& hosts) {
    all_notices[peers.rank()].capture();
    Registered buffers(peers);
    EXPECT_EQ(buffers.run({kAllGather, kInt, {}, 0, kPart}), 1);
    if (peers.rank() == 1) {
      hosts.ip(1, "link set wire down");
    }
    sum_and_check(peers, 300'007);
    EXPECT_EQ(buffers.run({kAllGather, kInt, {}, 0, kPart}), 1);
    EXPECT_TRUE(all_notices[peers.rank()].have(concat("link from 10.7.0.", 1 + peers.rank())));
    EXPECT_FALSE(all_notices[peers.rank()].have("10.8.0."));
  });
}

class ZeroCopyOnVerbs : public testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT_NETWORK("verbs"); }

  // Rank 1 does `mischief` while rank 0 reads from it, and lets the reads go on afterwards.
  static Job while_read(Collective collective, const std::function<void(Communicator&)>& mischief) {
    return on_network("verbs", 2, [&](SharedStore& store, const Group& group) {
      Communicator peers(store, group, kPatience);
      verbs_stand_in().holds_reads = group.rank == 1;
      const auto memory = peers.allocate(kRoom);
      void* const data = memory.get();
      const auto request =
          peers.start({collective == kBroadcast ? Task::broadcast(data, data, kPart, kInt, 1)
                       : group.rank == 1        ? Task::send(data, kPart, kInt, 0)
                                                : Task::receive(data, kPart, kInt, 1)});
      for (const auto start = Clock::now();
           group.rank == 0 && verbs_stand_in().reads_begun == 0 && !request->is_done();) {
        pause_polling(start);
      }
      exchange(store, group, "reading", "", kPatience);
      if (group.rank == 1) {
        mischief(peers);
        verbs_stand_in().holds_reads = false;
      }
      peers.wait(*request);
    });
  }
};

TEST_F(ZeroCopyOnVerbs, DeviceBuffersAreReadThroughDmaBufsAndNothingIsStaged) {
  const Setting net("PLAIT_NET", "shm+verbs-uc");
  const Setting runtime("PLAIT_DEVICE_RUNTIME", stand_in_runtime("cuda"));
  const auto run_all = [](Communicator& peers) {
    Registered buffers(peers);
    const VerbsControls& nic = verbs_stand_in();
    EXPECT_EQ(nic.dmabufs, peers.device() ? 3 : 0);  // With the room for operands.
    for (const Collective collective : {kAllGather, kAllReduce, kSend}) {
      const uint64_t sent = nic.bytes_sent;
      const uint64_t staged = peers.staged_bytes();
      if (buffers.run({collective, kInt, {}, 0, kPart}) > 0 && peers.ranks() == 2) {
        EXPECT_LT(nic.bytes_sent - sent, kPart);
        EXPECT_EQ(peers.staged_bytes(), staged);
      }
    }
    buffers.run_all();
  };
  const auto prepare = [](int) { verbs_stand_in(); };
  job_of({{1, "cuda"}, {1, "cuda"}}, run_all, prepare).expect_success();
  job_of({{2, "cuda"}, {1}}, run_all, prepare).expect_success();
}

TEST_F(ZeroCopyOnVerbs, MemoryThatTheNicCannotReachIsNamedOnAll) {
  const Setting net("PLAIT_NET", "verbs");
  const Setting runtime("PLAIT_DEVICE_RUNTIME", stand_in_runtime("cnrt"));
  const auto try_to_register = [](Communicator& peers) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring,
                        "UsageError [register] On rank 1: In the verbs adaptor: Cannot register "
                        "1400020 bytes of cnrt memory, which needs DMA-BUF or a peer memory module",
                        outcome_of([&] { const Registered buffers(peers); }));
    sum_and_check(peers, 1001);
  };
  job_of({{1}, {1, "cnrt"}}, try_to_register, [](int) { verbs_stand_in(); }).expect_success();
}

TEST_F(ZeroCopyOnVerbs, PagesThatAForkWouldMoveAreRefused) {
  on_network("verbs", 2, [](Communicator& peers) {
    verbs_stand_in().is_fork_safe = false;
    const auto shared = peers.allocate(1001);
    const size_t page = getpagesize();
    const std::shared_ptr<void> own(std::aligned_alloc(page, 2 * page), free);
    peers.register_memory(own.get(), page);
    EXPECT_PRED_FORMAT2(testing::IsSubstring,
                        "bytes of host memory: on this kernel a fork may take its pages from the "
                        "NIC. Use plait_mem_alloc, register whole pages, or set RDMAV_FORK_SAFE=1.",
                        outcome_of([&] { peers.register_memory(own.get(), page + 1); }));
  }).expect_success();
}

TEST_F(ZeroCopyOnVerbs, APeerThatDiesOrAbortsWhileItIsReadIsNamed) {
  for (const Collective collective : {kBroadcast, kSend}) {
    while_read(collective, [](Communicator&) {
      raise(SIGKILL);
    }).expect({0}, {"PeerLost", "Lost rank 1: its process", "died or exited"});
    while_read(collective, [](Communicator& peers) {
      peers.abort();
      peers.drain();
    }).expect({0}, {"PeerLost", "Lost rank 1, which failed: The communicator was aborted."});
  }
}

TEST_F(ZeroCopyOnVerbs, ALinkThatCanNoLongerReadIsNamedOrReplaced) {
  const auto cut = [](Communicator&) { verbs_stand_in().cut_pair = 1; };
  const Notices notices;
  Job(1, [&](SharedStore&, const Group&) {
    notices.capture();
    while_read(kBroadcast, cut)
        .expect({0, 1}, {"PeerLost",
                         "Lost rank 1, whose buffer cannot be read. Reads on the link "
                         "from 127.0.0.1 to rank 1 at 127.0.0.1 have ended: The NIC reports"});
    const Setting links("PLAIT_INTERFACE", "lo,lo");
    while_read(kSend, cut).expect_success();
  }).expect_success();
}

}  // namespace
}  // namespace plait::comm
