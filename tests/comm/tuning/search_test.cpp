#include "comm/tuning/search.h"

#include <gtest/gtest.h>

#include <random>

namespace plait::comm {
namespace {

using Cost = std::function<double(const Call&, bool in_place, Method)>;

/// Searches all-reduces of 4 MiB on a machine where the model always says direct, and each lap is
/// its cost, stretched by up to `noise`.
std::optional<Method> search(const Cost& cost, double noise = 0, unsigned seed = 0,
                             const std::vector<int>& variants = {}, bool has_kernel = false) {
  std::mt19937 random(seed);
  std::uniform_real_distribution<double> stretch(1, 1 + noise);
  const auto race = [&](const Call& call, bool in_place, const std::vector<Method>& methods,
                        Effort effort) {
    std::vector<Laps> laps;
    for (const Method method : methods) {
      for (double& lap : laps.emplace_back(effort.rounds)) {
        lap = cost(call, in_place, method) * stretch(random);
      }
    }
    return laps;
  };
  const Track track = {
      {{0, 0, 0, 0, 0}}, [](const Call&) { return Method{}; }, race, variants, has_kernel};
  return find_better_method(track, Collective::kAllReduce, 22);
}

/// The ring takes `share` of the others' time, but twice theirs where `loses` says so.
Cost ring_takes(double share, const std::function<bool(const Call&, bool)>& loses = nullptr) {
  return [=](const Call& call, bool in_place, Method method) {
    return method.algorithm != Algorithm::kRing ? 1 : loses && loses(call, in_place) ? 2 : share;
  };
}

TEST(Search, FindsTheBestAlgorithmAndBurstThroughNoise) {
  const Cost cost = [](const Call&, bool, Method method) {
    return (method.algorithm == Algorithm::kTree ? 1 : 2) * (method.burst == 512 << 10 ? 1 : 1.5);
  };
  EXPECT_EQ(search(cost, 0.2), (Method{Algorithm::kTree, 512 << 10}));
}

TEST(Search, FindsTheBestVariantOfALibrary) {
  const Cost cost = [](const Call&, bool, Method method) { return method.variant == 3 ? 1 : 2; };
  EXPECT_EQ(search(cost, 0.2, 0, {0, 1, 3, 4}), Method{.variant = 3});
}

TEST(Search, FindsTheKernelsBestWhereThereIsOne) {
  const Method best = {.algorithm = Algorithm::kTwoShot, .burst = 32 << 10, .kernel = true};
  const Cost cost = [&](const Call&, bool, Method method) {
    return method == best ? 1 : method.kernel ? (method.algorithm == best.algorithm ? 3 : 4) : 2;
  };
  EXPECT_EQ(search(cost, 0.2, 0, {}, true), best);
  EXPECT_EQ(search(cost), std::nullopt);
}

TEST(Search, ANarrowWinIsNotEnough) {
  EXPECT_EQ(search(ring_takes(0.85)), Method{Algorithm::kRing});
  EXPECT_EQ(search(ring_takes(0.96)), std::nullopt);
}

TEST(Search, LuckDoesNotBeatTheModel) {
  const Cost cost = [](const Call&, bool, Method method) { return method == Method{} ? 1 : 1.02; };
  for (unsigned seed = 0; seed < 100; ++seed) {
    EXPECT_EQ(search(cost, 1, seed), std::nullopt) << "with seed " << seed;
  }
}

TEST(Search, AWinnerMustServeItsWholeClass) {
  EXPECT_EQ(search(ring_takes(0.5, [](const Call&, bool in_place) { return in_place; })),
            std::nullopt);
  EXPECT_EQ(search(ring_takes(0.5, [](const Call& call, bool) { return size_of(call.type) == 2; })),
            std::nullopt);
  EXPECT_EQ(search(ring_takes(0.5, [](const Call& call, bool) { return call.count < 600'000; })),
            std::nullopt);
}

TEST(Search, TimesOnlyCallsOfItsClass) {
  const Cost cost = [](const Call& call, bool in_place, Method method) {
    EXPECT_EQ(size_class_of(call.count * size_of(call.type)), 22) << call;
    return ring_takes(0.5)(call, in_place, method);
  };
  EXPECT_TRUE(search(cost).has_value());
}

}  // namespace
}  // namespace plait::comm
