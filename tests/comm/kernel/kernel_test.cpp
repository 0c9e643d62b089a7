#include <thread>

#include "comm/api/boundary.h"
#include "comm/kernel/kernel_rank.h"
#include "comm/net/two_hosts.h"
#include "comm/process.h"
#include "comm/window/window.h"

namespace plait::comm {
namespace {

namespace layout = kernel::layout;

// Built kernels rely on these. Another layout needs another number, and this one must stay served.
static_assert(PLAIT_KERNEL_LAYOUT == 1 && sizeof(plait_kernel_handle_t) == 120 &&
              sizeof(layout::Route) == 32 && sizeof(layout::Order) == 48 &&
              sizeof(layout::Slot) == 64 && offsetof(layout::Desk, watches) == 232 &&
              sizeof(layout::Desk) == 18688 && layout::kCounters == 288);
static_assert(offsetof(plait_kernel_handle_t, desk) == 32 && offsetof(layout::Slot, order) == 16 &&
              offsetof(layout::Order, offset) == 32 && offsetof(layout::Desk, is_asleep) == 144 &&
              offsetof(layout::Desk, slots) == 2304 && layout::kFirstChannel == 208 &&
              layout::Call::kSignalCount == layout::Call{11} &&
              layout::Fault::kSizes == layout::Fault{8});

constexpr kernel::Thread kThread;
constexpr plait_status_t kUsage = PLAIT_ERROR_USAGE;

Job kernel_job(int ranks, const std::function<void(KernelRank&, SharedStore&)>& body) {
  return {ranks, [&](SharedStore& store, const Group& group) {
            KernelRank own(store, group);
            body(own, store);
          }};
}

std::vector<int> peers_of(const kernel::Team& team) {
  std::vector<int> peers(team.size());
  for (int member = 0; member < team.size(); ++member) {
    peers[member] = team.peer(member);
  }
  return peers;
}

// Once by loads and stores, and once through the proxy.
class InKernel : public OnEachNet {};
INSTANTIATE_TEST_SUITE_P(Net, InKernel, testing::Values("shm", "tcp"),
                         [](const auto& info) { return std::string(info.param); });

TEST_P(InKernel, EveryCallWorks) {
  for (const int ranks : {1, 3}) {
    kernel_job(ranks, [](KernelRank& own, SharedStore&) { own.take_tour(); }).expect_success();
  }
}

TEST(Kernel, EveryCallWorksAcrossNamespacesAndClustersOfUnevenSize) {
  if (!TwoHosts::are_possible()) {
    GTEST_SKIP() << "This needs network namespaces, veth and iproute2.";
  }
  const Setting clusters("PLAIT_CLUSTERS", "0,1,0,1,0");
  Job(1, [](SharedStore&, const Group&) {
    const TwoHosts hosts({"10.7.0.1/24", "10.7.0.2/24"});
    Job(5, [&](SharedStore& store, const Group& group) {
      const int host = group.rank % 2;
      hosts.enter(host);
      KernelRank own(store, group, host == 1 ? "host" : "", PLAIT_REACH_NETWORK);
      own.take_tour();

      const kernel::Window window = own.open();
      const std::vector<std::vector<int>> nodes = {{0, 2, 4}, {1, 3}};
      const std::vector<std::vector<int>> rails = {{0, 1}, {2, 3}, {4}};
      EXPECT_EQ(peers_of(window.node()), nodes[host]);
      EXPECT_EQ(peers_of(window.across()), rails[own.rank / 2]);
      EXPECT_EQ(window.node().rank(), own.rank / 2);
      EXPECT_EQ(window.across().rank(), host);
      for (int peer = 0; peer < window.ranks(); ++peer) {
        EXPECT_EQ(window.pointer(peer) != nullptr, peer % 2 == host) << peer;
      }
      EXPECT_OK(plait_barrier(own.comm, nullptr));
    }).expect_success();
  }).expect_success();
}

TEST_P(InKernel, HostCallsShareItsSignals) {
  kernel_job(2, [](KernelRank& own, SharedStore&) {
    const auto* const words = static_cast<uint64_t*>(own.memory);
    if (own.rank == 0) {
      const kernel::Window window = own.open();
      EXPECT_OK(window.wait_signal(kThread, 1, 63, 1));
      EXPECT_OK(window.put_signal(kThread, words, 8, 1, 8, 63));
    } else {
      EXPECT_OK(plait_put_value(77, own.window, 0, 0, nullptr));
      EXPECT_OK(plait_signal(own.window, 0, 63, nullptr));
      EXPECT_OK(plait_wait_signal(own.window, 0, 63, 1, nullptr));
      EXPECT_EQ(words[1], 77);
    }
  }).expect_success();
}

// The peer is stopped, so the first get holds up the queue until four threads have filled it.
TEST(Kernel, AFullQueueWaitsAndWrapsRoundInOrder) {
  const Setting net("PLAIT_NET", "tcp");
  kernel_job(2, [](KernelRank& own, SharedStore& store) {
    constexpr int kThreads = 4;
    constexpr uint64_t kRounds = layout::kSlots;
    const kernel::Window window = own.open();
    if (own.rank == 1) {
      store.set("pid", concat(getpid()));
      EXPECT_OK(window.wait_signal(kThread, 0, 0, kThreads * kRounds));
      EXPECT_OK(window.barrier(kThread, window.world(), 0));
      return;
    }
    const pid_t peer = std::stoi(store.await("pid"));
    kill(peer, SIGSTOP);
    const std::jthread waker([&] {
      const auto& desk = *static_cast<layout::Desk*>(own.handle.desk);
      const auto start = Clock::now();
      while (kernel::platform::load(&desk.tickets) <
                 kernel::platform::load(&desk.served) + layout::kSlots + kThreads &&
             Clock::now() - start < kPatience / 2) {
        pause_polling(start);
      }
      EXPECT_LT(Clock::now() - start, kPatience / 2) << "The queue never filled.";
      kill(peer, SIGCONT);
    });
    kernel::launch(kThreads, 1, [&] {
      const size_t offset = 8 * kernel::Block().index();
      std::vector<uint64_t> seen(kRounds);
      for (uint64_t round = 0; round < kRounds; ++round) {
        EXPECT_OK(window.put_value(kThread, round, 1, offset));
        EXPECT_OK(window.get(kThread, &seen[round], 8, 1, offset));
        EXPECT_OK(window.signal(kThread, 1, 0));
      }
      EXPECT_OK(window.flush(kThread));
      std::vector<uint64_t> rounds(kRounds);
      std::iota(rounds.begin(), rounds.end(), 0);
      EXPECT_EQ(seen, rounds);
    });
    EXPECT_OK(window.barrier(kThread, window.world(), 0));
  }).expect_success();
}

// The peer has entered the barrier, but is stopped, so that the put cannot land.
TEST(Kernel, ABarrierWaitsForThePutsOfAnEarlierHandle) {
  const Setting net("PLAIT_NET", "tcp");
  kernel_job(2, [](KernelRank& own, SharedStore& store) {
    if (own.rank == 1) {
      store.set("process", Process::current().text());
      const kernel::Window window = own.open();
      window.barrier(kThread, window.world(), 0);
      store.await("over");
      plait_kernel_close(&own.handle);  // Its barrier may have failed too.
      return;
    }
    const Process peer = Process::parse(store.await("process"));
    api::window_of(own.window, "test").window->run(Access::wait(1, layout::kFirstBarrier, 1));
    kill(peer.pid, SIGSTOP);
    for (const auto start = Clock::now(); peer.state() != Process::State::kStopped;) {
      ASSERT_LT(Clock::now() - start, kPatience);
      pause_polling(start);
    }
    EXPECT_OK(own.open().put_value(kThread, 1, 1, 0));
    EXPECT_OK(plait_kernel_close(&own.handle));
    EXPECT_OK(plait_comm_set_timeout(own.comm, kBrief.count()));
    const kernel::Window window = own.open();
    own.expect(window.barrier(kThread, window.world(), 0), PLAIT_ERROR_TIMEOUT, "rank 1");
    kill(peer.pid, SIGCONT);
    store.set("over", "");
  }).expect_success();
}

// As a GPU leaves an order: without waking the proxy.
void queue_put_value(const KernelRank& own, uint64_t ticket, uint64_t value, uint64_t offset = 0) {
  layout::Slot& slot = static_cast<layout::Desk*>(own.handle.desk)->slots[ticket % layout::kSlots];
  slot.order = {layout::Call::kPutValue, 1, 0, nullptr, 0, offset, value};
  kernel::platform::store(&slot.turn, ticket + 1);
}

uint64_t take_tickets(const KernelRank& own, uint64_t count) {
  return kernel::platform::add(&static_cast<layout::Desk*>(own.handle.desk)->tickets, count);
}

// In each round an order that is not yet written holds up the one behind it.
TEST(Kernel, HostCallsFollowTheOrdersThatWereQueuedWhenTheyBecameReady) {
  const Setting net("PLAIT_NET", "tcp");
  kernel_job(2, [](KernelRank& own, SharedStore&) {
    Window& window = *api::window_of(own.window, "test").window;
    const kernel::Window in_kernel = own.open();
    for (const uint64_t round : {1, 2, 3}) {
      if (own.rank == 1) {
        EXPECT_OK(plait_wait_signal(own.window, 0, 0, round, nullptr));
        EXPECT_EQ(*in_kernel.local<uint64_t>(), round);
      } else {
        std::atomic<bool> is_ready = false;
        std::shared_ptr<Request> request;
        if (round == 1) {
          request =
              window.start(Access::signal(1, 0), {.is_ready = [&] { return is_ready.load(); }});
        }
        const uint64_t ticket = take_tickets(own, 2);
        queue_put_value(own, ticket + 1, round == 3 ? 0 : round);
        is_ready = true;
        if (round > 1) {
          request = window.start(round == 2 ? Access::flush(kAnyRank) : Access::put_value(3, 1, 0));
          EXPECT_OK(in_kernel.signal(kThread, 1, 0));  // Which in turn follows the host's call.
        }
        Communicator& peers = *own.comm->communicator;
        EXPECT_FALSE(peers.wait(*request, Duration(20))) << round;
        queue_put_value(own, ticket, 0);
        EXPECT_TRUE(peers.wait(*request, kPatience));
      }
      EXPECT_OK(plait_barrier(own.comm, nullptr));
    }
  }).expect_success();
}

// The queue is full, and its first order is written only once the proxy has gone to sleep again.
TEST(Kernel, FreeingAndDestroyingDeliverTheQueue) {
  const Setting net("PLAIT_NET", "tcp");
  for (const bool destroys : {false, true}) {
    kernel_job(2, [&](KernelRank& own, SharedStore& store) {
      if (own.rank == 0) {
        own.open();
        EXPECT_OK(plait_barrier(own.comm, nullptr));
        const uint64_t first = take_tickets(own, layout::kSlots);
        for (uint64_t word = 1; word < layout::kSlots; ++word) {
          queue_put_value(own, first + word, 7 + word, word * sizeof word);
        }
        uint32_t* const is_asleep = &static_cast<layout::Desk*>(own.handle.desk)->is_asleep;
        kernel::platform::wake(is_asleep);
        const auto start = Clock::now();
        do {
          ASSERT_LT(Clock::now() - start, kPatience / 2);
          std::this_thread::sleep_for(Duration(1));
        } while (std::atomic_ref(*is_asleep) == 0);
        queue_put_value(own, first, 7);
        EXPECT_OK(destroys ? plait_comm_destroy(std::exchange(own.comm, nullptr))
                           : plait_window_free(std::exchange(own.window, 0)));
        store.await("over");
        return;
      }
      EXPECT_OK(plait_barrier(own.comm, nullptr));
      const auto start = Clock::now();
      for (uint64_t word = 0; word < layout::kSlots; ++word) {
        while (kernel::platform::load(static_cast<uint64_t*>(own.memory) + word) != 7 + word) {
          ASSERT_LT(Clock::now() - start, kPatience / 2) << "Order " << word << " never came.";
          pause_polling(start);
        }
      }
      store.set("over", "");
    }).expect_success();
  }
}

TEST(Kernel, ClosingReturnsAnErrorThatWasNeverRead) {
  kernel_job(1, [](KernelRank& own, SharedStore&) {
    EXPECT_EQ(own.open().signal(kThread, 5, 0), kUsage);
    expect_refusal(plait_kernel_close(&own.handle), "[kernel signal] There is no peer 5.");
    EXPECT_EQ(own.handle.id, 0);
    EXPECT_OK(plait_comm_set_timeout(own.comm, kBrief.count()));
    EXPECT_EQ(own.open().wait_signal(kThread, 0, 0, 1), PLAIT_ERROR_TIMEOUT);
    expect_error(plait_kernel_close(&own.handle), PLAIT_ERROR_TIMEOUT, "[kernel wait_signal]");
  }).expect_success();
}

TEST_P(InKernel, BadInputIsRefusedAndTouchesNothing) {
  kernel_job(2, [](KernelRank& own, SharedStore&) {
    const kernel::Window window = own.open();
    const int peer = 1 - own.rank;
    const size_t end = own.bytes;
    uint64_t word = ~uint64_t{0};
    const auto refused = [&](plait_status_t status, const std::string& phrase) {
      own.expect(status, kUsage, phrase);
    };
    refused(window.put(kThread, &word, 8, peer, end - 7),
            concat("[kernel put] 8 bytes at offset ", end - 7,
                   " lie outside the window, which has ", end, " bytes."));
    refused(window.put_signal(kThread, &word, SIZE_MAX, peer, 8, 0), "lie outside");
    refused(window.get(kThread, &word, 8, peer, SIZE_MAX - 3), "[kernel get] 8 bytes at");
    refused(window.put_value(kThread, 1, peer, end), "[kernel put_value] 8 bytes at");
    refused(window.recv(kThread, end, 1, peer), "[kernel recv] 1 bytes at");
    refused(window.pointer(peer, end + 1) == nullptr ? kUsage : 0, "[kernel pointer] 0 bytes at");
    refused(window.put_value(kThread, 1, peer, 4), "The offset is 4. Use a multiple of 8.");
    refused(window.put(kThread, nullptr, 8, peer, 0), "The buffer of 8 bytes is null.");
    refused(window.put(kThread, &word, 8, 2, 0), "There is no peer 2. Use one from 0 to 1.");
    refused(window.flush(kThread, window.world().peer(2)), "[kernel flush] There is no peer -2.");
    refused(window.put_signal(kThread, &word, 8, peer, 0, 64),
            "[kernel put_signal] There is no signal 64. Use one from 0 to 63.");
    refused(window.signal(kThread, peer, -1), "[kernel signal] There is no signal -1.");
    refused(window.wait_signal(kThread, -1, 0, 1), "[kernel wait_signal] There is no peer -1.");
    refused(window.signal_count(peer, 64) == 0 ? kUsage : 0, "[kernel signal_count] There is no");
    refused(window.barrier(kThread, window.world(), 48), "no barrier 48. Use one from 0 to 47.");
    refused(window.send(kThread, &word, 8, peer, 16), "no channel 16. Use one from 0 to 15.");
    refused(window.send_recv(kThread, nullptr, 8, peer, 0, 8, peer), "[kernel send] The buffer");
    refused(window.send_recv(kThread, &word, SIZE_MAX, peer, 0, 8, peer),
            concat("[kernel send] ", SIZE_MAX, " bytes at offset 0 lie outside the window"));
    refused(own.rank == 0 ? window.send(kThread, &word, 8, 1) : window.recv(kThread, 0, 4, 0),
            own.rank == 0 ? "[kernel send] The size is 8 bytes here but 4 on rank 1. Give a send "
                            "and its receive one size."
                          : "[kernel recv] The size is 4 bytes here but 8 on rank 0.");

    // Every thread of a block hears of it, and the host of the first.
    kernel::launch(1, 3, [&] {
      EXPECT_EQ(window.put(kernel::Block(), &word, 8, peer, end), kUsage);
      EXPECT_EQ(window.signal(kernel::Block(), 5, 0), kUsage);
    });
    refused(kUsage, "[kernel put]");
    EXPECT_OK(window.send_recv(kThread, nullptr, 0, peer, end, 0, peer));
    EXPECT_OK(window.barrier(kThread, window.world(), 47));
    EXPECT_OK(plait_kernel_error(&own.handle));
    EXPECT_EQ(std::count(window.local<char>(), window.local<char>(end), 0), end);
    EXPECT_EQ(window.signal_count(peer, 0), 0);
  }).expect_success();
}

TEST_P(InKernel, AFreedWindowIsRefusedOnBothSides) {
  kernel_job(2, [](KernelRank& own, SharedStore& store) {
    const kernel::Window window = own.open();
    if (own.rank == 1) {
      EXPECT_OK(window.signal(kThread, 0, 0));
      EXPECT_OK(plait_window_free(std::exchange(own.window, 0)));
      store.set("freed", "");
      own.expect(window.put_value(kThread, 1, 0, 0), kUsage, "[kernel] The window was freed.");
      EXPECT_EQ(window.local(), nullptr);
    } else {
      store.await("freed");
      const plait_status_t put = window.put_value(kThread, 1, 1, 0);
      own.expect(put != 0 ? put : window.flush(kThread), kUsage, "The window was freed on rank 1");
      EXPECT_OK(window.wait_signal(kThread, 1, 0, 1));
      own.expect(window.wait_signal(kThread, 1, 0, 2), kUsage,
                 "[kernel wait_signal] The window was freed on rank 1. Free a window only once");
      own.expect(window.signal(kThread, 1, 0), kUsage, "[kernel signal] The window was freed");
      EXPECT_EQ(*window.local<uint64_t>(), 0);
    }
    EXPECT_OK(plait_barrier(own.comm, nullptr));
  }).expect_success();
}

// More threads wait than there are watches.
TEST_P(InKernel, WaitsOnADeadPeerEndWithItsName) {
  Job job = kernel_job(2, [](KernelRank& own, SharedStore& store) {
    const kernel::Window window = own.open();
    if (own.rank == 1) {
      store.await("waiting");
      raise(SIGKILL);
    }
    store.set("waiting", "");
    kernel::launch(layout::kWatches + 4, 1, [&] {
      const kernel::Block block;
      EXPECT_EQ(block.index() == 0   ? window.barrier(block, window.world(), 0)
                : block.index() == 1 ? window.send(block, nullptr, 0, 1)
                : block.index() == 2 ? window.recv(block, 0, 8, 1)
                                     : window.wait_signal(block, 1, 0, 1),
                PLAIT_ERROR_PEER_LOST);
    });
    own.expect(window.put_value(kThread, 1, 0, 0), PLAIT_ERROR_PEER_LOST, "rank 1");
    expect_error(plait_comm_async_error(own.comm), PLAIT_ERROR_PEER_LOST, "rank 1");
  });
  EXPECT_EQ(job.outcome(0), "ok");
}

TEST_P(InKernel, AWaitOnALatePeerTimesOutWithItsName) {
  kernel_job(2, [](KernelRank& own, SharedStore& store) {
    const kernel::Window window = own.open();
    if (own.rank == 0) {
      EXPECT_OK(plait_comm_set_timeout(own.comm, kBrief.count()));
      kernel::launch(1, 2, [&] {
        EXPECT_EQ(window.barrier(kernel::Block(), window.world(), 0), PLAIT_ERROR_TIMEOUT);
      });
      for (const char* phrase : {"[kernel barrier]", "rank 1 to join a kernel's barrier, send"}) {
        expect_error(plait_kernel_error(&own.handle), PLAIT_ERROR_TIMEOUT, phrase);
      }
      store.set("over", "");
    }
    store.await("over");
  }).expect_success();
}

TEST(Kernel, HandlesAreChecked) {
  kernel_job(1, [](KernelRank& own, SharedStore&) {
    plait_kernel_handle_t other = {};
    EXPECT_EQ(kernel::Window(other).signal(kThread, 0, 0), kUsage);
    expect_refusal(plait_kernel_open(own.window, 2, &other),
                   "[kernel_open] The layout is 2, but this library's newest is 1.");
    expect_refusal(plait_kernel_open(own.window + 1, 1, &other), "was freed, or never opened.");
    expect_refusal(plait_kernel_open(own.window, 1, nullptr), "`handle` is null.");
    own.open();
    expect_refusal(plait_kernel_open(own.window, 1, &own.handle),
                   "The window has a handle already.");
    other = own.handle;
    // As a kernel that crashed between taking its place in the queue and writing its order.
    kernel::platform::add(&static_cast<layout::Desk*>(other.desk)->tickets, 1);
    EXPECT_OK(plait_kernel_error(&other));
    EXPECT_OK(plait_kernel_close(&own.handle));
    expect_refusal(plait_kernel_error(&other), "The handle was closed, or never opened.");
    expect_refusal(plait_kernel_close(&other), "The handle was closed, or never opened.");

    const kernel::Window window = own.open();
    EXPECT_OK(plait_comm_destroy(std::exchange(own.comm, nullptr)));
    own.expect(window.wait_signal(kThread, 0, 0, 1), kUsage, "communicator was destroyed.");
  }).expect_success();
}

}  // namespace
}  // namespace plait::comm
