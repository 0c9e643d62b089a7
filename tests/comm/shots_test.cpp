// The all-reduce kernel on the CPU.
#include <random>
#include <thread>

#include "comm/job.h"
#include "comm/measure/bench.h"
#include "comm/values.h"

namespace plait::comm {
namespace {

class Shots : public testing::TestWithParam<std::string> {
 protected:
  static Method method(size_t burst) {
    Method named = *find_method(GetParam());
    named.burst = burst;
    return named;
  }

  static void sum(Communicator& peers, size_t count, const std::optional<Method>& method = {}) {
    Values memory(room_for(count, 1));
    run_and_check(peers, {.call = {Collective::kAllReduce, kInt, {}, 0, count}, .method = method},
                  count % 2 == 1, memory.data());
  }

  /// Rank 1 of 3 does `instead` while the others sum.
  static Job beside(const std::function<void(Communicator&)>& instead) {
    return {3, [&](Communicator& peers) { peers.rank() == 1 ? instead(peers) : sum(peers, 8); }};
  }

 private:
  Setting forced_{"PLAIT_ALGORITHM", GetParam()};
};

INSTANTIATE_TEST_SUITE_P(Kernel, Shots, testing::Values("kernel_one_shot", "kernel_two_shot"),
                         [](const auto& info) { return info.param; });

TEST_P(Shots, AwkwardCountsAreRightInPlaceAndApart) {
  for (const int ranks : {2, 3, 7}) {
    Job(ranks, [&](Communicator& peers) {
      EXPECT_EQ(name_of(peers.method_for({Collective::kAllReduce})), GetParam());
      EXPECT_FALSE(peers.method_for({Collective::kReduce}).kernel);
      for (const size_t count : {0, 1, 2, 15, 16, 17, 59, 60, 61, 250, 251, 1000, 4001}) {
        for (const size_t burst : {1, 1000, 1 << 30}) {
          sum(peers, count, method(count > 300 && burst == 1 ? 300 : burst));
        }
      }
      const size_t count = ranks == 2 ? 700'000 : 70'000;  // The first is more than its window.
      sum(peers, count, method(1 << 16));
      sum(peers, count + 1, method(1 << 30));
    }).expect_success();
  }
}

TEST_P(Shots, EveryTypeAndReductionIsRight) {
  Job(3, [](Communicator& peers) {
    const Stopwatch stopwatch(peers, Buffers::ordinary(8 * 301));
    for (int index = 0; index < kDataTypes * kReductions; ++index) {
      const Call call = {Collective::kAllReduce, static_cast<DataType>(index / kReductions),
                         static_cast<Reduction>(index % kReductions), 0, index % 2 ? 301U : 29U};
      if (reducer_for(call.type, call.reduction).reduce != nullptr) {
        EXPECT_EQ(stopwatch.count_wrong(call, index % 3 == 0, method(256)), 0) << call;
      }
    }
  }).expect_success();
}

// Values from 1/128 to 256 in size, whose sum depends on the order and on where it is rounded.
TEST_P(Shots, GivesTheBitsOfTheSchedule) {
  Job(5, [](Communicator& peers) {
    std::minstd_rand random(peers.rank() + 1);
    std::vector<uint16_t> input(2006);
    std::ranges::generate(input, [&] { return (random() & 0x87ff) | 0x3c00; });
    for (const DataType type : {DataType::kBFloat16, DataType::kFloat16, DataType::kFloat32}) {
      std::array outputs = {input, input};
      for (auto& output : outputs) {
        Task task = Task::all_reduce(input.data(), output.data(), 1003, type, Reduction::kAverage);
        task.method = &output == outputs.data() ? method(512) : Method{};
        peers.run(task);
      }
      EXPECT_EQ(outputs[0], outputs[1]);
    }
  }).expect_success();
}

TEST_P(Shots, RanksThatDriftApartDoNotOverwriteEachOthersSlots) {
  Job(4, [](Communicator& peers) {
    std::minstd_rand shared(1);
    std::minstd_rand own(peers.rank() + 2);
    for (int32_t call = 0; call < 400; ++call) {
      if (own() % 32 == 0) {
        usleep(400);
      }
      Values data(shared() % 300, call + peers.rank());
      Task task = Task::all_reduce(data.data(), data.data(), data.size(), kInt, Reduction::kSum);
      task.method = {.algorithm = shared() % 2 ? Algorithm::kDirect : Algorithm::kTwoShot,
                     .burst = 64 + shared() % 600,
                     .kernel = shared() % 8 != 0};
      peers.run(task);
      ASSERT_EQ(data, Values(data.size(), 4 * call + 6));
    }
  }).expect_success();
}

TEST_P(Shots, ARankMayLeaveWhileOthersStillReadItsWindow) {
  for (int turn = 0; turn < 3; ++turn) {
    Job(6, [](Communicator& peers) {
      const int rank = peers.rank();
      Values data(50'000, 1);
      usleep(rank == 0 ? 10'000 : 0);  // The others fall asleep.
      peers.run(Task::all_reduce(data.data(), data.data(), data.size(), kInt, Reduction::kSum));
      EXPECT_TRUE(rank == 0 || data == Values(data.size(), 6));
    }).expect_success();
  }
}

TEST_P(Shots, SendsAndReceivesGoOnWhileItWaits) {
  Job(2, [](Communicator& peers) {
    Values data = values_of(peers.rank(), 500'000);  // More than a transport takes at once.
    int32_t one = 1;
    const Task all_reduce = Task::all_reduce(&one, &one, 1, kInt, Reduction::kSum);
    if (peers.rank() == 0) {
      const auto summing = peers.start({all_reduce});
      EXPECT_FALSE(peers.wait(*summing, Duration(5)));
      peers.run(Task::receive(data.data(), data.size(), kInt, 1));
      peers.wait(*summing);
    } else {
      peers.run(Task::send(data.data(), data.size(), kInt, 0));
      peers.run(all_reduce);
    }
    EXPECT_EQ(one, 2);
    EXPECT_EQ(data.back(), value_of(1, data.size() - 1));
  }).expect_success();
}

TEST_P(Shots, OneRankMayBringTheMemoryOfALaterDevice) {
  Job(2, [](Communicator& peers) {
    peers.adopt(Device::open("host", 0));
    Values data = values_of(peers.rank(), 1001);
    Task task = Task::all_reduce(data.data(), data.data(), data.size(), kInt, Reduction::kMax);
    task.on_device = peers.rank() == 0;
    peers.run(task);
    EXPECT_EQ(data, values_of(1, data.size()));
    EXPECT_EQ(peers.staged_bytes(), peers.rank() == 0 ? 2 * 4004 : 0);
  }).expect_success();
}

TEST_P(Shots, RanksThatCannotRunItPlaySchedules) {
  const auto expect_none = [](Communicator& peers) {
    EXPECT_FALSE(peers.method_for({Collective::kAllReduce}).kernel);
    EXPECT_EQ(
        outcome_of([&] { Bench(peers, {.algorithm = GetParam()}); }),
        "UsageError [bench] " + GetParam() +
            " needs 2 to 64 ranks on one host, whose device can run it. Use another algorithm.");
    EXPECT_THROW(sum(peers, 8, method(64)), UsageError);
    sum(peers, 8);
  };
  Job(1, expect_none).expect_success();
  Job(2, [&](SharedStore& store, const Group& group) {
    Communicator peers(store, group, kPatience, {Device::open("host", 0)});
    expect_none(peers);
  }).expect_success();
  const Setting net("PLAIT_NET", "tcp");
  Job(2, expect_none).expect_success();
}

TEST_P(Shots, ItsWindowLeavesOtherCallsAlone) {
  Job(2, [](Communicator& peers) {
    EXPECT_PRED_FORMAT2(
        testing::IsSubstring, "is only for all_reduce, and not for scaled_sum",
        outcome_of([&] { Bench(peers, {.reduction = "scaled_sum", .algorithm = GetParam()}); }));
    const auto shared = peers.allocate(1 << 16);
    peers.run(Task::all_reduce(shared.get(), shared.get(), 1 << 14, kInt, Reduction::kSum));
    EXPECT_EQ(peers.zero_copy_calls(), 1);
    sum(peers, 1 << 14);
  }).expect_success();
}

TEST_P(Shots, DisagreementShowsBothSidesWhateverTheOtherTakes) {
  Values data(24);
  void* const all = data.data();
  for (const Task& task : {Task::all_reduce(all, all, 9, kInt, Reduction::kSum),
                           Task::all_reduce(all, all, 0, kInt, Reduction::kSum),
                           Task::all_reduce(all, all, 8, kInt, Reduction::kMax),
                           Task::all_reduce(all, all, 8, DataType::kUInt32, Reduction::kSum),
                           Task::all_reduce(all, all, 8, kInt, Reduction::kScaledSum),
                           Task::broadcast(all, all, 8, kInt, 1), Task::barrier()}) {
    beside([&](Communicator& peers) { peers.run(task); })
        .expect({0, 1, 2}, {"Error [", "The ranks disagree: ", concat("rank 1 called ", task.call),
                            " called all_reduce(8 x int32, sum)"});
  }
}

TEST_P(Shots, ALostRankIsNamed) {
  beside([](Communicator&) {}).expect({0, 2}, {"PeerLost", "rank 1, which left"});
  Job(3, [](Communicator& peers) {
    if (peers.rank() == 1) {
      ualarm(30'000, 0);
    }
    while (true) {
      sum(peers, 10'000, method(1024));
    }
  }).expect({0, 2}, {"PeerLost", "] Lost rank 1: its process"});
}

// A schedule's messages are no use to it, which shows that the kernel runs. Nor are other pieces.
TEST_P(Shots, ATimeoutNamesThePeerWhoseStampIsMissing) {
  Job(2, [](Communicator& peers) {
    peers.set_timeout(peers.rank() == 0 ? kBrief : kPatience);
    const Method other = GetParam() == "kernel_one_shot" ? Method{} : method(128);
    sum(peers, 80, peers.rank() == 0 ? method(256) : other);
  }).expect({0}, {"Timeout [all_reduce] Waited 0.2 s for rank 1 to reach all_reduce(80 x int32"});
}

TEST_P(Shots, AbortEndsItsWait) {
  Job(2, [](SharedStore& store, const Group& group) {
    Communicator peers(store, group, kPatience);
    if (group.rank == 1) {
      store.await("outcome/0");
      return;
    }
    const std::jthread aborter([&] {
      usleep(30'000);
      peers.abort();
    });
    sum(peers, 8);
  }).expect({0}, {"was aborted"});
}

}  // namespace
}  // namespace plait::comm
