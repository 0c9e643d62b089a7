#pragma once

#include "compiler/loops/nest.h"

namespace plait::compiler {

/// The nests of a map, reduction or concatenation, without bodies. Their buffers are the graph's
/// tensors that are not views.
std::vector<Nest> nests_for(mlir::Operation* op);

/// Whether anything but those operations uses the tensor, or a view of it.
bool escapes(mlir::Value tensor, const llvm::DenseSet<mlir::Operation*>& group);

}  // namespace plait::compiler
