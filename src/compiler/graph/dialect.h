// The graph dialect, which dialect.td describes.
#pragma once

#include <mlir/Bytecode/BytecodeOpInterface.h>
#include <mlir/Dialect/Arith/IR/Arith.h>
#include <mlir/Dialect/Func/IR/FuncOps.h>
#include <mlir/IR/Builders.h>
#include <mlir/IR/BuiltinOps.h>
#include <mlir/IR/Dialect.h>
#include <mlir/IR/OpDefinition.h>
#include <mlir/Interfaces/SideEffectInterfaces.h>

#include "compiler/size.h"

namespace plait::compiler {

llvm::hash_code hash_value(const Size& size);
llvm::hash_code hash_value(const Sizes& sizes);
llvm::hash_code hash_value(const Layout& layout);

}  // namespace plait::compiler

#include <graph_dialect.h.inc>
#define GET_TYPEDEF_CLASSES
#include <graph_types.h.inc>
#define GET_ATTRDEF_CLASSES
#include <graph_attributes.h.inc>
#define GET_OP_CLASSES
#include <graph_ops.h.inc>

namespace plait::compiler {

/// Attributes of a map, reduction or concatenation, for the report: the operator that it came from,
/// and the composite that it is part of, as in "rms_norm 3".
inline constexpr llvm::StringLiteral kOrigin = "origin", kPattern = "pattern";
/// Its number of a cluster, and then of a kernel.
inline constexpr llvm::StringLiteral kGroup = "group";
/// Why it is not in the kernel that makes one of its operands.
inline constexpr llvm::StringLiteral kApart = "apart";

/// Null if the module has none.
mlir::func::FuncOp graph_of(mlir::ModuleOp module);
/// Those of the outermost module around `op`.
llvm::ArrayRef<int64_t> hints_of(mlir::Operation* op);
/// The module's `graph.device`, whose operators are compiled: "cpu" if it has none.
llvm::StringRef device_of(mlir::ModuleOp module);

inline StridedType type_of(mlir::Value tensor) { return cast<StridedType>(tensor.getType()); }
/// The tensor whose storage it views, or itself.
mlir::Value base_of(mlir::Value tensor);
inline bool is_fusible(mlir::Operation* op) { return isa<MapOp, ReduceOp, ConcatOp>(op); }

/// The type of one element in memory, where a bool is an i8. Null if kernels do not handle it.
mlir::Type stored_type(mlir::MLIRContext* context, llvm::StringRef dtype);

}  // namespace plait::compiler
