// Values whose reduction is exact in any order, and that reduction, worked out without the
// library's kernels.
#pragma once

#include <cstddef>
#include <vector>

#include "comm/call.h"

namespace plait::comm {

/// The elements of one buffer of a call. They repeat only after a prime number of elements, so no
/// chunk resembles another, and a large buffer is filled and checked at the speed of a copy.
class Pattern {
 public:
  /// Both know the first `count` elements. Gentle ones stay exact even if every partial sum is
  /// rounded to a half type, as a library's are.
  static Pattern input(const Call& call, int rank, int ranks, size_t count, bool is_gentle = false);
  static Pattern result(const Call& call, int ranks, size_t count, bool is_gentle = false);

  /// What `rank` multiplies by in a scaled sum.
  static double factor(int rank) { return 1 + rank % 3; }

  void write(std::byte* target, size_t count) const;
  /// How many elements at `found` differ from the `count` that begin with number `first`.
  size_t count_wrong(const std::byte* found, size_t first, size_t count) const;

 private:
  template <class Bits>
  Pattern(DataType type, size_t count, const Bits& bits_at);

  size_t width_;
  std::vector<std::byte> period_;
};

}  // namespace plait::comm
