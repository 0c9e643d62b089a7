// What a vector core computes: the scalar operations that have an instruction in HIVM.
#pragma once

#include "compiler/loops/nest.h"

namespace plait::compiler::ascend {

struct Instruction {
  std::string name;  ///< Such as "vcast". It is empty if there is none.
  std::string mode;  ///< Such as "round_mode = <floor>".
  /// Whether the second operand may be a scalar instead of a tile.
  bool takes_scalar = false;
};

Instruction instruction_of(mlir::Operation* op);

/// Rewrites the body into operations that have instructions, as far as that can be done. The new
/// body uses no value from outside but the kernel's symbols.
void select_instructions(Nest& nest, mlir::Location location);

}  // namespace plait::compiler::ascend
