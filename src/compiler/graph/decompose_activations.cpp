// Activations and dropout. A backward takes the gradient first, and then the input or the output.
#include <numbers>

#include "compiler/graph/decompose.h"

namespace plait::compiler {
namespace {

constexpr double kHalfRootTwo = std::numbers::sqrt2 / 2;
/// With tanh, GELU is x * sigmoid(x * (kGeluLinear + kGeluCubic * x * x)).
constexpr double kGeluLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715 * kGeluLinear;

/// What GELU multiplies its input by.
Term gelu_gate(const Term& x, llvm::StringRef approximation) {
  return approximation == "tanh" ? sigmoid(x * (x * x * kGeluCubic + kGeluLinear))
                                 : erf(x * kHalfRootTwo) * 0.5 + 0.5;
}

Term write_gelu(Decomposition& d) {
  d.begin_pattern("gelu");
  return d[0] * gelu_gate(d[0], d.text(1));
}

Term write_gelu_backward(Decomposition& d) {
  d.begin_pattern("gelu_backward");
  const Term x = d[1], gate = gelu_gate(x, d.text(2));
  if (d.text(2) == "tanh") {
    return d[0] * (gate + gate * (1 - gate) * x * (x * x * (3 * kGeluCubic) + kGeluLinear));
  }
  return d[0] * (gate + exp(x * x * -0.5) * (x * (kHalfRootTwo * std::numbers::inv_sqrtpi)));
}

Term write_silu_backward(Decomposition& d) {
  const Term x = d[1], gate = sigmoid(x);
  return d[0] * gate * (1 + x * (1 - gate));
}

/// tanh(softplus(x)) from e = exp(x). Beyond x = 20 it is 1 in float32.
Term mish_gate(const Term& e) {
  const Term n = e * (e + 2);
  return n / (n + 2);
}

Term write_mish_backward(Decomposition& d) {
  const Term x = d[1], e = exp(at_most(x, 20)), gate = mish_gate(e);
  return d[0] * (gate + x * (e / (e + 1)) * (1 - gate * gate));
}

Term write_softplus(Decomposition& d) {
  const Term scaled = d[0] * d.number(1);
  return where(scaled > d[2], d[0], log1p(exp(scaled)) / d.number(1));
}

Term write_softplus_backward(Decomposition& d) {
  const Term scaled = d[1] * d.number(2);
  return where(scaled > d[3], d[0], d[0] * sigmoid(scaled));
}

Term write_elu(Decomposition& d) {
  const double alpha = d.number(1), scale = d.number(2), input_scale = d.number(3);
  return at_least(d[0], 0) * scale + expm1(at_most(d[0], 0) * input_scale) * (alpha * scale);
}

Term write_elu_backward(Decomposition& d) {
  const double alpha = d.number(1), scale = d.number(2), input_scale = d.number(3);
  const Term x = d[5];
  const Term slope = d.flag(4) ? (x + alpha * scale) * input_scale
                               : exp(x * input_scale) * (alpha * scale * input_scale);
  return d[0] * where(x > 0, scale, slope);
}

Term hard_sigmoid(const Term& x) { return at_most(at_least(x + 3, 0), 6) / 6; }

Term write_hardswish_backward(Decomposition& d) {
  const Term x = d[1];
  return where(x <= -3, 0, where(x >= 3, d[0], d[0] * (x / 3 + 0.5)));
}

Term write_log_sigmoid(Decomposition& d) {
  const Term e = exp(-abs(d[0]));
  d.give(1, e);
  return at_most(d[0], 0) - log1p(e);
}

/// The value, and the sigmoid of the gate.
std::pair<Term, Term> glu_factors(Decomposition& d, const Term& x, size_t dim) {
  const auto half = x.sizes()[dim].divided_by(2);
  if (!half) {
    throw Inexpressible("a size that is not known to be even");
  }
  return {d.slice(x, dim, 0, *half), sigmoid(d.slice(x, dim, *half, *half))};
}

Term write_glu(Decomposition& d) {
  const auto [value, gate] = glu_factors(d, d.tensor(0), d.dim(1, d[0].sizes().size()));
  return value * gate;
}

Term write_glu_backward(Decomposition& d) {
  const size_t dim = d.dim(2, d[1].sizes().size());
  const auto [value, gate] = glu_factors(d, d.tensor(1), dim);
  const Term gated = d[0] * gate;
  return d.join({gated, gated * value * (1 - gate)}, dim, d.result().getDtype());
}

/// The executor draws the mask as torch does, so that the stream of random numbers is eager's.
Term write_dropout(Decomposition& d) {
  if (d.result().getDevice() != "cpu" || (d.has(2) && !d.flag(2))) {
    throw Inexpressible("random numbers");
  }
  const Term x = d.tensor(0);
  const double kept = 1 - d.number(1);
  mlir::Builder& builder = d.builder();
  const Term mask =
      d.call("plait.keep", {}, {builder.getF64FloatAttr(kept)},
             StridedType::get(builder.getContext(), "bool", d.result().getLayout(), "cpu"),
             "random numbers");
  d.give(1, mask);
  return x * where(mask, kept == 0 ? 0 : 1 / kept, 0);
}

constexpr OperatorRule kActivationRules[] = {
    {"gelu", write_gelu},
    {"gelu_backward", write_gelu_backward},
    {"silu", [](Decomposition& d) { return d[0] * sigmoid(d[0]); }},
    {"silu_backward", write_silu_backward},
    {"mish", [](Decomposition& d) { return d[0] * mish_gate(exp(at_most(d[0], 20))); }},
    {"mish_backward", write_mish_backward},
    {"softplus", write_softplus},
    {"softplus_backward", write_softplus_backward},
    {"elu", write_elu},
    {"elu_backward", write_elu_backward},
    {"log_sigmoid_forward", write_log_sigmoid},
    {"log_sigmoid_backward", [](Decomposition& d) { return d[0] * sigmoid(-d[1]); }},
    {"sigmoid_backward", [](Decomposition& d) { return d[0] * (1 - d[1]) * d[1]; }},
    {"tanh_backward", [](Decomposition& d) { return d[0] * (1 - d[1] * d[1]); }},
    {"glu", write_glu},
    {"glu_backward", write_glu_backward},

    {"relu", [](Decomposition& d) { return at_least(d[0], 0); }},
    {"threshold", [](Decomposition& d) { return where(d[0] <= d[1], d[2], d[0]); }},
    {"threshold_backward", [](Decomposition& d) { return where(d[1] <= d[2], 0, d[0]); }},
    {"leaky_relu", [](Decomposition& d) { return at_least(d[0], 0) + at_most(d[0], 0) * d[1]; }},
    {"leaky_relu_backward", [](Decomposition& d) { return where(d[1] > 0, d[0], d[0] * d[2]); }},
    {"hardtanh_backward",
     [](Decomposition& d) { return where(d[1] > d[2], where(d[1] < d[3], d[0], 0), 0); }},
    {"hardsigmoid", [](Decomposition& d) { return hard_sigmoid(d[0]); }},
    {"hardsigmoid_backward", [](Decomposition& d) { return where(abs(d[1]) < 3, d[0] / 6, 0); }},
    {"hardswish", [](Decomposition& d) { return d[0] * hard_sigmoid(d[0]); }},
    {"hardswish_backward", write_hardswish_backward},

    {"native_dropout", write_dropout},
    {"native_dropout_backward", [](Decomposition& d) { return d[0] * where(d[1], d[2], 0); }},
};

}  // namespace

llvm::ArrayRef<OperatorRule> activation_rules() { return kActivationRules; }

}  // namespace plait::compiler
