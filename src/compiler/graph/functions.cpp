#include "compiler/graph/functions.h"

#include <mlir/Dialect/Math/IR/Math.h>
#include <mlir/IR/Matchers.h>

#include <cmath>

namespace plait::compiler {
namespace {

/// The operands of a function, in the type that it is evaluated in. A bool is an i1.
struct Evaluation {
  mlir::ImplicitLocOpBuilder& builder;
  llvm::SmallVector<mlir::Value> x;
  bool is_exact, is_unsigned;

  mlir::Type type() const { return x.back().getType(); }
  bool is_real() const { return isa<mlir::FloatType>(type()); }

  mlir::Value number(double value) const {
    return mlir::arith::ConstantOp::create(
        builder, is_real() ? mlir::TypedAttr(builder.getFloatAttr(type(), value))
                           : builder.getIntegerAttr(type(), static_cast<int64_t>(value)));
  }
  template <typename Op, typename... Values>
  mlir::Value real(Values... values) const {
    using mlir::arith::FastMathFlags;
    return Op::create(builder, values..., is_exact ? FastMathFlags::none : FastMathFlags::contract);
  }
  template <typename Op, typename... Values>
  mlir::Value whole(Values... values) const {
    return Op::create(builder, values...);
  }
};

template <typename Op>
mlir::Value emit_unary(const Evaluation& e) {
  return e.real<Op>(e.x[0]);
}

template <typename Op>
mlir::Value emit_bitwise(const Evaluation& e) {
  return e.whole<Op>(e.x[0], e.x[1]);
}

template <typename Real, typename Signed, typename Unsigned = Signed>
mlir::Value emit_binary(const Evaluation& e) {
  if (e.is_real()) {
    return e.real<Real>(e.x[0], e.x[1]);
  }
  return e.is_unsigned ? emit_bitwise<Unsigned>(e) : emit_bitwise<Signed>(e);
}

template <mlir::arith::CmpFPredicate Real, mlir::arith::CmpIPredicate Signed,
          mlir::arith::CmpIPredicate Unsigned = Signed>
mlir::Value emit_comparison(const Evaluation& e) {
  if (e.is_real()) {
    return mlir::arith::CmpFOp::create(e.builder, Real, e.x[0], e.x[1]);
  }
  return mlir::arith::CmpIOp::create(e.builder, e.is_unsigned ? Unsigned : Signed, e.x[0], e.x[1]);
}

mlir::Value emit_quotient(const Evaluation& e) {
  llvm::APFloat divisor(0.0);
  if (!e.is_exact && matchPattern(e.x[1], mlir::m_ConstantFloat(&divisor))) {
    const double inverse = 1 / divisor.convertToDouble();
    if (std::isnormal(static_cast<float>(inverse))) {
      return e.real<mlir::arith::MulFOp>(e.x[0], e.number(inverse));
    }
  }
  return e.real<mlir::arith::DivFOp>(e.x[0], e.x[1]);
}

mlir::Value emit_negative(const Evaluation& e) {
  return e.is_real() ? e.real<mlir::arith::NegFOp>(e.x[0])
                     : e.whole<mlir::arith::SubIOp>(e.number(0), e.x[0]);
}

mlir::Value emit_magnitude(const Evaluation& e) {
  if (e.is_real()) {
    return e.real<mlir::math::AbsFOp>(e.x[0]);
  }
  return e.is_unsigned ? e.x[0] : e.whole<mlir::arith::MaxSIOp>(e.x[0], emit_negative(e));
}

mlir::Value emit_complement(const Evaluation& e) {
  const auto ones = llvm::APInt::getAllOnes(e.type().getIntOrFloatBitWidth());
  return mlir::arith::XOrIOp::create(
      e.builder, e.x[0],
      mlir::arith::ConstantOp::create(e.builder, e.builder.getIntegerAttr(e.type(), ones)));
}

mlir::Value emit_inverse_root(const Evaluation& e) {
  const mlir::Value root = e.real<mlir::math::SqrtOp>(e.x[0]);
  return e.real<mlir::arith::DivFOp>(e.number(1), root);
}

mlir::Value emit_sigmoid(const Evaluation& e) {
  const mlir::Value power = e.real<mlir::math::ExpOp>(emit_negative(e)), one = e.number(1);
  return e.real<mlir::arith::DivFOp>(one, e.real<mlir::arith::AddFOp>(one, power));
}

mlir::Value emit_choice(const Evaluation& e) {
  return e.whole<mlir::arith::SelectOp>(e.x[0], e.x[1], e.x[2]);
}

/// The dtypes that a function may be computed in. Half types are evaluated as float32.
enum Domain : unsigned {
  kOfBools = 1,
  kOfIntegers = 2,
  kOfSingles = 4,
  kOfDoubles = 8,
  kOfBits = kOfBools | kOfIntegers,
  kOfReals = kOfSingles | kOfDoubles,
  kOfNumbers = kOfIntegers | kOfReals,
  kOfAll = kOfBools | kOfNumbers,
};

struct ScalarFunction {
  llvm::StringLiteral name;
  size_t operands;
  Domain domain;
  mlir::Value (*emit)(const Evaluation&);
};

const ScalarFunction* function_named(llvm::StringRef name) {
  using namespace mlir::arith;
  namespace math = mlir::math;
  using F = CmpFPredicate;
  using I = CmpIPredicate;
  static constexpr ScalarFunction kFunctions[] = {
      {"copy", 1, kOfAll, [](const Evaluation& e) { return e.x[0]; }},
      {"where", 3, kOfAll, emit_choice},
      {"add", 2, kOfNumbers, emit_binary<AddFOp, AddIOp>},
      {"sub", 2, kOfNumbers, emit_binary<SubFOp, SubIOp>},
      {"mul", 2, kOfAll, emit_binary<MulFOp, MulIOp>},
      {"div", 2, kOfReals, emit_quotient},
      {"max", 2, kOfAll, emit_binary<MaximumFOp, MaxSIOp, MaxUIOp>},
      {"min", 2, kOfAll, emit_binary<MinimumFOp, MinSIOp, MinUIOp>},
      {"neg", 1, kOfNumbers, emit_negative},
      {"abs", 1, kOfNumbers, emit_magnitude},
      {"eq", 2, kOfAll, emit_comparison<F::OEQ, I::eq>},
      {"ne", 2, kOfAll, emit_comparison<F::UNE, I::ne>},
      {"lt", 2, kOfAll, emit_comparison<F::OLT, I::slt, I::ult>},
      {"le", 2, kOfAll, emit_comparison<F::OLE, I::sle, I::ule>},
      {"gt", 2, kOfAll, emit_comparison<F::OGT, I::sgt, I::ugt>},
      {"ge", 2, kOfAll, emit_comparison<F::OGE, I::sge, I::uge>},
      {"and", 2, kOfBits, emit_bitwise<AndIOp>},
      {"or", 2, kOfBits, emit_bitwise<OrIOp>},
      {"xor", 2, kOfBits, emit_bitwise<XOrIOp>},
      {"not", 1, kOfBits, emit_complement},
      {"floor", 1, kOfReals, emit_unary<math::FloorOp>},
      {"ceil", 1, kOfReals, emit_unary<math::CeilOp>},
      {"trunc", 1, kOfReals, emit_unary<math::TruncOp>},
      {"round", 1, kOfReals, emit_unary<math::RoundEvenOp>},
      {"sqrt", 1, kOfReals, emit_unary<math::SqrtOp>},
      {"rsqrt", 1, kOfReals, emit_inverse_root},
      // Targets have polynomials for these in float32 only.
      {"exp", 1, kOfSingles, emit_unary<math::ExpOp>},
      {"expm1", 1, kOfSingles, emit_unary<math::ExpM1Op>},
      {"log", 1, kOfSingles, emit_unary<math::LogOp>},
      {"log1p", 1, kOfSingles, emit_unary<math::Log1pOp>},
      {"tanh", 1, kOfSingles, emit_unary<math::TanhOp>},
      {"erf", 1, kOfSingles, emit_unary<math::ErfOp>},
      {"sigmoid", 1, kOfSingles, emit_sigmoid},
  };
  const auto* found = std::ranges::find(kFunctions, name, &ScalarFunction::name);
  return found == std::end(kFunctions) ? nullptr : found;
}

unsigned domain_of(llvm::StringRef dtype) {
  if (is_floating(dtype)) {
    return dtype == "float64" ? kOfDoubles : kOfSingles;
  }
  return dtype == "bool" ? kOfBools : kOfIntegers;
}

bool lacks_sign(llvm::StringRef dtype) { return dtype == "bool" || dtype == "uint8"; }

mlir::Value resize_real(mlir::ImplicitLocOpBuilder& builder, mlir::Value value, mlir::Type to,
                        bool is_exact) {
  using namespace mlir::arith;
  if (value.getType() == to) {
    return value;
  }
  const auto contract = FastMathFlagsAttr::get(builder.getContext(), FastMathFlags::contract);
  if (value.getType().getIntOrFloatBitWidth() < to.getIntOrFloatBitWidth()) {
    return ExtFOp::create(builder, to, value, contract);
  }
  return TruncFOp::create(builder, to, value, RoundingModeAttr(),
                          is_exact ? FastMathFlagsAttr() : contract);
}

mlir::Value resize_whole(mlir::ImplicitLocOpBuilder& builder, mlir::Value value, mlir::Type to,
                         bool is_unsigned) {
  if (value.getType() == to) {
    return value;
  }
  if (value.getType().getIntOrFloatBitWidth() > to.getIntOrFloatBitWidth()) {
    return mlir::arith::TruncIOp::create(builder, to, value);
  }
  if (is_unsigned) {
    return mlir::arith::ExtUIOp::create(builder, to, value);
  }
  return mlir::arith::ExtSIOp::create(builder, to, value);
}

/// The i1 of a value of any type.
mlir::Value truth_of(mlir::ImplicitLocOpBuilder& builder, mlir::Value value) {
  if (value.getType().isInteger(1)) {
    return value;
  }
  if (value.getType().isF16() || value.getType().isBF16()) {
    value = resize_real(builder, value, builder.getF32Type(), true);
  }
  Evaluation e{builder, {value}, true, false};
  e.x.push_back(e.number(0));
  return function_named("ne")->emit(e);
}

/// Converted here, so that no float64 reaches a kernel that has no other.
mlir::Value constant_as(mlir::ImplicitLocOpBuilder& builder, mlir::TypedAttr constant,
                        llvm::StringRef dtype) {
  const mlir::Type type = stored_type(builder.getContext(), dtype);
  constant = held_as(constant, dtype);
  if (const auto real = dyn_cast<mlir::FloatAttr>(constant)) {
    return mlir::arith::ConstantOp::create(builder,
                                           builder.getFloatAttr(type, real.getValueAsDouble()));
  }
  const llvm::APInt bits = cast<mlir::IntegerAttr>(constant).getValue();
  return mlir::arith::ConstantOp::create(
      builder, builder.getIntegerAttr(type, bits.trunc(type.getIntOrFloatBitWidth())));
}

}  // namespace

bool is_floating(llvm::StringRef dtype) { return dtype.contains("float"); }

llvm::StringRef widened(llvm::StringRef dtype) {
  return dtype == "float16" || dtype == "bfloat16" ? "float32" : dtype;
}

mlir::TypedAttr held_as(mlir::TypedAttr constant, llvm::StringRef dtype) {
  mlir::Builder builder(constant.getContext());
  const mlir::Type type = stored_type(constant.getContext(), dtype);
  const auto real = dyn_cast<mlir::FloatAttr>(constant);
  const int64_t whole =
      real ? std::llrint(std::trunc(real.getValueAsDouble()))
           : static_cast<int64_t>(cast<mlir::IntegerAttr>(constant).getValue().getZExtValue());
  const double value = real ? real.getValueAsDouble() : static_cast<double>(whole);
  if (is_floating(dtype)) {
    const double wide = dtype == "float64" ? value : static_cast<float>(value);
    return builder.getF64FloatAttr(builder.getFloatAttr(type, wide).getValueAsDouble());
  }
  if (lacks_sign(dtype)) {
    return builder.getI64IntegerAttr(dtype == "uint8" ? whole & 0xff : value != 0 ? 1 : 0);
  }
  return builder.getI64IntegerAttr(llvm::SignExtend64(whole, type.getIntOrFloatBitWidth()));
}

bool is_comparison(llvm::StringRef function) {
  return llvm::is_contained({"eq", "ne", "lt", "le", "gt", "ge"}, function);
}

bool has_function(llvm::StringRef name, size_t operands, llvm::StringRef compute) {
  const ScalarFunction* function = function_named(name);
  return function != nullptr && function->operands == operands &&
         (function->domain & domain_of(compute)) != 0;
}

mlir::Value emit_conversion(mlir::ImplicitLocOpBuilder& builder, mlir::Value value,
                            llvm::StringRef from, llvm::StringRef to, bool is_exact) {
  if (from == to) {
    return value;
  }
  const mlir::Type type = stored_type(builder.getContext(), to);
  if (from == "bool" || to == "bool") {
    value = truth_of(builder, value);
    from = "bool";
  }
  // As in torch, half types convert through float32, and reals to small integers through int32.
  if (is_floating(from)) {
    value = resize_real(builder, value, stored_type(builder.getContext(), widened(from)), is_exact);
    if (!is_floating(to)) {
      const mlir::Type whole = to == "int64" ? type : builder.getI32Type();
      return resize_whole(builder, mlir::arith::FPToSIOp::create(builder, whole, value), type,
                          false);
    }
  } else if (!is_floating(to)) {
    return resize_whole(builder, value, type, lacks_sign(from));
  }
  const mlir::Type wide = stored_type(builder.getContext(), widened(to));
  if (!is_floating(from)) {
    if (from != "int64") {
      value = resize_whole(builder, value, builder.getI32Type(), lacks_sign(from));
    }
    // MLIR would merge a later narrowing into this conversion, and so round once. LLVM drops the 0.
    const Evaluation e{builder, {mlir::arith::SIToFPOp::create(builder, wide, value)}, true, false};
    value = e.real<mlir::arith::AddFOp>(e.x[0], e.number(0));
  }
  return resize_real(builder, resize_real(builder, value, wide, is_exact), type, is_exact);
}

mlir::Value emit_function(mlir::ImplicitLocOpBuilder& builder, MapOp map,
                          mlir::ValueRange operands) {
  const llvm::StringRef name = map.getFunction(), compute = map.getCompute();
  const llvm::StringRef result = map.getType().getDtype();
  const auto operand_as = [&](size_t index, llvm::StringRef dtype) {
    const mlir::Value input = map.getInputs()[index];
    if (auto constant = input.getDefiningOp<mlir::arith::ConstantOp>()) {
      return constant_as(builder, constant.getValue(), dtype);
    }
    const auto type = dyn_cast<StridedType>(input.getType());
    return emit_conversion(builder, operands[index], type ? type.getDtype() : "int64", dtype,
                           map.getExact());
  };
  if (name == "copy") {
    return emit_conversion(builder, operand_as(0, compute), compute, result, map.getExact());
  }

  Evaluation e{builder, {}, map.getExact(), lacks_sign(compute)};
  for (size_t index = 0; index < operands.size(); ++index) {
    const llvm::StringRef dtype = name == "where" && index == 0 ? "bool" : compute;
    const mlir::Value value = operand_as(index, dtype);
    e.x.push_back(dtype == "bool" ? truth_of(builder, value)
                                  : emit_conversion(builder, value, dtype, widened(dtype), true));
  }
  const mlir::Value value = function_named(name)->emit(e);
  if (!value.getType().isInteger(1)) {
    return emit_conversion(builder, value, widened(compute), result, map.getExact());
  }
  return emit_conversion(builder, resize_whole(builder, value, builder.getI8Type(), true), "bool",
                         result, map.getExact());
}

}  // namespace plait::compiler
