// What plait-tile-for-ascend leaves: each kernel's function, then one for each of its partial
// sums, which combines the cores' copies.
//
// Each function takes the kernel's buffers and symbols; then three indices: how many cores run the
// first function, how many run this one, and which of them this is; then the scratch buffers.
#pragma once

#include "compiler/loops/nest.h"

namespace plait::compiler::ascend {

/// The most vector cores that an Atlas A2 or A3 has.
inline constexpr int64_t kMostCores = 48;

/// Attributes of a function: the sizes of the axes that are dealt to cores, and of a task in each.
inline constexpr llvm::StringLiteral kExtents = "ascend.extents", kSteps = "ascend.steps";
/// Of the first: the bytes of each scratch buffer for each of its cores.
inline constexpr llvm::StringLiteral kScratch = "ascend.scratch";

/// In the order in which they run.
std::vector<mlir::func::FuncOp> functions_of(mlir::func::FuncOp kernel);

/// The function in the form that bishengir-compile takes, where `hivm.hir.get_block_idx` stands
/// for the argument that numbers the core. Throws if an operation has no instruction.
std::string hivm_text_of(mlir::func::FuncOp function);

}  // namespace plait::compiler::ascend
