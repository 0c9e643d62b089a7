#pragma once

#include "compiler/program.h"

namespace plait::executor {

/// Loads the compiler on first use. Without it or MLIR, the error says how to get them.
compiler::Compile& loaded_compiler();

}  // namespace plait::executor
