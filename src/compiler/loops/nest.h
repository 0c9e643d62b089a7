// Loop nests: the form in which passes work on a kernel's linalg.generic operations.
//
// A kernel is a function of flat buffers, and then of every symbol as an index. Its nests run in
// order, and write each element of a buffer once. Once they are interchanged, all begin with the
// same axes, the *rows*: a row reads nothing that another row writes.
#pragma once

#include <memory>

#include "compiler/graph/dialect.h"

namespace plait::compiler {

enum class Combiner { kNone, kSum, kProduct, kMax, kMin, kPeak };

Combiner combiner_named(llvm::StringRef name);
mlir::TypedAttr identity_of(Combiner combiner, mlir::Type type);
/// Of scalars or vectors.
mlir::Value combine(mlir::ImplicitLocOpBuilder& builder, Combiner combiner, mlir::Value sum,
                    mlir::Value value);
/// What `combine` made this operation for.
Combiner combiner_of(mlir::Operation* op);

struct Access {
  mlir::Value buffer;
  Size capacity;  ///< The elements of the buffer's tensor.
  Size offset;
  Sizes strides;  ///< One for each axis.
  /// A write that has one combines the values of the axes in which its stride is 0.
  Combiner combiner = Combiner::kNone;

  bool is_at(const Access& other) const {
    return buffer == other.buffer && offset == other.offset && strides == other.strides;
  }
};

struct Nest {
  Sizes sizes;  ///< Of its axes, the outermost first.
  std::vector<Access> reads, writes;
  /// Takes an element of each read and yields one of each write, before that is combined.
  std::shared_ptr<mlir::Block> body;

  /// Its body is what `compute` builds from an element of each read.
  void set_body(mlir::Location location,
                llvm::function_ref<llvm::SmallVector<mlir::Value>(mlir::ImplicitLocOpBuilder&,
                                                                  mlir::ValueRange)>
                    compute);
  /// Builds a copy of its body.
  llvm::SmallVector<mlir::Value> compute(mlir::OpBuilder& builder, mlir::ValueRange read) const;

  auto accesses() { return llvm::concat<Access>(reads, writes); }
  auto accesses() const { return llvm::concat<const Access>(reads, writes); }
  bool reduces() const;
};

/// The module @kernels, which outlining makes. It may be null.
mlir::ModuleOp kernels_of(mlir::ModuleOp module);
std::vector<mlir::func::FuncOp> each_kernel(mlir::ModuleOp module);

/// Removes the nests from the kernel. Its temporaries stay, and so do the values of sizes.
std::vector<Nest> take_nests(mlir::func::FuncOp kernel);
/// Removes the temporaries that they do not use.
void put_nests(mlir::func::FuncOp kernel, const std::vector<Nest>& nests);

/// How many axes are rows.
size_t row_axes_of(mlir::func::FuncOp kernel);
void set_row_axes(mlir::func::FuncOp kernel, size_t axes);

/// An index, computed where the kernel begins.
mlir::Value value_of(const Size& size, mlir::func::FuncOp kernel);
inline mlir::Type element_of(mlir::Value buffer) {
  return cast<mlir::MemRefType>(buffer.getType()).getElementType();
}
inline bool is_temporary(mlir::Value buffer) { return buffer.getDefiningOp<TemporaryOp>(); }
bool is_read(llvm::ArrayRef<Nest> nests, mlir::Value buffer);
bool is_written(llvm::ArrayRef<Nest> nests, mlir::Value buffer);

}  // namespace plait::compiler
