// Reductions and losses. Whether dims are kept shows in the result's type, so no rule asks.
#include <cmath>

#include "compiler/graph/decompose.h"
#include "compiler/graph/functions.h"

namespace plait::compiler {
namespace {

constexpr DimSet kEveryDim = ~DimSet{0};

/// The first argument, converted as a `dtype` asks unless the reduction's own conversion does that.
Term reduced_operand(Decomposition& d) {
  const Term x = d.tensor(0);
  d.follow(x.type());
  const llvm::StringRef dtype = d.result().getDtype();
  const bool is_implied = dtype == "float32" || dtype == "float64" ||
                          (dtype == "int64" && !is_floating(x.type().getDtype()));
  return is_implied ? x : d.convert(x, dtype);
}

/// `Dims` is the argument that names the dims, or 0 for an operator that has none.
template <size_t Dims>
DimSet reduced_dims(Decomposition& d) {
  return Dims == 0 ? kEveryDim : d.dims(Dims, d[0].sizes().size());
}

template <size_t Dims>
Term write_reduction(Decomposition& d) {
  const Term x = reduced_operand(d);
  if (d.name() == "mean") {
    return d.mean(x, reduced_dims<Dims>(d));
  }
  llvm::StringRef combiner = d.name() == "prod" ? "product" : d.name();
  combiner.consume_front("a");
  return d.reduce(combiner, x, reduced_dims<Dims>(d));
}

Term write_quantifier(Decomposition& d) {
  const Term x = d.main(0);
  const bool reduces_nothing = d.has(1) && d.integers(1).empty();
  d.compute_in("int32");
  return d.reduce(d.name() == "any" ? "max" : "min", d.convert(x, "bool"),
                  reduces_nothing ? 0 : reduced_dims<1>(d));
}

/// In two passes, for the difference of two means cancels.
Term write_variance(Decomposition& d) {
  const Term x = d.main(0);
  const DimSet dims = reduced_dims<1>(d);
  const Term mean = d.mean(x, dims), centred = x - mean;
  const double correction = d.has(2) ? d.number(2) : 1;
  const Term count = d.count(x, dims);
  const Term variance =
      d.sum(centred * centred, dims) / (correction == 0 ? count : at_least(count - correction, 0));
  if (d.needs(1)) {
    d.give(1, mean);
  }
  return d.name().starts_with("std") ? sqrt(variance) : variance;
}

Term write_norm(Decomposition& d) {
  const Term x = reduced_operand(d);
  const double order = d.number(1);
  const DimSet dims = reduced_dims<2>(d);
  if (order == 2) {
    return sqrt(d.sum(x * x, dims));
  }
  if (order != 1 && !std::isinf(order)) {
    throw Inexpressible("an order other than 1, 2 and infinity");
  }
  return d.reduce(order == 1 ? "sum" : order > 0 ? "max" : "min", abs(x), dims);
}

/// torch's `reduction` is 0 for none, 1 for the mean and 2 for the sum.
Term reduce_loss(Decomposition& d, const Term& losses, size_t reduction) {
  if (d.number(reduction) == 0) {
    return losses;
  }
  return d.number(reduction) == 1 ? d.mean(losses, kEveryDim) : d.sum(losses, kEveryDim);
}

/// The gradient of each element's loss.
Term loss_gradient(Decomposition& d) {
  return d.number(3) == 1 ? d[0] / d.size(d.result().getLayout().elements()) : d[0];
}

Term write_squared_loss(Decomposition& d) {
  d.follow(d.tensor(0).type());
  const Term error = d[0] - d[1];
  return reduce_loss(d, error * error, 2);
}

/// The smooth L1 loss is Huber's, divided by the width of its quadratic part.
double huber_divisor(Decomposition& d, double width) {
  if (width <= 0) {
    throw Inexpressible("no quadratic part");
  }
  return d.name().starts_with("huber") ? 1 : width;
}

Term write_huber_loss(Decomposition& d) {
  d.follow(d.tensor(0).type());
  const Term error = abs(d[0] - d[1]), inner = at_most(error, d[3]);
  return reduce_loss(d, inner * (error - inner * 0.5) / huber_divisor(d, d.number(3)), 2);
}

Term write_huber_loss_backward(Decomposition& d) {
  const double width = d.number(4);
  const Term slope = at_most(at_least(d[1] - d[2], -width), width);
  return slope * (loss_gradient(d) / huber_divisor(d, width));
}

Term write_logistic_loss(Decomposition& d) {
  const Term x = d.tensor(0), target = d[1];
  d.follow(x.type());
  Term log_sigmoid = at_most(x, 0) - log1p(exp(-abs(x)));
  if (d.has(3)) {
    log_sigmoid = log_sigmoid * ((d[3] - 1) * target + 1);
  }
  return reduce_loss(d, ((1 - target) * x - log_sigmoid) * (d.has(2) ? d[2] : 1), 4);
}

constexpr OperatorRule kReductionRules[] = {
    {"sum mean prod max min", write_reduction<0>},
    // The last two stay calls if their indices are used.
    {"sum.dim_IntList mean.dim prod.dim_int amax amin max.dim min.dim", write_reduction<1>},
    {"any any.dim any.dims all all.dim all.dims", write_quantifier},
    {"var.correction var_mean.correction std.correction std_mean.correction", write_variance},
    {"linalg_vector_norm", write_norm},

    {"mse_loss", write_squared_loss},
    {"mse_loss_backward", [](Decomposition& d) { return (d[1] - d[2]) * (loss_gradient(d) * 2); }},
    {"huber_loss smooth_l1_loss", write_huber_loss},
    {"huber_loss_backward smooth_l1_loss_backward", write_huber_loss_backward},
    {"binary_cross_entropy_with_logits", write_logistic_loss},
};

}  // namespace

llvm::ArrayRef<OperatorRule> reduction_rules() { return kReductionRules; }

}  // namespace plait::compiler
