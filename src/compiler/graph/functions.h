// The scalar functions of graph.map, and conversions between dtypes, in `arith` and `math`.
#pragma once

#include "compiler/graph/dialect.h"

namespace plait::compiler {

bool is_floating(llvm::StringRef dtype);
/// float32 for a half type, and any other as it is.
llvm::StringRef widened(llvm::StringRef dtype);
/// The value that a constant has once it is converted to the dtype. Constants are f64, i64 or i1.
mlir::TypedAttr held_as(mlir::TypedAttr constant, llvm::StringRef dtype);

bool is_comparison(llvm::StringRef function);
/// `where` takes its first operand as a bool. To compute in a half type is to round the operands to
/// it, and then to work in float32.
bool has_function(llvm::StringRef name, size_t operands, llvm::StringRef compute);

/// `operands` has one scalar for each of the map's: a tensor's element in its stored type, a size
/// as an i64, or a constant. Returns the result's element in its stored type.
mlir::Value emit_function(mlir::ImplicitLocOpBuilder& builder, MapOp map,
                          mlir::ValueRange operands);

/// From one dtype's stored type to another's. Unless it is exact, a later widening may undo it.
mlir::Value emit_conversion(mlir::ImplicitLocOpBuilder& builder, mlir::Value value,
                            llvm::StringRef from, llvm::StringRef to, bool is_exact);

}  // namespace plait::compiler
