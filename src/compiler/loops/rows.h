// How a kernel's work divides, which every target's schedule starts from.
#pragma once

#include "compiler/loops/nest.h"

namespace plait::compiler {

/// A fused kernel as loops over one row. Accesses keep a stride for each axis, rows included.
struct RowLoops {
  /// Takes the kernel's nests. A temporary shrinks to one row: its strides in the rows become 0,
  /// and its capacity that of a row.
  explicit RowLoops(mlir::func::FuncOp kernel);

  /// Whether the write combines values of different rows, or of different pieces of one. Each
  /// worker then needs a copy of its buffer, and the copies are combined at the end. Nothing in the
  /// kernel reads such a buffer, and it is the only write to it.
  bool is_partial(const Access& write) const;

  Sizes rows;
  std::vector<Nest> nests;
  /// Whether there is one nest, whose first axis after the rows may be cut into independent pieces.
  bool has_pieces = false;
};

}  // namespace plait::compiler
