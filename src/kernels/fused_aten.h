#pragma once

#include <ATen/ATen.h>

#include <map>

#include "kernels/primitives.h"

namespace plait::kernels {

/// What ATen has fused for CUDA. It serves where Plait's own kernels cannot.
class FusedAten : public Primitives {
 public:
  Normalized rms_norm(const at::Tensor& input, const at::Tensor& residual, const at::Tensor& weight,
                      double eps) const override {
    if (weight.dtype() != input.dtype()) {
      return Primitives::rms_norm(input, residual, weight, eps);
    }
    const auto sum = residual.defined() ? input + residual : input;
    const auto [output, inverse_rms] = at::_fused_rms_norm(sum, weight.sizes(), weight, eps);
    return {output, sum, inverse_rms};
  }

  std::pair<at::Tensor, at::Tensor> rms_norm_backward(
      const at::Tensor& grad_output, const at::Tensor& grad_sum, const at::Tensor& sum,
      const at::Tensor& weight, const at::Tensor& inverse_rms) const override {
    if (weight.dtype() != sum.dtype()) {
      return Primitives::rms_norm_backward(grad_output, grad_sum, sum, weight, inverse_rms);
    }
    const auto [grad, grad_weight] = at::_fused_rms_norm_backward(
        grad_output, sum, weight.sizes(), inverse_rms, weight, {true, true});
    return {grad_sum.defined() ? grad.add_(grad_sum) : grad, grad_weight};
  }

  void adamw(const std::vector<AdamWTensors>& tensors, const AdamWOptions& options,
             double gradient_scale) const override {
    const auto scalar = [on = tensors.front().weight.options()](double value) {
      return at::full({}, value, on);
    };
    std::map<int64_t, at::Tensor> numbers;  // Usually one, which the kernel only reads.
    std::vector<at::Tensor> weights, gradients, means, variances, steps;
    for (const AdamWTensors& each : tensors) {
      if (!numbers.contains(each.step)) {
        numbers[each.step] = scalar(static_cast<double>(each.step));
      }
      weights.push_back(each.weight);
      gradients.push_back(each.gradient);
      means.push_back(each.mean);
      variances.push_back(each.variance);
      steps.push_back(numbers[each.step]);
    }
    const auto divisor =
        gradient_scale == 1 ? std::nullopt : std::optional(scalar(1 / gradient_scale));
    at::_fused_adamw_(weights, gradients, means, variances, /*max_exp_avg_sqs=*/{}, steps,
                      options.lr, options.beta1, options.beta2, options.weight_decay, options.eps,
                      /*amsgrad=*/false, /*maximize=*/false, divisor);
  }
};

}  // namespace plait::kernels
