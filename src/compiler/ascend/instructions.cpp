#include "compiler/ascend/instructions.h"

#include <mlir/Dialect/Math/IR/Math.h>
#include <mlir/IR/Matchers.h>

#include <numbers>

namespace plait::compiler::ascend {
namespace {

namespace arith = mlir::arith;
namespace math = mlir::math;
using mlir::Type;
using mlir::Value;

/// Builds operations out of simpler ones, which may need rewriting in turn.
class Rewriter {
 public:
  explicit Rewriter(mlir::Operation* op) : builder_(op->getLoc(), op) {}

  /// Null if it stays.
  Value rewritten(mlir::Operation* op) {
    if (op->getNumOperands() == 0) {
      return {};
    }
    const Value x = op->getOperand(0);
    if (isa<arith::NegFOp>(op)) {
      return times(x, number(x.getType(), -1));
    }
    if (isa<math::ExpM1Op>(op)) {
      return expm1(x);
    }
    if (isa<math::Log1pOp>(op)) {
      return log1p(x);
    }
    if (isa<math::TanhOp>(op)) {
      const Value power = expm1(times(make<arith::MinimumFOp>(x, real(10)), real(2)));
      return make<arith::DivFOp>(power, plus(power, real(2)));
    }
    if (isa<math::ErfOp>(op)) {
      return erf(x);
    }
    if (isa<arith::ExtSIOp, arith::ExtUIOp, arith::SIToFPOp, arith::UIToFPOp>(op)) {
      return widened(x, op->getResult(0).getType(), isa<arith::ExtUIOp, arith::UIToFPOp>(op));
    }
    if (isa<arith::TruncIOp>(op)) {
      return narrowed(x, op->getResult(0).getType());
    }
    return in_whole_words(op);
  }

 private:
  template <class Op, class... Arguments>
  Value make(Arguments... arguments) {
    return Op::create(builder_, arguments...);
  }
  Value number(Type type, int value) {
    return make<arith::ConstantOp>(type.isInteger()
                                       ? mlir::TypedAttr(builder_.getIntegerAttr(type, value))
                                       : builder_.getFloatAttr(type, value));
  }
  Value real(double value) { return make<arith::ConstantOp>(builder_.getF32FloatAttr(value)); }
  Value plus(Value x, Value y) { return make<arith::AddFOp>(x, y); }
  Value times(Value x, Value y) { return make<arith::MulFOp>(x, y); }
  Value if_below(Value x, double bound, Value below, Value otherwise) {
    return make<arith::SelectOp>(make<arith::CmpFOp>(arith::CmpFPredicate::OLT, x, real(bound)),
                                 below, otherwise);
  }
  /// The highest power's factor comes first.
  Value polynomial(Value x, llvm::ArrayRef<double> factors) {
    Value sum = real(factors[0]);
    for (const double factor : factors.drop_front()) {
      sum = plus(times(x, sum), real(factor));
    }
    return sum;
  }

  // Near 0, these two take Taylor's series, as subtracting from 1 would lose digits.
  Value expm1(Value x) {
    const Value series =
        times(x, polynomial(x, {1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2, 1}));
    const Value direct = plus(make<math::ExpOp>(x), real(-1));
    return if_below(make<math::AbsFOp>(x), 0.35, series, direct);
  }
  // Elsewhere it is formula 7.1.26 of Abramowitz and Stegun.
  Value erf(Value x) {
    const Value square = times(x, x), size = make<math::AbsFOp>(x);
    const Value sum = polynomial(square, {-1. / 1320, 1. / 216, -1. / 42, 1. / 10, -1. / 3, 1});
    const Value series = times(times(x, sum), real(2 * std::numbers::inv_sqrtpi));
    const Value divisor = polynomial(size, {0.3275911, 1});
    const Value t = make<arith::DivFOp>(real(-1), divisor);
    const Value scale =
        times(t, polynomial(t, {1.061405429, 1.453152027, 1.421413741, 0.284496736, 0.254829592}));
    const Value tail = times(scale, make<math::ExpOp>(make<arith::NegFOp>(square)));
    const Value positive = plus(tail, real(1));
    return if_below(size, 0.5, series, if_below(x, 0, make<arith::NegFOp>(positive), positive));
  }
  // The quotient undoes the rounding of the sum.
  Value log1p(Value x) {
    const Value sum = plus(x, real(1)), logarithm = make<math::LogOp>(sum);
    const Value exact = times(logarithm, make<arith::DivFOp>(x, plus(sum, real(-1))));
    return if_below(make<math::AbsFOp>(x), 0x1p-23, x, if_below(x, 0x1p24, exact, logarithm));
  }

  /// Bits become numbers by selection. Bytes convert only to and from float16, and int16 to reals.
  Value widened(Value x, Type to, bool is_unsigned) {
    const Type from = x.getType(), word = builder_.getI32Type(), half = builder_.getF16Type();
    const bool to_real = !to.isInteger();
    if ((to.isF16() || to.isBF16()) && (is_unsigned || !from.isInteger(8) || to != half)) {
      const Type single = builder_.getF32Type();
      return make<arith::TruncFOp>(
          to, is_unsigned ? make<arith::UIToFPOp>(single, x) : make<arith::SIToFPOp>(single, x));
    }
    if (from.isInteger(1) && (to.isF32() || !to_real)) {
      const Value chosen = make<arith::SelectOp>(x, real(is_unsigned ? 1 : -1), real(0));
      return to_real ? chosen
                     : make<arith::FPToSIOp>(
                           to, to.isInteger(8) ? make<arith::TruncFOp>(half, chosen) : chosen);
    }
    if (from.getIntOrFloatBitWidth() >= 32) {
      return {};
    }
    const Type through = from.isInteger(8) ? half : builder_.getF32Type();
    if (to == through && !is_unsigned) {
      return {};
    }
    Value whole = from.isInteger(1)
                      ? make<arith::ExtSIOp>(word, x)
                      : make<arith::FPToSIOp>(word, make<arith::SIToFPOp>(through, x));
    if (is_unsigned) {
      whole = make<arith::AndIOp>(whole, number(word, (1 << from.getIntOrFloatBitWidth()) - 1));
    }
    return to_real            ? make<arith::SIToFPOp>(to, whole)
           : to == word       ? whole
           : to.isInteger(64) ? make<arith::ExtSIOp>(to, whole)
                              : make<arith::TruncIOp>(to, whole);
  }
  Value narrowed(Value x, Type to) {
    const Type from = x.getType(), word = builder_.getI32Type();
    if (to.isInteger(1)) {
      const Value lowest = make<arith::AndIOp>(x, number(from, 1));
      return make<arith::CmpIOp>(arith::CmpIPredicate::ne, lowest, number(from, 0));
    }
    return from.isInteger(64) && to != word
               ? make<arith::TruncIOp>(to, make<arith::TruncIOp>(word, x))
               : Value();
  }

  /// Bits and bytes have no arithmetic.
  Value in_whole_words(mlir::Operation* op) {
    using Predicate = arith::CmpIPredicate;
    const Type type = op->getOperands().back().getType(), word = builder_.getI32Type();
    if (!(type.isInteger(1) || type.isInteger(8)) ||
        isa<arith::AndIOp, arith::OrIOp, arith::XOrIOp>(op)) {
      return {};
    }
    auto comparison = dyn_cast<arith::CmpIOp>(op);
    const Value x = op->getOperand(0);
    if (comparison && comparison.getPredicate() == Predicate::ne && type.isInteger(8) &&
        matchPattern(comparison.getRhs(), mlir::m_Zero())) {
      auto stored = x.getDefiningOp<arith::ExtUIOp>();
      if (stored && stored.getIn().getType().isInteger(1)) {
        return stored.getIn();
      }
      const Type half = builder_.getF16Type();
      return make<arith::CmpFOp>(arith::CmpFPredicate::UNE, make<arith::SIToFPOp>(half, x),
                                 number(half, 0));
    }
    const bool is_unsigned = isa<arith::MaxUIOp, arith::MinUIOp>(op) ||
                             (comparison && comparison.getPredicate() >= Predicate::ult);
    llvm::SmallVector<Value> words = op->getOperands();
    for (Value& value : llvm::drop_begin(words, isa<arith::SelectOp>(op) ? 1 : 0)) {
      value = is_unsigned ? make<arith::ExtUIOp>(word, value) : make<arith::ExtSIOp>(word, value);
    }
    mlir::Operation* wide = builder_.clone(*op);
    wide->setOperands(words);
    if (comparison) {
      return wide->getResult(0);
    }
    wide->getResult(0).setType(word);
    return make<arith::TruncIOp>(type, wide->getResult(0));
  }

  mlir::ImplicitLocOpBuilder builder_;
};

}  // namespace

Instruction instruction_of(mlir::Operation* op) {
  static const std::map<llvm::StringRef, Instruction> known = [] {
    std::map<llvm::StringRef, Instruction> all;
    const auto add = [&](const Instruction& instruction, llvm::ArrayRef<const char*> ops) {
      for (const char* name : ops) {
        all[name] = instruction;
      }
    };
    add({"vadd", "", true}, {"addf", "addi"});
    add({"vsub", "", true}, {"subf", "subi"});
    add({"vmul", "", true}, {"mulf", "muli"});
    add({"vmax", "", true}, {"maximumf", "maxnumf", "maxsi", "maxui"});
    add({"vmin", "", true}, {"minimumf", "minnumf", "minsi", "minui"});
    for (const auto& [name, instruction] : {std::pair("divf", "vdiv"),
                                            {"andi", "vand"},
                                            {"ori", "vor"},
                                            {"xori", "vxor"},
                                            {"select", "vsel"},
                                            {"absf", "vabs"},
                                            {"exp", "vexp"},
                                            {"log", "vln"},
                                            {"sqrt", "vsqrt"}}) {
      add({instruction, ""}, {name});
    }
    add({"vcast", "round_mode = <rint>"}, {"extf", "truncf", "sitofp", "extsi", "roundeven"});
    add({"vcast", "round_mode = <trunc>"}, {"fptosi", "trunc"});
    add({"vcast", "round_mode = <truncwithoverflow>"}, {"trunci"});
    add({"vcast", "round_mode = <floor>"}, {"floor"});
    add({"vcast", "round_mode = <ceil>"}, {"ceil"});
    return all;
  }();
  const auto is_double = [](Type type) { return type.isF64(); };
  if (llvm::any_of(op->getOperandTypes(), is_double) || is_double(op->getResult(0).getType())) {
    return {};
  }
  llvm::StringRef predicate;
  if (auto whole = dyn_cast<arith::CmpIOp>(op)) {
    predicate = stringifyEnum(whole.getPredicate());
  } else if (auto real = dyn_cast<arith::CmpFOp>(op)) {
    predicate = stringifyEnum(real.getPredicate());
    if (!llvm::is_contained({"oeq", "une", "olt", "ole", "ogt", "oge"}, predicate)) {
      return {};
    }
  }
  if (!predicate.empty()) {
    return {"vcmp", "compare_mode = <" + predicate.take_back(2).str() + ">", true};
  }
  const auto found = known.find(op->getName().stripDialect());
  return found == known.end() ? Instruction() : found->second;
}

void select_instructions(Nest& nest, mlir::Location location) {
  const Nest old = nest;
  nest.set_body(location, [&](mlir::ImplicitLocOpBuilder& builder, mlir::ValueRange read) {
    return old.compute(builder, read);
  });
  // Users come first, and then what was built for them.
  for (mlir::Operation* op = &nest.body->back(); op != nullptr;) {
    const bool is_last = op == &nest.body->back();
    if (!is_last && !op->use_empty()) {
      if (const Value value = Rewriter(op).rewritten(op)) {
        op->getResult(0).replaceAllUsesWith(value);
      }
    }
    const bool is_dead = !is_last && op->use_empty();
    for (mlir::OpOperand& operand : op->getOpOperands()) {
      mlir::Operation* source = operand.get().getDefiningOp();
      if (!is_dead && source != nullptr && source->getBlock() != nest.body.get()) {
        operand.set(mlir::OpBuilder(op).clone(*source)->getResult(0));
      }
    }
    mlir::Operation* done = std::exchange(op, op->getPrevNode());
    if (is_dead) {
      done->erase();
    }
  }
}

}  // namespace plait::compiler::ascend
