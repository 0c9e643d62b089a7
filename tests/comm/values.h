// Distinct inputs for every rank, and what each collective must make of them.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "comm/communicator.h"

namespace plait::comm {

using Values = std::vector<int32_t>;
inline constexpr DataType kInt = DataType::kInt32;

inline constexpr std::array kEvenCollectives = {Collective::kBroadcast, Collective::kAllGather,
                                                Collective::kAllReduce, Collective::kReduceScatter,
                                                Collective::kReduce,    Collective::kGather,
                                                Collective::kScatter,   Collective::kAllToAll};

inline int32_t value_of(int rank, size_t index) {
  return static_cast<int32_t>(index * 7) + 1'000'003 * (rank + 1);
}

/// `count` elements from `start` on, which rise evenly.
struct Stretch {
  size_t start;
  size_t count;
  int32_t first;
  int32_t step;
};

/// Writes what lies in `window`, which holds the elements from `from` up to `to`. Sanitizers check
/// the window once, as its caller fills it: checking each element would take most of a test's time.
[[gnu::no_sanitize("address", "thread", "undefined")]] inline void write_within(Stretch stretch,
                                                                                int32_t* window,
                                                                                size_t from,
                                                                                size_t to) {
  const size_t end = to < stretch.start + stretch.count ? to : stretch.start + stretch.count;
  for (size_t i = from > stretch.start ? from : stretch.start; i < end; ++i) {
    window[i - from] = stretch.first + static_cast<int32_t>(i - stretch.start) * stretch.step;
  }
}

/// Later stretches cover earlier ones, and all else is -1.
inline void write_all(const std::vector<Stretch>& stretches, int32_t* window, size_t from,
                      size_t to) {
  std::memset(window, 0xff, (to - from) * sizeof(int32_t));
  for (const Stretch& stretch : stretches) {
    write_within(stretch, window, from, to);
  }
}

inline Stretch stretch_of(int rank, size_t start, size_t count) {
  return {start, count, value_of(rank, 0), value_of(rank, 1) - value_of(rank, 0)};
}

inline Values values_of(int rank, size_t count) {
  Values values(count);
  write_within(stretch_of(rank, 0, count), values.data(), 0, count);
  return values;
}

/// Element `index` of `rank`'s output, where the reduction is a sum.
inline int32_t expected_of(const Call& call, int rank, int ranks, size_t index) {
  const auto sum = [&](size_t at) {
    return static_cast<int32_t>(at * 7 * ranks) + 1'000'003 * (ranks * (ranks + 1) / 2);
  };
  const auto part = static_cast<int>(index / call.count);
  switch (call.collective) {
    case Collective::kBroadcast:
      return value_of(call.root, index);
    case Collective::kAllGather:
    case Collective::kGather:
      return value_of(part, index % call.count);
    case Collective::kReduceScatter:
      return sum(rank * call.count + index);
    case Collective::kScatter:
      return value_of(call.root, rank * call.count + index);
    case Collective::kAllToAll:
      return value_of(part, rank * call.count + index % call.count);
    default:
      return sum(index);
  }
}

/// `size` if none is.
inline size_t first_wrong(const std::vector<Stretch>& expected, const int32_t* memory,
                          size_t size) {
  std::array<int32_t, 4096> window;
  for (size_t from = 0; from < size; from += window.size()) {
    const size_t count = std::min(window.size(), size - from);
    write_all(expected, window.data(), from, from + count);
    if (std::memcmp(window.data(), memory + from, count * sizeof(int32_t)) != 0) {
      return std::mismatch(window.begin(), window.end(), memory + from).second - memory;
    }
  }
  return size;
}

/// Runs `task` within `memory`, which holds twice the largest buffer and three more elements, and
/// checks every element that it could have reached.
inline void run_and_check(Communicator& peers, Task task, bool in_place, int32_t* memory) {
  const Call& call = task.call;
  const int rank = peers.rank();
  const auto [inputs, outputs] = parts_of(call, rank, peers.ranks());
  const size_t largest = std::max(inputs, outputs) * call.count;
  const size_t own = inputs == outputs || std::min(inputs, outputs) == 0 ? 0 : rank * call.count;
  const size_t input = 1 + (in_place && outputs > inputs ? own : 0);
  const size_t output = in_place ? 1 + (inputs > outputs ? own : 0) : largest + 2;
  const size_t size = 2 * largest + 3;
  std::vector<Stretch> expected = {stretch_of(rank, input, inputs * call.count)};
  write_all(expected, memory, 0, size);
  for (size_t i = 0; i < outputs * call.count; i += call.count) {
    const int32_t first = expected_of(call, rank, peers.ranks(), i);
    const int32_t second = expected_of(call, rank, peers.ranks(), i + 1);
    expected.push_back({output + i, call.count, first, second - first});
  }
  task.input = inputs > 0 ? memory + input : nullptr;
  task.output = outputs > 0 ? memory + output : nullptr;
  peers.run(task);
  ASSERT_EQ(first_wrong(expected, memory, size), size)
      << call << (in_place ? " in place" : "") << " on rank " << rank << " by "
      << name_of(task.method.value_or(peers.method_for(call)).algorithm);
}

inline size_t room_for(size_t count, int ranks) { return 2 * count * ranks + 3; }

}  // namespace plait::comm
