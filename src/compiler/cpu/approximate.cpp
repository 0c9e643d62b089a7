// Expands what a processor has no fast instruction for, on scalars and vectors alike: functions of
// float32, bfloat16's conversions, and maxima.
#include <mlir/Dialect/Math/IR/Math.h>
#include <mlir/Dialect/Math/Transforms/Passes.h>
#include <mlir/IR/AttrTypeSubElements.h>
#include <mlir/Transforms/GreedyPatternRewriteDriver.h>

#include <numbers>

#include "compiler/loops/nest.h"
#include "compiler/passes.h"

namespace plait::compiler {
namespace {

/// Writes the replacement of one operation, in its shape.
class Expansion {
 public:
  explicit Expansion(mlir::Operation* op) : b_(op->getLoc(), op), op_(op) {}

  /// Null if the operation stays.
  mlir::Value replacement() {
    namespace arith = mlir::arith;
    const mlir::Type to = getElementTypeOrSelf(op_->getResult(0));
    if (auto constant = dyn_cast<arith::ConstantOp>(op_); constant && to.isBF16()) {
      const auto many = dyn_cast<mlir::DenseElementsAttr>(constant.getValue());
      const auto one =
          many ? many.getSplatValue<mlir::FloatAttr>() : cast<mlir::FloatAttr>(constant.getValue());
      return as(to, number(b_.getIntegerAttr(b_.getI16Type(), one.getValue().bitcastToAPInt())));
    }
    if (op_->getNumOperands() == 0) {
      return {};
    }
    const mlir::Value x = op_->getOperands().front(), y = op_->getOperands().back();
    if (isa<arith::ExtFOp>(op_) && getElementTypeOrSelf(x).isBF16()) {
      const mlir::Value wide = from_bfloat16(x);
      return to.isF32() ? wide : arith::ExtFOp::create(b_, shaped(to), wide);
    }
    if (isa<arith::TruncFOp>(op_) && to.isBF16()) {
      return to_bfloat16(getElementTypeOrSelf(x).isF32()
                             ? x
                             : arith::TruncFOp::create(b_, shaped(b_.getF32Type()), x));
    }
    if (isa<arith::MaxNumFOp>(op_)) {
      return choose(Compare::OGT, y, x, y, x);
    }
    if (isa<arith::MaximumFOp, arith::MinimumFOp>(op_)) {
      const auto order = isa<arith::MaximumFOp>(op_) ? Compare::OGT : Compare::OLT;
      return choose(Compare::UNO, x, x, x, choose(order, x, y, x, y));
    }
    if (to.isF32() && isa<mlir::math::ExpOp>(op_)) {
      return exp(x);
    }
    return to.isF32() && isa<mlir::math::ErfOp>(op_) ? erf(x) : mlir::Value();
  }

 private:
  using Compare = mlir::arith::CmpFPredicate;

  mlir::Type shaped(mlir::Type element) {
    auto vector = dyn_cast<mlir::VectorType>(op_->getResult(0).getType());
    return vector ? vector.clone(element) : element;
  }

  mlir::Value number(mlir::TypedAttr value) {
    const auto vector = dyn_cast<mlir::VectorType>(shaped(value.getType()));
    return mlir::arith::ConstantOp::create(
        b_,
        vector ? cast<mlir::TypedAttr>(mlir::DenseElementsAttr::get(vector, mlir::Attribute(value)))
               : value);
  }

  mlir::Value real(float value) { return number(b_.getF32FloatAttr(value)); }
  mlir::Value whole(int32_t value) { return number(b_.getI32IntegerAttr(value)); }

  mlir::Value as(mlir::Type element, mlir::Value bits) {
    return mlir::arith::BitcastOp::create(b_, shaped(element), bits);
  }

  template <class Op, class... Operands>
  mlir::Value of(Operands... operands) {
    return Op::create(b_, operands...);
  }

  mlir::Value choose(Compare how, mlir::Value x, mlir::Value y, mlir::Value yes, mlir::Value no) {
    return of<mlir::arith::SelectOp>(of<mlir::arith::CmpFOp>(how, x, y), yes, no);
  }

  /// NaN stays NaN.
  mlir::Value clamp(mlir::Value x, float low, float high) {
    const mlir::Value floor = real(low), ceiling = real(high);
    x = choose(Compare::OGT, floor, x, floor, x);
    return choose(Compare::OLT, ceiling, x, ceiling, x);
  }

  /// The highest power comes first.
  mlir::Value polynomial(mlir::Value x, llvm::ArrayRef<float> factors) {
    mlir::Value sum = real(factors[0]);
    for (const float factor : factors.drop_front()) {
      sum = of<mlir::math::FmaOp>(sum, x, real(factor));
    }
    return sum;
  }

  /// 2^(n-1) times 2·exp(r), where x = n·ln 2 + r, so that the largest floats are reached. Results
  /// below 1.7e-38 are 0, which spares some processors a trap for each masked score.
  mlir::Value exp(mlir::Value x) {
    x = clamp(x, -87.5F, 88.8F);
    // Adding it rounds to a whole number, and leaves the exponent of 2^(n-1) in the lowest bits.
    const mlir::Value rounder = real(0x1.8p23F + 126);
    const mlir::Value biased =
        of<mlir::math::FmaOp>(x, real(std::numbers::log2e_v<float>), rounder);
    const mlir::Value n = of<mlir::arith::SubFOp>(biased, rounder);
    constexpr float kLog = std::numbers::ln2_v<float>;
    mlir::Value r = of<mlir::math::FmaOp>(n, real(-kLog), x);
    r = of<mlir::math::FmaOp>(n, real(kLog - std::numbers::ln2), r);
    const mlir::Value twice =
        polynomial(r, {0.0165805673F, 0.0837961961F, 0.333352752F, 0.999982966F, 1.99999941F, 2});
    const mlir::Value power = of<mlir::arith::ShLIOp>(as(b_.getI32Type(), biased), whole(23));
    return of<mlir::arith::MulFOp>(twice, as(b_.getF32Type(), power));
  }

  /// A rational function, which is 1 where it is clamped.
  mlir::Value erf(mlir::Value x) {
    x = clamp(x, -3.832506857F, 3.832506857F);
    const mlir::Value square = of<mlir::arith::MulFOp>(x, x);
    const mlir::Value above = of<mlir::arith::MulFOp>(
        x, polynomial(square, {2.290506586e-4F, 3.408291011e-3F, 5.095569506e-2F, 1.852083224e-1F,
                               1.128379144F}));
    const mlir::Value ratio = of<mlir::arith::DivFOp>(
        above, polynomial(square, {-1.179160295e-7F, 2.354796647e-5F, 1.017962528e-3F,
                                   1.407047017e-2F, 1.109850518e-1F, 4.974692511e-1F, 1}));
    return clamp(ratio, -1, 1);
  }

  mlir::Value from_bfloat16(mlir::Value x) {
    const mlir::Value low =
        of<mlir::arith::ExtUIOp>(shaped(b_.getI32Type()), as(b_.getI16Type(), x));
    return as(b_.getF32Type(), of<mlir::arith::ShLIOp>(low, whole(16)));
  }

  /// To the nearest, or the even one.
  mlir::Value to_bfloat16(mlir::Value x) {
    const mlir::Value bits = as(b_.getI32Type(), x), sixteen = whole(16);
    const mlir::Value odd =
        of<mlir::arith::AndIOp>(of<mlir::arith::ShRUIOp>(bits, sixteen), whole(1));
    const mlir::Value rounded =
        of<mlir::arith::AddIOp>(of<mlir::arith::AddIOp>(bits, whole(0x7FFF)), odd);
    // All ones are a NaN too.
    const mlir::Value nan = of<mlir::arith::ExtSIOp>(shaped(b_.getI32Type()),
                                                     of<mlir::arith::CmpFOp>(Compare::UNO, x, x));
    const mlir::Value high =
        of<mlir::arith::ShRUIOp>(of<mlir::arith::OrIOp>(rounded, nan), sixteen);
    return as(b_.getBF16Type(), of<mlir::arith::TruncIOp>(shaped(b_.getI16Type()), high));
  }

  mlir::ImplicitLocOpBuilder b_;
  mlir::Operation* op_;
};

void approximate(mlir::ModuleOp module) {
  const mlir::ModuleOp kernels = kernels_of(module) ? kernels_of(module) : module;
  mlir::MLIRContext* context = module.getContext();
  std::vector<mlir::Operation*> others;
  kernels->walk([&](mlir::Operation* op) {
    namespace math = mlir::math;
    if (isa<math::LogOp, math::Log1pOp, math::ExpM1Op, math::TanhOp>(op)) {
      others.push_back(op);
    }
  });
  mlir::RewritePatternSet patterns(context);
  mlir::populateMathPolynomialApproximationPatterns(
      patterns, [](llvm::StringRef name) { return name != mlir::math::ExpOp::getOperationName(); });
  (void)mlir::applyOpPatternsGreedily(
      others, std::move(patterns),
      mlir::GreedyRewriteConfig().setStrictness(mlir::GreedyRewriteStrictness::ExistingAndNewOps));

  kernels->walk([](mlir::Operation* op) {
    if (const mlir::Value value =
            op->getNumResults() == 1 ? Expansion(op).replacement() : nullptr) {
      op->getResult(0).replaceAllUsesWith(value);
      op->erase();
    }
  });
  // Nothing computes in bfloat16 any more, and LLVM moves integers better.
  mlir::AttrTypeReplacer replacer;
  replacer.addReplacement([&](mlir::BFloat16Type) { return mlir::IntegerType::get(context, 16); });
  replacer.recursivelyReplaceElementsIn(kernels, /*replaceAttrs=*/true, /*replaceLocs=*/false,
                                        /*replaceTypes=*/true);
}

const RegisteredPass kApproximate(
    "approximate", "Expands exp and the like into polynomials, and bfloat16 into integers",
    approximate);

}  // namespace
}  // namespace plait::compiler
