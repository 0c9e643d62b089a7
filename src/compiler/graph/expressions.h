// Finds expressions in a graph. They are written as in
//
//   mul(x, rsqrt(add(div(sum(mul(x, x)), #), #))) | div(x, Root)
//
// - `name(...)` is a map of that function, a reduction with that combiner, or a `concat`. Operands
//   of `add` and `mul` may come in either order. Copies and dims of size 1 are looked through.
// - A lower-case name is any value, and the same wherever it recurs. `part(x)` is a view into the
//   storage of `x`, which must have come before.
// - `#` is any constant or size. A number is that constant, to 0.01% unless it is a multiple of
// 0.5.
// - A capitalised name stands for the expression that is so named.
#pragma once

#include "compiler/graph/dialect.h"

namespace plait::compiler {

struct NamedExpression {
  llvm::StringLiteral name, text;
};

/// The operations that make up the expression if `root` is its value, and else none. Those that
/// have a kPattern are part of no expression.
llvm::SmallVector<mlir::Operation*> match_expression(mlir::Value root, llvm::StringRef expression,
                                                     llvm::ArrayRef<NamedExpression> names);

}  // namespace plait::compiler
