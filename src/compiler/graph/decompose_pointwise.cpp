// Arithmetic, comparisons and logic, with torch's promotion of types.
#include <cmath>
#include <limits>
#include <numbers>

#include "compiler/graph/decompose.h"
#include "compiler/graph/functions.h"

namespace plait::compiler {
namespace {

constexpr double kEndless = std::numeric_limits<double>::infinity();

int category_of(llvm::StringRef dtype) { return is_floating(dtype) ? 2 : dtype != "bool" ? 1 : 0; }

/// torch.promote_types.
llvm::StringRef promoted(llvm::StringRef one, llvm::StringRef other) {
  static constexpr llvm::StringLiteral kRising[] = {"bool",    "uint8",  "int8",    "int16",
                                                    "int32",   "int64",  "float16", "bfloat16",
                                                    "float32", "float64"};
  const auto *lower = llvm::find(kRising, one), *upper = llvm::find(kRising, other);
  if (lower > upper) {
    std::swap(lower, upper);
  }
  const bool neither_fits =
      (*lower == "uint8" && *upper == "int8") || (*lower == "float16" && *upper == "bfloat16");
  return upper[neither_fits ? 1 : 0];
}

/// torch.result_type: tensors with dims outrank those without, and those outrank numbers, unless
/// the lesser is of a higher category.
llvm::StringRef common_dtype(const Term& one, const Term& other) {
  const auto describe = [](const Term& term) -> std::pair<int, llvm::StringRef> {
    if (term.type()) {
      return {term.sizes().empty() ? 1 : 2, term.type().getDtype()};
    }
    const mlir::Type type = term.value().getType();
    return {0, type.isFloat() ? "float32" : type.isInteger(1) ? "bool" : "int64"};
  };
  auto greater = describe(one), lesser = describe(other);
  if (greater.first < lesser.first) {
    std::swap(greater, lesser);
  }
  if (greater.first == lesser.first) {
    return promoted(greater.second, lesser.second);
  }
  return category_of(lesser.second) > category_of(greater.second) ? lesser.second : greater.second;
}

Term write_comparison(Decomposition& d) {
  const Term a = d[0], b = d[1];
  return d.map(d.name(), {a, b}, common_dtype(a, b));
}

/// a + alpha * b, or the difference.
Term write_sum(Decomposition& d) {
  Term a = d[0], b = d[1];
  if (d.name() == "rsub") {
    std::swap(a, b);
  }
  if (d.number(2) != 1) {
    b = b * d[2];
  }
  if (d.compute() == "bool") {
    return d.map("or", {a, b});
  }
  // On the CPU, torch rounds a number to a half type before it adds it, though not to multiply.
  const bool rounds = d.result().getDevice() == "cpu" && d.number(2) == 1;
  return d.map(d.name() == "add" ? "add" : "sub", {a, b},
               rounds ? d.result().getDtype() : d.compute());
}

Term whole_power(const Term& x, int exponent) {
  if (exponent <= 1) {
    return exponent == 1 ? x : 1;
  }
  const Term half = whole_power(x, exponent / 2);
  return exponent % 2 == 0 ? half * half : half * half * x;
}

Term write_power(Decomposition& d) {
  const Term x = d[0];
  const double exponent = d.number(1), magnitude = std::abs(exponent);
  if (magnitude > 8 || 2 * magnitude != std::floor(2 * magnitude)) {
    throw Inexpressible("an exponent that is no small multiple of a half");
  }
  if (magnitude == 0.5) {
    return exponent > 0 ? sqrt(x) : rsqrt(x);
  }
  Term power = whole_power(x, static_cast<int>(magnitude));
  if (magnitude != std::floor(magnitude)) {
    power = where(equals(x, -kEndless), kEndless, abs(power * sqrt(x)));
  }
  return exponent < 0 ? 1 / power : power;
}

Term write_rounding(Decomposition& d) {
  return is_floating(d.compute()) ? d.map(d.name(), d[0]) : d[0];
}

Term write_clamp(Decomposition& d) {
  const Term x = d.has(1) ? at_least(d[0], d[1]) : d[0];
  return d.has(2) ? at_most(x, d[2]) : x;
}

/// From the nearer end, so that the weights 0 and 1 give the ends exactly.
Term write_interpolation(Decomposition& d) {
  const Term start = d[0], end = d[1], weight = d[2];
  if (!weight.type()) {
    const double number = d.number(2);
    return std::abs(number) < 0.5 ? start + (end - start) * number
                                  : end + (end - start) * (number - 1);
  }
  const Term is_near = abs(weight) < 0.5;
  return where(is_near, start, end) + (end - start) * where(is_near, weight, weight - 1);
}

Term write_finite(Decomposition& d) {
  const Term x = d[0];
  if (!is_floating(d.compute())) {
    return x;
  }
  const double largest = largest_of(d.result().getDtype());
  const auto given = [&](size_t argument, double usual) {
    return d.has(argument) ? d[argument] : usual;
  };
  const Term number = where(equals(x, x), x, given(1, 0));
  const Term bounded = where(equals(x, kEndless), given(2, largest), number);
  return where(equals(x, -kEndless), given(3, -largest), bounded);
}

Term write_infinity_test(Decomposition& d) {
  const Term x = d.main(0);
  return is_floating(d.compute()) ? equals(abs(x), kEndless) : 0;
}

constexpr OperatorRule kPointwiseRules[] = {
    {"add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Tensor rsub.Scalar", write_sum},
    {"mul.Tensor mul.Scalar div.Tensor div.Scalar",
     [](Decomposition& d) { return d.map(d.name(), {d[0], d[1]}); }},
    {"neg abs sqrt rsqrt exp expm1 log log1p tanh erf sigmoid",
     [](Decomposition& d) { return d.map(d.name(), d[0]); }},
    {"log2", [](Decomposition& d) { return log(d[0]) * std::numbers::log2e; }},
    {"log10", [](Decomposition& d) { return log(d[0]) * std::numbers::log10e; }},
    {"reciprocal", [](Decomposition& d) { return 1 / d[0]; }},
    {"pow.Tensor_Scalar", write_power},
    {"floor ceil trunc round", write_rounding},
    {"sign sgn", [](Decomposition& d) { return where(d[0] < 0, -1, d[0] > 0); }},
    {"addcmul", [](Decomposition& d) { return d[0] + d[1] * d.number(3) * d[2]; }},
    {"addcdiv", [](Decomposition& d) { return d[0] + d[1] * d.number(3) / d[2]; }},
    {"lerp.Scalar lerp.Tensor", write_interpolation},

    {"maximum clamp_min clamp_min.Tensor", [](Decomposition& d) { return at_least(d[0], d[1]); }},
    {"minimum clamp_max clamp_max.Tensor", [](Decomposition& d) { return at_most(d[0], d[1]); }},
    {"clamp clamp.Tensor hardtanh", write_clamp},
    {"where.self", [](Decomposition& d) { return d.map("where", {d[0], d[1], d[2]}); }},
    {"masked_fill.Scalar masked_fill.Tensor",
     [](Decomposition& d) { return d.map("where", {d[1], d[2], d[0]}); }},
    {"nan_to_num", write_finite},

    {"eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor "
     "eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar ge.Scalar",
     write_comparison},
    {"isnan",
     [](Decomposition& d) {
       const Term x = d.main(0);
       return d.map("ne", {x, x});
     }},
    {"isinf", write_infinity_test},
    {"logical_and logical_or logical_xor bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor "
     "bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar",
     [](Decomposition& d) { return d.map(d.name().split('_').second, {d[0], d[1]}); }},
    {"logical_not bitwise_not", [](Decomposition& d) { return d.map("not", d[0]); }},
};

}  // namespace

llvm::ArrayRef<OperatorRule> pointwise_rules() { return kPointwiseRules; }

}  // namespace plait::compiler
