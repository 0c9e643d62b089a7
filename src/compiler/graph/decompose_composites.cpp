// Softmax, cross-entropy and normalisations, in few passes over a row, with one division for each.
#include <limits>

#include "compiler/graph/decompose.h"

namespace plait::compiler {
namespace {

/// The operand of a softmax, and its dims.
std::pair<Term, DimSet> begin_softmax(Decomposition& d, llvm::StringRef pattern) {
  d.begin_pattern(pattern);
  Term x = d.tensor(0);
  d.follow(x.type());
  if (d.name() == "_safe_softmax" && d.has(2)) {
    x = d.convert(x, d.text(2));
  }
  // If it is stored for another use, one pass over it might see it rounded and another not.
  auto maker = base_of(x.value()).getDefiningOp<MapOp>();
  if (maker && x.type().getDtype() != d.compute() &&
      (x.value().hasNUsesOrMore(2) || maker.getResult().hasNUsesOrMore(2))) {
    maker.setExact(true);
  }
  return {x, d.dims(1, x.sizes().size())};
}

/// Not contracted with a product that makes `x`, whose rounding error could overflow an
/// exponential.
Term below_peak(const Term& x, const Term& peak) {
  const Term difference = x - peak;
  difference.value().getDefiningOp<MapOp>().setExact(true);
  return difference;
}

Term write_softmax(Decomposition& d) {
  const auto [x, dims] = begin_softmax(d, "softmax");
  const Term e = exp(below_peak(x, d.reduce("peak", x, dims)));
  return e * (1 / d.sum(e, dims));
}

/// A row of minus infinity gives zeros. Any other has a sum of about 1 or more.
Term write_safe_softmax(Decomposition& d) {
  const auto [x, dims] = begin_softmax(d, "softmax");
  const Term e = exp(below_peak(x, at_least(d.reduce("peak", x, dims), -largest_of(d.compute()))));
  return e * (1 / at_least(d.sum(e, dims), std::numeric_limits<float>::min()));
}

Term write_log_softmax(Decomposition& d) {
  const auto [x, dims] = begin_softmax(d, "log_softmax");
  const Term shifted = below_peak(x, d.reduce("peak", x, dims));
  return shifted - log(d.sum(exp(shifted), dims));
}

Term write_log_sum_exp(Decomposition& d) {
  const auto [x, dims] = begin_softmax(d, "logsumexp");
  const double largest = largest_of(d.compute());
  const Term peak = at_most(at_least(d.reduce("peak", x, dims), -largest), largest);
  return log(d.sum(exp(below_peak(x, peak)), dims)) + peak;
}

Term write_softmax_backward(Decomposition& d) {
  d.begin_pattern("softmax_backward");
  const Term y = d.main(1);
  return y * (d[0] - d.sum(d[0] * y, d.dims(2, y.sizes().size())));
}

Term count_up_to(Decomposition& d, const Size& end, llvm::StringRef dtype) {
  mlir::Builder& builder = d.builder();
  const mlir::Attribute none = builder.getUnitAttr();
  llvm::SmallVector<mlir::Value> operands;
  if (!end.constant()) {
    operands.push_back(d.size(end).value());
  }
  return d.call(
      "aten.arange.default", operands,
      {end.constant() ? builder.getI64IntegerAttr(*end.constant()) : builder.getIndexAttr(0),
       builder.getStringAttr(dtype), none, builder.getStringAttr(d.result().getDevice()), none},
      d.dense({end}, dtype), "indexing");
}

/// Compares each class with the target instead of scattering, so that the gradient need not exist.
Term write_likelihood_backward(Decomposition& d) {
  const Size classes = d.result().getLayout().sizes.back();
  const auto per_row = [&](const Term& x) { return x.sizes().empty() ? x : d.unsqueeze(x, 1); };
  // A vector holds twice as many int32.
  const llvm::StringRef index =
      llvm::isInt<32>(classes.constant().value_or(INT64_MAX)) ? "int32" : "int64";
  const Term target = per_row(d.tensor(2));
  const Term chosen = d.map("where", {d.map("eq", {target, d[5]}, "int64"), -1, target}, index);
  const Term numbers = count_up_to(d, classes, index);
  const Term gradient = -(d.number(4) == 1 ? d[0] / d[6] : per_row(d[0]));
  return where(d.map("eq", {numbers, chosen}, index), gradient * (d.has(3) ? d[3] : 1), 0);
}

/// A row that `write_likelihood_backward` made has one element that is not 0, or none if ignored.
Term sum_of_gradient(Decomposition& d, const Term& gradient, DimSet dims) {
  auto choice = gradient.value().getDefiningOp<MapOp>();
  if (choice &&
      choice->getAttr(kOrigin) == d.builder().getStringAttr("aten.nll_loss_backward.default") &&
      choice.getFunction() == "where" && dims == DimSet{1} << (gradient.sizes().size() - 1)) {
    const Term value(d, choice.getOperand(1));
    if (value.sizes().empty() || value.sizes().back() == 1) {
      const Term chosen(d, choice.getOperand(0).getDefiningOp()->getOperand(1));
      return where(d.map("ge", {chosen, 0}, chosen.type().getDtype()), value, 0);
    }
  }
  return d.sum(gradient, dims);
}

Term write_log_softmax_backward(Decomposition& d) {
  d.begin_pattern("log_softmax_backward");
  const Term y = d.main(1);
  return d[0] - exp(y) * sum_of_gradient(d, d.tensor(0), d.dims(2, y.sizes().size()));
}

/// The last dims of `x`, as many as the argument `normalized_shape` has.
DimSet normalised_dims(Decomposition& d, const Term& x, size_t shape) {
  return ~DimSet{0} << (x.sizes().size() - d.integers(shape).size());
}

Term write_layer_norm(Decomposition& d) {
  d.begin_pattern("layer_norm");
  const Term x = d.main(0);
  const DimSet dims = normalised_dims(d, x, 1);
  const Term mean = d.mean(x, dims), centred = x - mean;
  const Term scale = rsqrt(d.mean(centred * centred, dims) + d[4]);
  d.give(1, mean);
  d.give(2, scale);
  const Term y = centred * scale * (d.has(2) ? d[2] : 1);
  return d.has(3) ? y + d[3] : y;
}

Term write_layer_norm_backward(Decomposition& d) {
  d.begin_pattern("layer_norm_backward");
  const Term x = d.main(1), scale = d[4];
  const DimSet dims = normalised_dims(d, x, 2);
  const Term normal = (x - d[3]) * scale, gradient = d[0] * (d.has(5) ? d[5] : 1);
  d.give(1, d.sum(d[0] * normal, ~dims));
  d.give(2, d.sum(d[0], ~dims));
  const Term mean = d.mean(gradient, dims), projection = d.mean(gradient * normal, dims);
  return (gradient - mean - normal * projection) * scale;
}

Term write_rms_norm(Decomposition& d) {
  d.begin_pattern("rms_norm");
  const Term x = d.main(0);
  const double usual = d.compute() == "float64" ? std::numeric_limits<double>::epsilon()
                                                : std::numeric_limits<float>::epsilon();
  const Term scale = rsqrt(d.mean(x * x, normalised_dims(d, x, 1)) + (d.has(3) ? d[3] : usual));
  d.give(1, scale);
  return x * scale * (d.has(2) ? d[2] : 1);
}

Term write_rms_norm_backward(Decomposition& d) {
  d.begin_pattern("rms_norm_backward");
  const Term x = d.main(1), scale = d[3];
  const DimSet dims = normalised_dims(d, x, 2);
  const Term normal = x * scale, gradient = d[0] * (d.has(4) ? d[4] : 1);
  d.give(1, d.sum(d[0] * normal, ~dims));
  return (gradient - normal * d.mean(gradient * normal, dims)) * scale;
}

constexpr OperatorRule kCompositeRules[] = {
    {"_softmax", write_softmax},
    {"_safe_softmax", write_safe_softmax},
    {"_log_softmax", write_log_softmax},
    {"logsumexp", write_log_sum_exp},
    {"nll_loss_backward", write_likelihood_backward},
    {"_softmax_backward_data", write_softmax_backward},
    {"_log_softmax_backward_data", write_log_softmax_backward},
    {"native_layer_norm", write_layer_norm},
    {"native_layer_norm_backward", write_layer_norm_backward},
    {"_fused_rms_norm", write_rms_norm},
    {"_fused_rms_norm_backward", write_rms_norm_backward},
};

}  // namespace

llvm::ArrayRef<OperatorRule> composite_rules() { return kCompositeRules; }

}  // namespace plait::compiler
