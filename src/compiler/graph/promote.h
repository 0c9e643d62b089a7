#pragma once

#include "compiler/graph/dialect.h"

namespace plait::compiler {

/// The primitives whose last bit can decide a comparison, a rounding to a whole number or which
/// element is the largest. They must give the same in every kernel and graph that computes them.
llvm::DenseSet<mlir::Operation*> decisive_operations(mlir::func::FuncOp graph);

}  // namespace plait::compiler
