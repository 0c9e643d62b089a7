#include "comm/tuning/search.h"

#include <algorithm>
#include <array>
#include <utility>

#include "comm/transport.h"

namespace plait::comm {
namespace {

constexpr Effort kHeat = {.rounds = 3, .batch_seconds = 0.4e-3};
constexpr Effort kFinal = {.rounds = 11, .batch_seconds = 1e-3};
constexpr Effort kCrossCheck = {.rounds = 5, .batch_seconds = 1e-3};
/// A clear win takes no more than this share of the time, and loses at most one round.
constexpr double kClearWin = 0.93;
constexpr std::array<size_t, 6> kBursts = {32 << 10,  64 << 10,  128 << 10,
                                           256 << 10, 512 << 10, kLongestPayload};

/// The challenger's time over the holder's, round by round.
Laps duel(const Track& track, const Call& call, bool in_place, Method challenger, Method holder,
          Effort effort) {
  const std::vector<Laps> laps = track.race(call, in_place, {challenger, holder}, effort);
  return ratios(laps[0], laps[1]);
}

Method fastest(const Track& track, const Call& call, const std::vector<Method>& methods) {
  if (methods.size() == 1) {
    return methods.front();
  }
  const std::vector<Laps> laps = track.race(call, false, methods, kHeat);
  return methods[std::ranges::min_element(laps, {}, median) - laps.begin()];
}

/// The best schedule meets the kernel at its best, and each variant of a library.
Method win_heats(const Track& track, const Call& call, Method holder) {
  std::vector methods = {fastest_method(track, call, false)};
  if (track.has_kernel && kernel_serves(call)) {
    methods.push_back(fastest_method(track, call, true));
  }
  if (call.collective != Collective::kBarrier) {
    for (const int variant : track.variants) {
      methods.push_back({holder.algorithm, holder.burst, variant});
    }
  }
  return fastest(track, call, methods);
}

/// The other calls of a class that a winner is tried on, and whether in place.
std::vector<std::pair<Call, bool>> relatives_of(const Call& call) {
  std::vector<std::pair<Call, bool>> relatives;
  if (call.collective != Collective::kBarrier) {
    relatives.emplace_back(call, true);
  }
  if (call.count >= 32) {
    relatives.emplace_back(call, false).first.count = call.count / 2 + 1;
  }
  if (reduces(call.collective) && call.type == DataType::kFloat32) {
    relatives.emplace_back(Call{call.collective, DataType::kBFloat16, {}, 0, 2 * call.count},
                           false);
  }
  return relatives;
}

}  // namespace

Call largest_call(Collective collective, int size_class) {
  if (collective == Collective::kBarrier) {
    return {};
  }
  const size_t bytes = size_t{1} << size_class;
  const DataType type = bytes < sizeof(float) ? DataType::kUInt8 : DataType::kFloat32;
  return {.collective = collective, .type = type, .count = bytes / size_of(type)};
}

// Tries the algorithms at the model's burst, then the bursts of the best one.
Method fastest_method(const Track& track, const Call& call, bool kernel) {
  const size_t modelled = track.modelled(call).burst;
  std::vector<Method> methods;
  for (const Algorithm algorithm : algorithms_for(call.collective, track.topology)) {
    if (!kernel || kernel_has(algorithm)) {
      methods.push_back({.algorithm = algorithm, .burst = modelled, .kernel = kernel});
    }
  }
  const Method leader = fastest(track, call, methods);
  // All bursts above what a rank sends in the whole call play it in one piece.
  const size_t whole = call.bytes() * track.topology.ranks();
  methods = {leader};
  for (const size_t burst : kBursts) {
    const auto plays_alike = [&](Method other) {
      return std::min(other.burst, whole) == std::min(burst, whole);
    };
    if (std::ranges::none_of(methods, plays_alike)) {
      methods.emplace_back(leader).burst = burst;
    }
  }
  return fastest(track, call, methods);
}

std::optional<Method> find_better_method(const Track& track, Collective collective,
                                         int size_class) {
  const Call call = largest_call(collective, size_class);
  const Method holder = track.modelled(call);
  const Method challenger = win_heats(track, call, holder);
  if (challenger == holder) {
    return std::nullopt;
  }
  const Laps shares = duel(track, call, false, challenger, holder, kFinal);
  if (median(shares) > kClearWin ||
      std::ranges::count_if(shares, [](double share) { return share >= 1; }) > 1) {
    return std::nullopt;
  }
  for (const auto& [relative, in_place] : relatives_of(call)) {
    const Method rival = track.modelled(relative);
    if (rival != challenger &&
        median(duel(track, relative, in_place, challenger, rival, kCrossCheck)) > 1) {
      return std::nullopt;
    }
  }
  return challenger;
}

}  // namespace plait::comm
