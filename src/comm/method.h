#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include "comm/schedule/algorithms.h"

namespace plait::comm {

inline constexpr int kNoVariant = -1;
inline constexpr int kLastVariant = 64;

/// One way to play a collective.
struct Method {
  Algorithm algorithm = Algorithm::kDirect;
  size_t burst = size_t{128} << 10;  ///< About how many bytes a rank sends in a tick.
  /// In a group that is one cluster: the variant of its library that takes the whole call, if it
  /// can.
  int variant = kNoVariant;
  /// Whether the all-reduce kernel takes the call, if it can. It gives the algorithm's very bits.
  bool kernel = false;

  bool operator==(const Method&) const = default;
};

/// In one shot, and in two.
constexpr bool kernel_has(Algorithm algorithm) { return algorithm <= Algorithm::kTwoShot; }

/// It reads its peers' values as they are, and knows only its own rank's factor.
constexpr bool kernel_serves(const Call& call) {
  return call.collective == Collective::kAllReduce && call.reduction != Reduction::kScaledSum;
}

/// The algorithm's name, or "kernel_one_shot" or "kernel_two_shot".
std::string_view name_of(const Method& method);
/// One for each name that a user may give.
std::vector<Method> named_methods();
std::optional<Method> find_method(std::string_view name);

/// Methods that were measured to be the best, on one topology.
struct Choice {
  Collective collective = Collective::kAllReduce;
  int size_class = 0;
  Method method = {};

  bool operator==(const Choice&) const = default;
};
using Choices = std::vector<Choice>;

/// Calls whose `count` elements take more than 2^(k-1) bytes and at most 2^k are in class k.
constexpr int size_class_of(size_t bytes) {
  return bytes <= 1 ? 0 : 64 - __builtin_clzll(bytes - 1);
}

}  // namespace plait::comm
