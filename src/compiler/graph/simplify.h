#pragma once

#include "compiler/graph/dialect.h"

namespace plait::compiler {

/// Merges equal values, and removes dead ones, copies that change nothing, and needless broadcasts.
/// Whatever had storage of its own still has, wherever that can be seen.
void simplify_graph(mlir::func::FuncOp graph);

}  // namespace plait::compiler
