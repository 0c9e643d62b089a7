#include "plait/window.hpp"

#include <thread>

#include "comm/api/ranks.h"
#include "comm/conformance/windows.h"
#include "comm/equipped.h"
#include "comm/window/checks.h"

namespace plait::comm {
namespace {

using Windows = OnEachNet;
INSTANTIATE_ON_EACH_NET(Windows);

TEST_P(Windows, SignalsFollowTheirData) {
  Job(2, check_signals_follow_their_data).expect_success();
}

TEST_P(Windows, AGetSeesEarlierPutsAndNoLaterOneWithNoCallAtThePeer) {
  Job(2, check_a_get_sees_earlier_puts_and_no_later_one).expect_success();
}

TEST_P(Windows, MistakesTouchNothing) { Job(2, check_mistakes_touch_nothing).expect_success(); }

TEST_P(Windows, AFreedOneIsLeftAlone) {
  Job(2, check_a_freed_window_is_left_alone).expect_success();
}

TEST_P(Windows, ThreadsShareOne) {
  Job(2, [](Communicator& peers) {
    constexpr int kThreads = 3;
    const auto window = peers.open_window(size_t{16} * kThreads);
    const int peer = 1 - peers.rank();
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (int signal = 0; signal < kThreads; ++signal) {
      threads.emplace_back([&, signal] {
        for (uint64_t round = 1; round <= 100; ++round) {
          const size_t slot = size_t{2} * signal + round % 2;
          window->run(Access::put(&round, 8, peer, 8 * slot, signal));
          window->run(Access::wait(peer, signal, round));
          ASSERT_EQ(words_of(*window)[slot], round);
        }
      });
    }
    threads.clear();
    peers.run(Task::barrier());
  }).expect_success();
}

TEST_P(Windows, ACallThatIsNotReadyHoldsUpNoOtherAndNorDoesAWait) {
  Job(2, [](Communicator& peers) {
    const auto window = peers.open_window(8);
    const int peer = 1 - peers.rank();
    std::atomic<bool> is_ready = false;
    const auto late =
        window->start(Access::signal(peer, 0), {.is_ready = [&] { return is_ready.load(); }});
    const auto awaited = window->start(Access::wait(peer, 0, 1));
    window->run(Access::signal(peer, 1));
    window->run(Access::wait(peer, 1, 1));
    EXPECT_FALSE(peers.wait(*awaited, Duration(20)));
    peers.run(Task::barrier());
    is_ready = true;
    peers.wait(*awaited);
    peers.wait(*late);
  }).expect_success();
}

TEST_P(Windows, ACallThatKeepsItsTurnWaitsForOneThatIsNotReady) {
  Job(2, [](Communicator& peers) {
    const auto window = peers.open_window(8);
    const int peer = 1 - peers.rank();
    std::atomic<bool> is_ready = false;
    Access store = Access::put_value(7, peer, 0);
    Access signal = Access::signal(peer, 0);
    store.keeps_turn = signal.keeps_turn = true;
    window->start(store, {.is_ready = [&] { return is_ready.load(); }});
    EXPECT_FALSE(peers.wait(*window->start(signal), Duration(20)));
    is_ready = true;
    window->run(Access::wait(peer, 0, 1));
    EXPECT_EQ(*words_of(*window), 7);
    peers.drain();
  }).expect_success();
}

TEST_P(Windows, ARankThatFailsAndFreesItsWindowIsLost) {
  Job(2, [](SharedStore& store, const Group& group) {
    Communicator peers(store, group, kPatience);
    auto window = peers.open_window(8);
    exchange(store, group, "ready", "", kPatience);
    if (group.rank == 1) {
      peers.abort();
      window.reset();
      store.set("freed", "");
      store.await("outcome/0");
      return;
    }
    store.await("freed");
    window->run(Access::wait(1, 0, 1));
  }).expect({0}, {"PeerLost [wait_signal] Lost rank 1, which failed"});
}

TEST_P(Windows, WhatARankPutBeforeItLeftLandsAndItsLastLandingIsConfirmed) {
  Job(2, [](SharedStore& store, const Group& group) {
    constexpr size_t kWords = 100'003;
    auto peers = std::make_unique<Communicator>(store, group, kPatience);
    const auto window = peers->open_window(kWords * 8);
    const std::vector<uint64_t> input(kWords, 3);
    if (group.rank == 0) {
      window->run(Access::signal(1, 0));
      store.await("left");
      window->run(Access::flush(1));
      window->run(Access::wait(1, 0, 1));
      EXPECT_TRUE(std::equal(input.begin(), input.end(), words_of(*window)));
      window->run(Access::wait(1, 0, 2));
    }
    window->run(Access::wait(0, 0, 1));
    window->run(Access::put(input.data(), kWords * 8, 0, 0, 0));
    peers.reset();
    store.set("left", "");
    store.await("outcome/0");
    EXPECT_EQ(outcome_of([&] { window->run(Access::signal(0, 0)); }),
              "UsageError [signal] The window's communicator was destroyed.");
  }).expect({0}, {"PeerLost [wait_signal] Lost rank 1, which left"});
}

// Rank 0 waits for the dead rank, rank 1 for rank 0, and rank 2 is in a collective.
TEST_P(Windows, AWaitOnADeadRankNamesItToAll) {
  Job(4, [](SharedStore& store, const Group& group) {
    Communicator peers(store, group, kPatience);
    const auto window = peers.open_window(8);
    exchange(store, group, "ready", "", kPatience);
    if (group.rank == 3) {
      raise(SIGKILL);
    }
    const std::string outcome = outcome_of([&] {
      group.rank == 2 ? void(peers.run(Task::barrier()))
                      : window->run(Access::wait(group.rank == 0 ? 3 : 0, 0, 1));
    });
    store.set(concat("seen/", group.rank), "");
    for (int rank = 0; rank < 3; ++rank) {
      store.await(concat("seen/", rank));
    }
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "Lost rank 3: its process", outcome);
    EXPECT_THROW(peers.run(Task::barrier()), PeerLost);
    window->run(Access::put_value(1, group.rank, 0));
  }).expect({0, 1, 2}, {"PeerLost [put_value] Lost rank 3"});
}

TEST_P(Windows, ASignalThatNeverComesTimesOutWhileOthersDo) {
  Job(2, [](SharedStore& store, const Group& group) {
    Communicator peers(store, group, kPatience);
    const auto window = peers.open_window(0);
    if (group.rank == 1) {
      while (!store.find("outcome/0")) {
        window->run(Access::signal(0, 0));
        std::this_thread::sleep_for(Duration(5));
      }
      return;
    }
    peers.set_timeout(kBrief);
    window->run(Access::wait(1, 5, 2));
  }).expect({0}, {"Timeout [wait_signal] Waited 0.2 s for rank 1 to give signal 5 2 times in all"});
}

TEST(FarWindows, AGetOrAFlushNamesADeadOrFrozenRank) {
  const Setting net("PLAIT_NET", "tcp");
  for (const int fate : {SIGKILL, SIGSTOP}) {
    Job(2,
        [&](SharedStore& store, const Group& group) {
          Communicator peers(store, group, kPatience);
          const auto window = peers.open_window(8);
          exchange(store, group, "ready", "", kPatience);
          if (group.rank == 1) {
            raise(fate);
          }
          peers.set_timeout(fate == SIGSTOP ? kBrief : kPatience);
          for (uint64_t word = 0;;) {
            window->run(fate == SIGSTOP ? Access::get(&word, 8, 1, 0) : Access::put_value(1, 1, 0));
            window->run(Access::flush(1));
          }
        })
        .expect({0}, {fate == SIGSTOP ? "rank 1 (its process is stopped) to serve a get"
                                      : "Lost rank 1: its process"});
  }
}

TEST(FarWindows, JoinClustersWithAndWithoutADevice) {
  job_of({{2, "host"}, {2}}, [](Communicator& peers) {
    EXPECT_EQ(count_window_faults(peers), 0);
    const auto window = peers.open_window(8);
    for (int peer = 0; peer < 4; ++peer) {
      EXPECT_EQ(window->data_of(peer) != nullptr, peer / 2 == peers.rank() / 2);
    }
  }).expect_success();
}

TEST(WindowApi, RefusesWrongArgumentsAndFreedWindows) {
  on_ranks(2, [](plait_comm_t& comm, int rank) {
    plait_window_t window = 1;
    void* memory = nullptr;
    expect_refusal(plait_window_alloc(comm, 8 + rank, &memory, &window),
                   "The window has 8 bytes on rank 0 but 9 on rank 1. Give it one size");
    expect_refusal(plait_window_register(comm, rank == 0 ? &window : nullptr, 8, &window),
                   "On rank 1: `memory` is null.");
    expect_refusal(plait_window_alloc(comm, SIZE_MAX, &memory, &window), "holds at most");
    EXPECT_EQ(window, 0);
    EXPECT_OK(plait_window_free(window));
    expect_refusal(plait_flush(window, 0, nullptr), "Window 0 was freed, or never opened.");

    EXPECT_OK(plait_window_alloc(comm, 8, &memory, &window));
    expect_refusal(plait_signal(window, 0, PLAIT_SIGNALS, nullptr), "Use one from 0 to 63.");
    expect_refusal(plait_put_signal(memory, 8, window, 0, 0, -1, nullptr),
                   "[put_signal] There is no signal -1.");
    expect_refusal(plait_window_peer(window, 2, &memory), "The peer is 2.");
    EXPECT_OK(plait_group_start());
    expect_refusal(plait_signal(window, 0, 0, nullptr), "group");
    plait_group_end(nullptr);
    EXPECT_OK(plait_window_free(window));

    plait_window_t next = 0;
    EXPECT_OK(plait_window_alloc(comm, 8, &memory, &next));
    expect_refusal(plait_put_value(1, window, rank, 0, nullptr), "was freed, or never opened.");
    expect_refusal(plait_window_free(window), "was freed, or never opened.");
    EXPECT_OK(plait_comm_destroy(std::exchange(comm, nullptr)));
    plait_request_t request = nullptr;
    expect_refusal(plait_signal(next, 0, 0, &request), "communicator was destroyed.");
    EXPECT_EQ(*static_cast<uint64_t*>(memory), 0);
    EXPECT_OK(plait_window_free(next));
  });
}

TEST_P(Windows, TheCppClassMakesEveryCall) {
  on_ranks(3, [](plait_comm_t& handle, int rank) {
    ccl::Communicator comm(std::exchange(handle, nullptr));
    const int next = (rank + 1) % 3;
    const int previous = (rank + 2) % 3;
    Ints own = ints_of(rank, 5);
    ccl::Window<int32_t> shown(comm, own.data(), own.size());
    ccl::Window<int32_t> inbox(comm, 8);
    EXPECT_EQ(inbox.data_of(next) != nullptr, GetParam() == std::string("shm"));
    Ints fetched(3);
    ccl::Request request;
    shown.get(fetched.data(), 3, previous, 2, &request);
    request.wait();
    inbox.wait_signal(previous, 63, 2, &request);
    inbox.put(fetched.data(), 2, next, 3);
    inbox.put_value(0x100000001, next, 6);
    inbox.signal(next, 63);
    inbox.put_signal(&fetched[2], 1, next, 5, 63);
    inbox.flush();
    request.wait();
    EXPECT_EQ(Ints(inbox.data(), inbox.data() + inbox.size()),
              (Ints{0, 0, 0, 100 * next + 2, 100 * next + 3, 100 * next + 4, 1, 1}));
    EXPECT_THROW(inbox.put(own.data(), 2, next, 7), ccl::UsageError);
    comm.barrier();
  });
}

TEST(WindowApi, CollectivesOnAWindowNeedNoStaging) {
  Job(2, [](Communicator& peers) {
    constexpr size_t kWords = 10'001;
    const auto window = peers.open_window(kWords * 8);
    std::fill_n(words_of(*window), kWords, peers.rank() + 1);
    peers.run(Task::all_reduce(window->data(), window->data(), kWords, DataType::kUInt64, {}));
    EXPECT_EQ(std::count(words_of(*window), words_of(*window) + kWords, 3), kWords);
    EXPECT_EQ(peers.zero_copy_calls(), 1);
  }).expect_success();
}

}  // namespace
}  // namespace plait::comm
