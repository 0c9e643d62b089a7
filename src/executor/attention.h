// The CPU's operators behind scaled_dot_product_attention, on Plait's kernel wherever that computes
// the same. Results mean the same and lie as ATen's do, so either backward suits either forward.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

namespace plait::executor {

std::tuple<at::Tensor, at::Tensor> fastest_attention(const at::Tensor& query, const at::Tensor& key,
                                                     const at::Tensor& value, double dropout,
                                                     bool is_causal,
                                                     const std::optional<at::Tensor>& bias,
                                                     std::optional<double> scale);

std::tuple<at::Tensor, at::Tensor, at::Tensor> fastest_attention_backward(
    const at::Tensor& grad_output, const at::Tensor& query, const at::Tensor& key,
    const at::Tensor& value, const at::Tensor& output, const at::Tensor& log_sums, double dropout,
    bool is_causal, const std::optional<at::Tensor>& bias, std::optional<double> scale);

}  // namespace plait::executor
