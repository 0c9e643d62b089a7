#pragma once

#include "compiler/loops/nest.h"
#include "compiler/program.h"

namespace plait::compiler {

/// The machine that kernels are built for. Each method takes the outermost module.
class Target {
 public:
  virtual ~Target() = default;

  /// The passes from fused nests to this machine's loops.
  virtual std::vector<std::string> schedule(mlir::ModuleOp module) const = 0;
  /// All that the code depends on besides the scheduled kernels and the compiler.
  virtual std::string processor() const = 0;
  /// The code of all scheduled kernels, which is cached. It may change the module, a copy.
  virtual std::string build(mlir::ModuleOp module) const = 0;
  /// A kernel for each of `each_kernel`, which keeps nothing of MLIR's.
  virtual std::vector<std::shared_ptr<const Kernel>> load(mlir::ModuleOp module,
                                                          const std::string& code) const = 0;
};

/// Registers a target by its name in Options. Each is a constant beside its code.
struct RegisteredTarget {
  RegisteredTarget(const char* name, std::unique_ptr<Target> (*make)(const Options&));
};

}  // namespace plait::compiler
