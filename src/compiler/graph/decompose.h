// The rules of plait-decompose, which write torch's operators in primitives.
#pragma once

#include "compiler/graph/formula.h"

namespace plait::compiler {

/// One call as a rule sees it. Arguments are numbered as in the operator's schema.
///
/// It begins by following the first result, and by computing in that result's widened dtype.
class Decomposition : public Formula {
 public:
  explicit Decomposition(CallOp call);

  /// Such as "add", for aten.add.Tensor.
  llvm::StringRef name() const;
  StridedType result() const { return result_; }

  /// Whether the argument is there, and not None.
  bool has(size_t argument) const;
  /// A tensor, or a number that is constant or symbolic.
  Term operator[](size_t argument);
  Term tensor(size_t argument);
  /// That tensor, which it follows from now on, computing in its widened dtype.
  Term main(size_t argument);
  /// Those of a list that are not empty.
  llvm::SmallVector<Term> tensors(size_t argument);
  double number(size_t argument) const;
  bool flag(size_t argument) const { return has(argument) && number(argument) != 0; }
  llvm::StringRef text(size_t argument) const;
  Size integer(size_t argument) const { return integer(at(argument)); }
  Sizes integers(size_t argument) const;
  size_t dim(size_t argument, size_t rank) const;
  /// One dim or a list. None and the empty list mean all.
  DimSet dims(size_t argument, size_t rank) const;
  int64_t likely(const Size& size) const { return size.at(hints_of(call_)); }

  /// Whether anything uses that result.
  bool needs(size_t result) const;
  void give(size_t result, const Term& term) { given_[result] = term; }
  /// Replaces the call's results with what was given.
  void replace();

 private:
  mlir::Attribute at(size_t argument) const;
  /// Null unless the attribute names an operand.
  mlir::Value operand(mlir::Attribute attribute) const;
  Term term(mlir::Attribute attribute);
  Size integer(mlir::Attribute attribute) const;

  mutable CallOp call_;
  StridedType result_;
  llvm::SmallVector<std::optional<Term>> given_;
};

struct OperatorRule {
  /// Apart by spaces, without "aten." and ".default".
  llvm::StringLiteral operators;
  /// Returns the first result, and gives the others.
  Term (*write)(Decomposition&);
};

/// Operators whose results are all views of their first operand, as OperatorRule names them.
extern const llvm::StringLiteral kViewOperators;

llvm::ArrayRef<OperatorRule> copying_rules();
llvm::ArrayRef<OperatorRule> pointwise_rules();
llvm::ArrayRef<OperatorRule> activation_rules();
llvm::ArrayRef<OperatorRule> reduction_rules();
llvm::ArrayRef<OperatorRule> composite_rules();

/// Whether the call is known to read its operands' values, and to keep or return none of them.
bool only_reads(CallOp call);
/// The largest finite value of a floating dtype.
double largest_of(llvm::StringRef dtype);

}  // namespace plait::compiler
