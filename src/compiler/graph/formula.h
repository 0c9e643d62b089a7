// Arithmetic on tensors that leaves primitives of the graph dialect behind:
//
//   const Term e = exp(x - formula.reduce("peak", x, last));
#pragma once

#include <stdexcept>

#include "compiler/graph/dialect.h"

namespace plait::compiler {

/// Primitives cannot express this. The message is the reason in the report.
class Inexpressible : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Formula;

/// A tensor, size or constant of the graph, or a number that has not entered it yet.
class Term {
 public:
  Term(double number = 0) : number_(number) {}
  Term(Formula& formula, mlir::Value value) : formula_(&formula), value_(value) {}

  /// Null for a number.
  mlir::Value value() const { return value_; }
  /// Null unless it is a tensor.
  StridedType type() const { return value_ ? dyn_cast<StridedType>(value_.getType()) : nullptr; }
  Sizes sizes() const { return type() ? type().getLayout().sizes : Sizes(); }

  friend Term operator+(const Term& a, const Term& b) { return apply("add", {a, b}); }
  friend Term operator-(const Term& a, const Term& b) { return apply("sub", {a, b}); }
  friend Term operator*(const Term& a, const Term& b) {
    return a.is_one() ? b : b.is_one() ? a : apply("mul", {a, b});
  }
  friend Term operator/(const Term& a, const Term& b) {
    return b.is_one() ? a : apply("div", {a, b});
  }
  friend Term operator-(const Term& a) { return apply("neg", {a}); }
  friend Term operator<(const Term& a, const Term& b) { return apply("lt", {a, b}); }
  friend Term operator<=(const Term& a, const Term& b) { return apply("le", {a, b}); }
  friend Term operator>(const Term& a, const Term& b) { return apply("gt", {a, b}); }
  friend Term operator>=(const Term& a, const Term& b) { return apply("ge", {a, b}); }
  friend Term equals(const Term& a, const Term& b) { return apply("eq", {a, b}); }
  friend Term where(const Term& test, const Term& a, const Term& b) {
    return apply("where", {test, a, b});
  }
  friend Term at_least(const Term& a, const Term& b) { return apply("max", {a, b}); }
  friend Term at_most(const Term& a, const Term& b) { return apply("min", {a, b}); }
  friend Term abs(const Term& a) { return apply("abs", {a}); }
  friend Term exp(const Term& a) { return apply("exp", {a}); }
  friend Term expm1(const Term& a) { return apply("expm1", {a}); }
  friend Term log(const Term& a) { return apply("log", {a}); }
  friend Term log1p(const Term& a) { return apply("log1p", {a}); }
  friend Term erf(const Term& a) { return apply("erf", {a}); }
  friend Term sqrt(const Term& a) { return apply("sqrt", {a}); }
  friend Term rsqrt(const Term& a) { return apply("rsqrt", {a}); }
  friend Term sigmoid(const Term& a) { return apply("sigmoid", {a}); }

 private:
  friend class Formula;

  bool is_one() const { return !value_ && number_ == 1; }
  /// One of the operands must be in the graph.
  static Term apply(llvm::StringRef function, llvm::ArrayRef<Term> operands);

  Formula* formula_ = nullptr;
  mlir::Value value_;
  double number_ = 0;
};

/// A bit for each dim.
using DimSet = uint64_t;

/// Builds in front of one operation. Any method may throw Inexpressible.
class Formula {
 public:
  /// What it makes has this kOrigin and kPattern.
  Formula(mlir::Operation* before, llvm::StringRef origin, mlir::StringAttr pattern = {});

  /// The dtype that functions are computed in from now on.
  void compute_in(llvm::StringRef dtype) { compute_ = dtype; }
  llvm::StringRef compute() const { return compute_; }
  /// From now on, results have their dims in the same order in memory as this type.
  void follow(StridedType type);
  /// Gives what it makes from now on a kPattern of this name, and a number that the graph lacks.
  void begin_pattern(llvm::StringRef name);

  Term constant(mlir::TypedAttr number);
  Term size(const Size& size);
  Term map(llvm::StringRef function, llvm::ArrayRef<Term> operands, llvm::StringRef compute = {});
  Term convert(const Term& term, llvm::StringRef dtype);
  /// A new tensor, to whose sizes the term broadcasts.
  Term spread(const Term& term, const Sizes& sizes, llvm::StringRef dtype);
  /// The dims stay, with size 1.
  Term reduce(llvm::StringRef combiner, const Term& tensor, DimSet dims);
  /// How many elements each result of such a reduction combines.
  Term count(const Term& tensor, DimSet dims);
  Term sum(const Term& tensor, DimSet dims) { return reduce("sum", tensor, dims); }
  Term mean(const Term& tensor, DimSet dims) { return sum(tensor, dims) / count(tensor, dims); }
  Term join(llvm::ArrayRef<Term> tensors, size_t dim, llvm::StringRef dtype);

  Term view(const Term& tensor, const Layout& layout);
  Term slice(const Term& tensor, size_t dim, const Size& start, const Size& length);
  Term unsqueeze(const Term& tensor, size_t dim);
  /// A library call with one result.
  Term call(llvm::StringRef callee, mlir::ValueRange operands,
            llvm::ArrayRef<mlir::Attribute> arguments, StridedType result, llvm::StringRef reason);

  /// The term in storage of its own, of exactly this type. It broadcasts to the type's sizes, or
  /// differs from them by dims of size 1. A map that nothing uses yet is changed to that type.
  mlir::Value finish(const Term& term, StridedType type);
  /// Erases all that it made.
  void abandon();

  StridedType dense(const Sizes& sizes, llvm::StringRef dtype) const;
  mlir::ImplicitLocOpBuilder& builder() { return builder_; }

 private:
  Term keep(mlir::Operation* op);
  mlir::Value value_for(const Term& term);
  Term map_to(StridedType type, llvm::StringRef function, llvm::ArrayRef<Term> operands,
              llvm::StringRef compute);

  mlir::ImplicitLocOpBuilder builder_;
  mlir::StringAttr origin_, pattern_;
  llvm::StringRef compute_, device_;
  /// From the innermost in memory. Each dim is counted from the last, as in broadcasting.
  llvm::SmallVector<size_t> order_;
  llvm::SmallVector<mlir::Operation*> made_;
};

/// Such as "rope 7", with a number that no operation of the block has.
mlir::StringAttr new_pattern(mlir::Block& block, llvm::StringRef name);
/// Whether they differ at most in the strides of dims of size 1.
bool lie_alike(const Layout& one, const Layout& other);
StridedType with_layout(StridedType type, const Layout& layout);

}  // namespace plait::compiler
