#include <bit>
#include <random>

#include "comm/job.h"
#include "comm/values.h"

namespace plait::comm {
namespace {

// The parameter is PLAIT_CLUSTERS: ranks with the same digit share memory, and others use TCP.
class Collectives : public testing::TestWithParam<std::string> {
 protected:
  static void on_every_rank(const std::function<void(Communicator&)>& body) {
    const Setting clusters("PLAIT_CLUSTERS", GetParam());
    Job(ranks(), body).expect_success();
  }

  static int ranks() { return static_cast<int>(GetParam().size() + 1) / 2; }

  static void for_each_method(const Communicator& peers, Collective collective, size_t burst,
                              const std::function<void(Method)>& body) {
    for (const Algorithm algorithm : algorithms_for(collective, peers.topology())) {
      SCOPED_TRACE(name_of(algorithm));
      body({.algorithm = algorithm, .burst = burst});
    }
  }
};

// Short bursts cut even these counts into many slices.
TEST_P(Collectives, EveryAlgorithmIsRightFromEveryRoot) {
  on_every_rank([](Communicator& peers) {
    Values memory(room_for(1031, ranks()));
    for (const Collective collective : kEvenCollectives) {
      for_each_method(peers, collective, 1024, [&](Method method) {
        for (int root = 0; root < (has_root(collective) ? ranks() : 1); ++root) {
          for (const size_t count : {0, 1, 17, 1031}) {
            const Task task{.call = {collective, kInt, {}, root, count}, .method = method};
            run_and_check(peers, task, false, memory.data());
            run_and_check(peers, task, true, memory.data());
          }
        }
      });
    }
  });
}

TEST_P(Collectives, LargeBuffersFillTheWindowManyTimes) {
  on_every_rank([](Communicator& peers) {
    const size_t whole = 1'300'021;
    Values memory(room_for(whole, 1));
    for (const Collective collective : kEvenCollectives) {
      const size_t count = cuts_buffer(collective) ? whole : whole / ranks();
      const int root = has_root(collective) ? ranks() - 1 : 0;
      run_and_check(peers, {.call = {collective, kInt, {}, root, count}}, false, memory.data());
    }
    for_each_method(peers, Collective::kAllReduce, size_t{1} << 30, [&](Method method) {
      run_and_check(peers, {.call = {Collective::kAllReduce, kInt, {}, 0, whole}, .method = method},
                    true, memory.data());
    });
  });
}

TEST_P(Collectives, AllToAllVMovesUnevenAndEmptyPortions) {
  on_every_rank([](Communicator& peers) {
    const auto count = [](int from, int to) -> size_t { return (from + 2 * to) % 3 * 150'001; };
    std::vector<Portion> sent;
    std::vector<Portion> received;
    Values expected = {-1};
    for (int peer = 0; peer < ranks(); ++peer) {
      sent.push_back({.offset = 5U * peer, .count = count(peers.rank(), peer)});
      received.push_back({.offset = expected.size(), .count = count(peer, peers.rank())});
      const Values theirs = values_of(peer, 5 * peers.rank() + received.back().count);
      expected.insert(expected.end(), theirs.begin() + 5 * peers.rank(), theirs.end());
      expected.push_back(-1);
    }
    const Values input = values_of(peers.rank(), 310'000);
    Values output(expected.size(), -1);
    peers.run(Task::all_to_allv(input.data(), sent, output.data(), received, kInt));
    EXPECT_TRUE(output == expected);
  });
}

TEST_P(Collectives, BarrierWaitsForTheLastRank) {
  const Setting clusters("PLAIT_CLUSTERS", GetParam());
  Job(ranks(), [](SharedStore& store, const Group& group) {
    Communicator peers(store, group, kPatience);
    for_each_method(peers, Collective::kBarrier, 1, [&](Method method) {
      const std::string key(name_of(method.algorithm));
      if (group.rank == group.ranks - 1) {
        usleep(20'000);
        store.set(key, "here");
      }
      peers.run({.call = {}, .method = method});
      EXPECT_EQ(store.find(key), "here");
    });
  }).expect_success();
}

std::vector<float> random_floats(int rank, size_t count) {
  std::minstd_rand random(rank + 1);
  std::vector<float> values(count);
  std::ranges::generate(values,
                        [&] { return std::uniform_real_distribution(-1e3F, 1e3F)(random); });
  return values;
}

TEST_P(Collectives, EveryRankGetsTheSameBitsEveryTime) {
  on_every_rank([](Communicator& peers) {
    const auto input = random_floats(peers.rank(), 1009);
    std::vector<float> in_rank_order(input.size());
    for (int rank = 0; rank < ranks(); ++rank) {
      std::ranges::transform(in_rank_order, random_floats(rank, input.size()),
                             in_rank_order.begin(), std::plus());
    }
    for_each_method(peers, Collective::kAllReduce, 512, [&](Method method) {
      std::vector<float> sums(input.size());
      Task task = Task::all_reduce(input.data(), sums.data(), input.size(), DataType::kFloat32,
                                   Reduction::kSum);
      task.method = method;
      peers.run(task);
      std::vector<float> first(input.size());
      peers.run(Task::broadcast(sums.data(), first.data(), sums.size(), DataType::kFloat32, 0));
      EXPECT_EQ(sums, first);
      task.method->burst *= 4;
      peers.run(task);
      EXPECT_EQ(sums, first);
      if (method.algorithm <= Algorithm::kTwoShot) {
        EXPECT_EQ(sums, in_rank_order);
      }
    });
  });
}

uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The sums are exact in fp32 in any order, and need more bits than bf16 has.
TEST_P(Collectives, HalfTypesAreRoundedOnlyOnce) {
  on_every_rank([](Communicator& peers) {
    const size_t count = 333;
    const auto value = [](int rank, size_t i) {
      return static_cast<float>((i * 37 + rank * 91) % 255);
    };
    const auto factor = [](int rank) { return 1.5F + static_cast<float>(rank); };
    std::vector<uint16_t> input(count * ranks());
    for (size_t i = 0; i < input.size(); ++i) {
      input[i] = to_bfloat16(value(peers.rank(), i));
    }
    for (const auto collective :
         {Collective::kAllReduce, Collective::kReduce, Collective::kReduceScatter}) {
      for (const auto reduction : {Reduction::kSum, Reduction::kAverage, Reduction::kScaledSum}) {
        const Call call{collective, DataType::kBFloat16, reduction, 0, count};
        std::vector<uint16_t> expected(parts_of(call, peers.rank(), ranks()).output * count);
        for (size_t i = 0; i < expected.size(); ++i) {
          float sum = 0;
          for (int rank = 0; rank < ranks(); ++rank) {
            sum += value(rank, i + (cuts_buffer(collective) ? 0 : peers.rank() * count)) *
                   (reduction == Reduction::kScaledSum ? factor(rank) : 1);
          }
          expected[i] = to_bfloat16(reduction == Reduction::kAverage ? sum / ranks() : sum);
        }
        for_each_method(peers, collective, 512, [&](Method method) {
          std::vector<uint16_t> output(expected.size());
          peers.run({.call = call,
                     .input = input.data(),
                     .output = output.data(),
                     .factor = factor(peers.rank()),
                     .method = method});
          EXPECT_EQ(output, expected) << call;
        });
      }
    }
  });
}

TEST_P(Collectives, AnIntegerAverageDoesNotWrapOnTheWay) {
  on_every_rank([](Communicator& peers) {
    for_each_method(peers, Collective::kAllReduce, 512, [&](Method method) {
      std::vector<int8_t> data(200, static_cast<int8_t>(127 - 2 * peers.rank()));
      Task task =
          Task::all_reduce(data.data(), data.data(), 200, DataType::kInt8, Reduction::kAverage);
      task.method = method;
      peers.run(task);
      EXPECT_EQ(data, std::vector<int8_t>(200, static_cast<int8_t>(128 - ranks())));
    });
  });
}

TEST_P(Collectives, RanksThatDriftApartKeepTheirMessages) {
  on_every_rank([](Communicator& peers) {
    std::minstd_rand random(peers.rank() + 1);
    for (int32_t call = 0; call < 600; ++call) {
      if (random() % 32 == 0) {
        usleep(400);
      }
      Values data(1 + call % 20, call + peers.rank());
      peers.run(Task::all_reduce(data.data(), data.data(), data.size(), kInt, Reduction::kMin));
      ASSERT_EQ(data, Values(data.size(), call));
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Hosts, Collectives,
                         testing::Values("0", "0,0", "0,0,0", "0,0,0,0,0", "0,1", "0,1,2",
                                         "0,0,1,1", "0,1,1,1", "0,1,0,2,1"),
                         [](auto info) {
                           std::erase(info.param, ',');
                           return info.param;
                         });

TEST(Choosing, OutputsTooLargeForTheCachesAreRight) {
  Job(2, [](Communicator& peers) {
    const size_t count = 2'200'003;
    Values memory(room_for(count, 2) + 3);
    for (const auto collective : {Collective::kAllReduce, Collective::kAllGather}) {
      for (const int shift : {0, 3}) {  // Only an aligned output can be streamed.
        run_and_check(peers, {.call = {collective, kInt, {}, 0, count}}, false, &memory[shift]);
      }
    }
  }).expect_success();
}

TEST(Choosing, TheFirstRanksSettingForcesAnAlgorithmWhereItExists) {
  Job(3, [](SharedStore& store, const Group& group) {
    const Setting algorithm("PLAIT_ALGORITHM", group.rank == 0 ? "ring" : "tree");
    Communicator peers(store, group, kPatience);
    const Call call{Collective::kAllReduce, kInt, {}, 0, 9};
    EXPECT_EQ(peers.method_for(call).algorithm, Algorithm::kRing);
    EXPECT_EQ(peers.method_for({.collective = Collective::kAllToAll}).algorithm,
              Algorithm::kDirect);
    Values memory(room_for(9, 3));
    run_and_check(peers, {call}, true, memory.data());
  }).expect_success();
}

TEST(Choosing, HostsWithSeveralRanksGetTwoLevels) {
  const Setting clusters("PLAIT_CLUSTERS", "0,0,0,1,1,1");
  Job(6, [](Communicator& peers) {
    EXPECT_EQ(peers.topology().host_of, std::vector({0, 0, 0, 1, 1, 1}));
    EXPECT_GE(peers.method_for({Collective::kAllReduce, kInt, {}, 0, 1 << 22}).algorithm,
              Algorithm::kTwoLevelRing);
  }).expect_success();
}

}  // namespace
}  // namespace plait::comm
