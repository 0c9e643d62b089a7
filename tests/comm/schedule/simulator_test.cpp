#include "comm/schedule/simulator.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <set>

#include "comm/schedule/cases.h"

namespace plait::comm::cases {
namespace {

using enum Algorithm;
using enum Collective;

constexpr double kUnlimited = std::numeric_limits<double>::infinity();
constexpr Widths kFloats = {.narrow = 4, .wide = 4};
constexpr size_t kBurst = size_t{256} << 10;
constexpr size_t kLarge = size_t{1} << 26;

/// A machine on which nothing takes time but the network.
Costs only(Costs::Link between_hosts) {
  return {.within_host = {.latency = 0, .overhead = 0, .bandwidth = kUnlimited},
          .between_hosts = between_hosts,
          .memory_bandwidth = kUnlimited};
}

const Costs kLatencyOfOne = only({.latency = 1, .overhead = 0, .bandwidth = kUnlimited});
const Costs kOneBufferASecond = only({.latency = 0, .overhead = 0, .bandwidth = 4.0 * kLarge});

double seconds(Algorithm algorithm, Collective collective, const Topology& topology,
               const Costs& costs, size_t count, Widths widths = kFloats) {
  return simulate(verified(algorithm, collective, topology), topology, costs, count, widths,
                  kBurst);
}

/// The algorithms that are quickest at some count from `least` to `most`.
std::set<Algorithm> winners(Collective collective, const Topology& topology, size_t least,
                            size_t most, const Costs& costs = {}) {
  std::set<Algorithm> found;
  const std::vector<Algorithm> algorithms = algorithms_for(collective, topology);
  std::vector<Verified> schedules;
  schedules.reserve(algorithms.size());
  for (const Algorithm algorithm : algorithms) {
    schedules.push_back(verified(algorithm, collective, topology));
  }
  std::vector<double> times(algorithms.size());
  for (size_t count = least; count <= most; count *= 4) {
    std::ranges::transform(schedules, times.begin(), [&](const Verified& schedule) {
      return simulate(schedule, topology, costs, count, kFloats, kBurst);
    });
    found.insert(algorithms[std::ranges::min_element(times) - times.begin()]);
  }
  return found;
}

bool among(const std::set<Algorithm>& found, const std::set<Algorithm>& allowed) {
  return std::ranges::includes(allowed, found);
}

TEST(Simulator, CountsALatencyForEachRound) {
  const Topology flat = hosts_with(1, 16);
  EXPECT_EQ(seconds(kDirect, kAllReduce, flat, kLatencyOfOne, 1), 1);
  EXPECT_EQ(seconds(kDoubling, kAllReduce, flat, kLatencyOfOne, 1), 4);
  EXPECT_EQ(seconds(kHalving, kAllReduce, flat, kLatencyOfOne, 1), 2 * 4);
  EXPECT_EQ(seconds(kRing, kAllReduce, flat, kLatencyOfOne, 1), 2 * 15);
  EXPECT_EQ(seconds(kDoubling, kBarrier, hosts_with(1, 9), kLatencyOfOne, 0), 4);
  EXPECT_EQ(seconds(kTwoLevelTree, kAllReduce, dealt_to(4, 16), kLatencyOfOne, 1), 2);
}

TEST(Simulator, CountsAnOverheadAtEachEnd) {
  const Costs costs = only({.latency = 0, .overhead = 1, .bandwidth = kUnlimited});
  EXPECT_EQ(seconds(kDirect, kAllToAll, hosts_with(1, 6), costs, 1), 2 * 5);
}

TEST(Simulator, MatchesTheBandwidthTerms) {
  const Topology flat = hosts_with(1, 8);
  EXPECT_NEAR(seconds(kRing, kAllReduce, flat, kOneBufferASecond, kLarge), 2 * 7 / 8.0, 0.01);
  EXPECT_NEAR(seconds(kHalving, kAllReduce, flat, kOneBufferASecond, kLarge), 2 * 7 / 8.0, 0.01);
  EXPECT_NEAR(seconds(kDoubling, kAllReduce, flat, kOneBufferASecond, kLarge), 3, 0.01);
  EXPECT_NEAR(seconds(kDirect, kReduce, flat, kOneBufferASecond, kLarge), 7, 0.01);
  // Only pipelining makes a chain cost one buffer and not seven.
  EXPECT_NEAR(seconds(kRing, kBroadcast, flat, kOneBufferASecond, kLarge), 1, 0.01);
}

TEST(Simulator, SharesAHostsLinkAmongItsRanks) {
  const Topology topology = hosts_with(4, 8);
  EXPECT_NEAR(seconds(kDirect, kAllGather, topology, kOneBufferASecond, kLarge), 4 * 4, 0.01);
  EXPECT_NEAR(seconds(kTwoLevelTree, kAllGather, topology, kOneBufferASecond, kLarge), 4, 0.01);
}

TEST(Simulator, SendsPartialSumsWide) {
  const auto ring = [](Widths widths) {
    return seconds(kRing, kReduceScatter, hosts_with(1, 4), kOneBufferASecond, kLarge, widths);
  };
  EXPECT_NEAR(ring({.narrow = 2, .wide = 4}), 0.5 + 1 + 1, 0.01);
  EXPECT_NEAR(ring({.narrow = 2, .wide = 4, .scaled = true}), 3, 0.01);
}

TEST(Simulator, CountsEachPassOverMemory) {
  Costs costs = only({.latency = 0, .overhead = 0, .bandwidth = kUnlimited});
  costs.memory_bandwidth = costs.within_host.bandwidth = 4.0 * kLarge;
  // Input to message; then input and two messages to output.
  EXPECT_NEAR(seconds(kDirect, kAllReduce, one_host(3), costs, kLarge), 2 + 4, 0.01);
}

TEST(Simulator, ChargesATurnOfAllForEachRound) {
  Costs costs = only({.latency = 0, .overhead = 0, .bandwidth = kUnlimited});
  costs.turn = 1;
  EXPECT_EQ(seconds(kDoubling, kBarrier, one_host(8), costs, 0), 0);
  costs.ranks_per_core = 4;
  EXPECT_EQ(seconds(kDoubling, kBarrier, one_host(8), costs, 0), 3 * 4);
}

TEST(Simulator, KeepsRankOrderOnOneHost) {
  for (const int ranks : {2, 3, 4, 8, 13, 16}) {
    for (const Collective collective : {kAllReduce, kReduceScatter, kReduce}) {
      EXPECT_TRUE(among(winners(collective, one_host(ranks), 1, kLarge), {kDirect, kTwoShot}))
          << ranks << ' ' << name_of(collective);
    }
    EXPECT_EQ(winners(kAllReduce, one_host(ranks), 1, 64), std::set{kDirect});
    EXPECT_EQ(winners(kAllReduce, one_host(ranks), 1 << 14, kLarge), std::set{kTwoShot});
  }
  EXPECT_TRUE(among(winners(kAllReduce, one_host(8), 1, kLarge, {.ranks_per_core = 4}),
                    {kDirect, kTwoShot}));
}

TEST(Simulator, TradesRoundsForBytesBetweenHosts) {
  EXPECT_EQ(winners(kAllReduce, hosts_with(1, 4), 1, 256), std::set{kDirect});
  EXPECT_EQ(winners(kAllReduce, hosts_with(1, 32), 1, 256), std::set{kDoubling});
  EXPECT_TRUE(
      among(winners(kAllReduce, hosts_with(1, 16), 1 << 18, kLarge), {kTwoShot, kRing, kHalving}));
}

TEST(Simulator, ChoosesTwoLevelsForHostsWithSeveralRanks) {
  for (const Collective collective : {kAllReduce, kReduceScatter, kAllGather}) {
    EXPECT_TRUE(among(winners(collective, dealt_to(3, 12), 1 << 16, kLarge),
                      {kTwoLevelRing, kTwoLevelTree}))
        << name_of(collective);
  }
}

}  // namespace
}  // namespace plait::comm::cases
