// Machine code for this processor.
#pragma once

#include <mlir/IR/BuiltinOps.h>

#include <memory>
#include <string>

namespace plait::compiler {

/// Its name and features.
std::string host_processor();
/// Of its widest vector.
int host_vector_bytes();

/// Lowers a module of functions in linalg, affine, scf, memref, vector, arith and math, which it
/// changes. Their arguments are integers, indices and buffers like memref<?xf32>.
std::string object_of(mlir::ModuleOp kernels);

/// A loaded object.
class Code {
 public:
  /// Takes a word for each argument: its value, or a buffer's address.
  using Function = void(const int64_t* words);

  explicit Code(const std::string& object);
  ~Code();

  /// Null if the module had no such public function.
  Function* find(const std::string& name) const;

 private:
  struct Loaded;
  std::unique_ptr<Loaded> loaded_;
};

}  // namespace plait::compiler
