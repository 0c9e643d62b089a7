#pragma once

#include <mlir/IR/BuiltinOps.h>

#include <functional>
#include <string>

namespace plait::compiler {

/// Registers a pass on the outermost module, as `plait-NAME`. Each is a constant beside its code.
struct RegisteredPass {
  RegisteredPass(const char* name, const char* description, void (*run)(mlir::ModuleOp));
};

/// Plait's dialect and all of MLIR's. It also makes MLIR's passes known by name.
const mlir::DialectRegistry& dialects();

/// `pipeline` is as for mlir-opt, such as "plait-tile,canonicalize". Throws what a pass reports.
void run_passes(mlir::ModuleOp module, const std::string& pipeline);

std::string text_of(mlir::Operation* op);

}  // namespace plait::compiler
