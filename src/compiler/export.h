#pragma once

#include "compiler/graph/dialect.h"
#include "compiler/program.h"

namespace plait::compiler {

/// Of an outlined graph. `kernels` has one for each of `each_kernel`.
Program program_of(mlir::ModuleOp module,
                   const std::vector<std::shared_ptr<const Kernel>>& kernels);

}  // namespace plait::compiler
