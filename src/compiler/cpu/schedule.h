// What plait-tile leaves for the passes after it.
//
// A tiled kernel does a range of *items*: rows, or pieces of rows. It takes three more arguments:
// the range's begin and end, and a workspace of its own. If it has partial results, the function
// NAME_finish combines those of the workspaces in its range, which lie one behind the other.
#pragma once

#include <llvm/ADT/StringRef.h>

namespace plait::compiler {

/// A kernel's #graph.sizes: its rows; the length that is cut into pieces and that of a piece; the
/// elements that its loops visit; and the bytes of a workspace.
inline constexpr llvm::StringLiteral kWork = "work";
inline constexpr const char* kFinishSuffix = "_finish";

/// Marks an affine.for from 0 that holds no other. Its loads and stores are at
/// `(base, index)[stride] -> base + index * stride`, where a constant may stand for the stride.
inline constexpr llvm::StringLiteral kInnermost = "innermost";

}  // namespace plait::compiler
