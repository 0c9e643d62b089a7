// How a kernel's work is cut into tiles, and the tiles are dealt to vector cores.
#pragma once

#include "compiler/loops/rows.h"

namespace plait::compiler::ascend {

/// A tile's rows lie along one of the kernel's rows, and its columns along a nest's last axis.
struct Plan {
  /// With tiles of at most `elements`. Unless `may_share`, a lone nest gives each of its sums to
  /// one core.
  Plan(const RowLoops& loops, llvm::ArrayRef<int64_t> hints, int64_t elements, bool may_share);

  /// The axis of a tile's columns, if the nest has one.
  std::optional<size_t> across(const Nest& nest) const;
  int64_t step(const Nest& nest, size_t axis) const;
  /// Whether several cores add to an element that it writes.
  bool is_partial(const Access& write) const;

  size_t rows;                 ///< How many axes all nests share.
  std::optional<size_t> down;  ///< The axis of a tile's rows.
  int64_t height = 1, width = 1;
  /// A task has one step in each of these axes, and loops over the others.
  std::vector<size_t> dealt;
};

}  // namespace plait::compiler::ascend
