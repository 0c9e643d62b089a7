#include <limits>

#include "kernels/gradient_sink.h"
#include "kernels/operands.h"
#include "kernels/primitives.h"
#include "plait/experts.h"

namespace plait {
namespace parallel {
namespace {

using Router = TokenChoiceTopKRouter;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor chosen_experts(const Router& router, at::Tensor merits) {
  if (router.top_groups < router.groups) {
    const auto grouped = merits.unflatten(1, {router.groups, merits.size(1) / router.groups});
    const auto best = std::get<0>(grouped.topk(std::min<int64_t>(2, grouped.size(2)))).sum(2);
    const auto is_closed = at::ones_like(best, at::kBool)
                               .scatter_(1, std::get<1>(best.topk(router.top_groups)), false);
    merits = grouped.masked_fill(is_closed.unsqueeze(2), -std::numeric_limits<float>::infinity())
                 .flatten(1);
  }
  return std::get<1>(merits.topk(router.top_k));
}

variable_list routed(const Router& router, const at::Tensor& hidden, const at::Tensor& weight,
                     const at::Tensor& bias) {
  const auto logits =
      at::empty({hidden.size(0), weight.size(0)}, hidden.options().dtype(at::kFloat));
  // Ranks that route the same tokens must choose alike, so no timing may pick the GEMM.
  kernels::primitives_for(weight).multiply_any_shape(hidden, weight.t(), logits, false);
  const auto scores =
      router.scores == Router::Scores::kSigmoid ? logits.sigmoid_() : logits.softmax(1);
  const auto experts = chosen_experts(router, bias.defined() ? scores + bias.flatten() : scores);
  const auto weights = scores.gather(1, experts);
  if (router.renormalises) {
    weights.div_(weights.sum(1, true).clamp_min_(router.least_sum));
  }
  return {weights.mul_(router.scale), experts, scores};
}

struct RouteTokens : torch::autograd::Function<RouteTokens> {
  static variable_list forward(AutogradContext* context, const at::Tensor& hidden,
                               const at::Tensor& weight, const at::Tensor* bias,
                               const Router& router) {
    auto results = memory::operation("route", memory::Cost::kCheap, {hidden, weight}, [&] {
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      return routed(router, hidden.to(weight.scalar_type()), weight, *bias);
    });
    context->set_materialize_grads(false);
    context->mark_non_differentiable({results[1]});
    context->save_for_backward({hidden, weight, results[1], results[2]});
    context->saved_data = {{"route", kernels::WeightGradient::route(weight)},
                           {"is_sigmoid", router.scores == Router::Scores::kSigmoid},
                           {"least_sum", router.renormalises ? router.least_sum : -1.0},
                           {"scale", router.scale}};
    return results;
  }

  static at::Tensor gradient_of_logits(AutogradContext* context, const variable_list& grads,
                                       const at::Tensor& experts, const at::Tensor& scores) {
    auto& data = context->saved_data;
    const auto gradient = grads[2].defined() ? grads[2].clone() : at::zeros_like(scores);
    if (grads[0].defined()) {
      const auto of_chosen = grads[0] * data["scale"].toDouble();
      if (const double least = data["least_sum"].toDouble(); least >= 0) {
        const auto chosen = scores.gather(1, experts);
        const auto sum = chosen.sum(1, true);
        const auto divisor = sum.clamp_min(least);
        of_chosen.sub_((of_chosen * chosen).sum(1, true).div_(divisor).mul_(sum.ge(least)));
        of_chosen.div_(divisor);
      }
      gradient.scatter_add_(1, experts, of_chosen);
    }
    return data["is_sigmoid"].toBool()
               ? at::sigmoid_backward(gradient, scores)
               : at::_softmax_backward_data(gradient, scores, 1, at::kFloat);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    require(!at::GradMode::is_enabled(), "router", "It has no second derivative.");
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const auto saved = context->get_saved_variables();
    const at::Tensor& weight = saved[1];
    const auto hidden = saved[0].to(weight.scalar_type());
    const auto of_logits =
        gradient_of_logits(context, grads, saved[2], saved[3]).to(hidden.dtype());
    const kernels::Primitives* const primitives = &kernels::primitives_for(weight);
    variable_list results(4);
    if (context->needs_input_grad(0)) {
      results[0] = at::empty_like(hidden);
      primitives->multiply_any_shape(of_logits, weight, results[0], false);
    }
    results[1] =
        kernels::WeightGradient(context->saved_data["route"], weight)
            .deliver([=](const kernels::WeightGradient::Target& target) {
              primitives->multiply_any_shape(of_logits.t(), hidden, target.sum, target.adds);
            });
    return results;
  }
};

}  // namespace
}  // namespace parallel

void TokenChoiceTopKRouter::check(int64_t experts) const {
  require(groups >= 1 && experts % groups == 0 && top_groups >= 1 && top_groups <= groups, "router",
          experts, " experts cannot form ", groups, " equal groups of which a token takes ",
          top_groups, '.');
  require(top_k >= 1 && top_k <= experts / groups * top_groups, "router", "top_k=", top_k,
          " is not from 1 to the ", experts / groups * top_groups, " experts to choose from.");
  require(least_sum >= 0, "router", "least_sum=", least_sum, " must not be negative.");
}

Routing TokenChoiceTopKRouter::operator()(const at::Tensor& hidden, const at::Tensor& weight,
                                          const at::Tensor& bias) const {
  RECORD_USER_SCOPE("route");
  kernels::check_shapes(hidden.dim() == 2 && weight.dim() == 2 && weight.numel() > 0 &&
                            hidden.size(1) == weight.size(1),
                        "router", hidden, weight);
  if (bias.defined()) {
    kernels::check_shapes(bias.numel() == weight.size(0), "router", bias, weight);
  }
  kernels::check_narrow_operands("router", {hidden, weight});
  check(weight.size(0));
  const at::Tensor* const constant = &bias;
  // A narrow weight must not round wide tokens.
  const auto wide = weight.to(at::promote_types(hidden.scalar_type(), weight.scalar_type()));
  const auto results =
      parallel::RouteTokens::apply(hidden.contiguous(), wide.contiguous(), constant, *this);
  return {results[0], results[1], results[2]};
}

}  // namespace plait
