#include "kernels/cuda_attention.h"

#include <ATen/ATen.h>
#include <ATen/SDPBackend.h>

#include <tuple>

#include "kernels/operands.h"

namespace plait::kernels {
namespace {

using at::SDPBackend;

constexpr int64_t kMostDocumentsInGrid = 65535;
constexpr int64_t kEfficientCausalMask = 1;
constexpr double kNoDropout = 0;

at::Tensor from_batch(const at::Tensor& batch) {
  return batch.transpose(1, 2).flatten(0, 1).contiguous();
}

/// [1, tokens, heads, width], with a copy of a key head for each query head in its group.
at::Tensor ungrouped(const at::Tensor& keys, int64_t heads) {
  const int64_t group = heads / keys.size(1);
  return keys.unsqueeze(2).expand({-1, -1, group, -1}).flatten(1, 2).contiguous().unsqueeze(0);
}

/// What scaled_dot_product_attention would run, given the GPU and torch.backends.cuda's switches.
SDPBackend torch_choice(const at::Tensor& query, const at::Tensor& key, int64_t documents) {
  const auto keys = as_batch(key, documents);
  return static_cast<SDPBackend>(at::_fused_sdp_choice(
      as_batch(query, documents), keys, keys, std::nullopt, kNoDropout, /*is_causal=*/true,
      /*scale=*/std::nullopt, /*enable_gqa=*/query.size(1) != key.size(1)));
}

SDPBackend choose_attention_kernel(const AttentionInputs& inputs, const Documents& documents) {
  const int64_t width = inputs.query.size(2);
  const int64_t count = documents.count();
  const int64_t longest = documents.longest();
  // The kernels neither pad heads nor split grids, and treat a lone query as a step of decoding.
  if (width % 8 != 0 || count > kMostDocumentsInGrid || longest == 1) {
    return SDPBackend::math;
  }
  // cuDNN compiles each new shape, so it gets only those that are likely to return.
  if (count * longest == documents.tokens() && longest % 128 == 0 &&
      (width == 64 || width == 128) &&
      torch_choice(inputs.query, inputs.key, count) == SDPBackend::cudnn_attention) {
    return SDPBackend::cudnn_attention;
  }
  const auto sample = inputs.query.narrow(0, 0, longest);
  const SDPBackend choice = torch_choice(sample, sample, 1);
  if (choice != SDPBackend::cudnn_attention && choice != SDPBackend::flash_attention) {
    return choice;
  }
  // Flash attention runs wherever cuDNN's does. Some GPUs lack its backward for these widths.
  const bool flash = at::globalContext().userEnabledFlashSDP() && (width <= 192 || width == 256);
  return flash ? SDPBackend::flash_attention : SDPBackend::math;
}

}  // namespace

std::optional<Attended> attend_on_cuda(const AttentionInputs& inputs) {
  const auto& [query, key, value, mask, scale] = inputs;
  if (!mask.documents || key.size(2) != value.size(2)) {
    return std::nullopt;
  }
  const Documents& documents = *mask.documents;
  const at::Tensor& offsets = documents.device_offsets;
  const int64_t count = documents.count();
  const int64_t longest = documents.longest();
  const SDPBackend kernel = choose_attention_kernel(inputs, documents);
  // Every kernel saves its log-sums and two tensors of random state.
  const auto tag = at::scalar_tensor(static_cast<int64_t>(kernel), at::kLong);
  if (kernel == SDPBackend::cudnn_attention) {
    const auto all = at::_scaled_dot_product_cudnn_attention(
        as_batch(query, count), as_batch(key, count), as_batch(value, count), std::nullopt,
        /*compute_log_sumexp=*/true, kNoDropout, /*is_causal=*/true, /*return_debug_mask=*/false,
        scale);
    return Attended{from_batch(std::get<0>(all)),
                    {},
                    {tag, std::get<1>(all), std::get<6>(all), std::get<7>(all)}};
  }
  if (kernel == SDPBackend::flash_attention) {
    const auto all = at::_flash_attention_forward(query, key, value, offsets, offsets, longest,
                                                  longest, kNoDropout, /*is_causal=*/true,
                                                  /*return_debug_mask=*/false, scale);
    return Attended{
        std::get<0>(all), {}, {tag, std::get<1>(all), std::get<2>(all), std::get<3>(all)}};
  }
  if (kernel == SDPBackend::efficient_attention) {
    const auto all = at::_efficient_attention_forward(
        query.unsqueeze(0), ungrouped(key, query.size(1)), ungrouped(value, query.size(1)),
        std::nullopt, offsets, offsets, longest, longest, kNoDropout, kEfficientCausalMask,
        /*compute_log_sumexp=*/true, scale);
    return Attended{std::get<0>(all).squeeze(0),
                    {},
                    {tag, std::get<1>(all), std::get<2>(all), std::get<3>(all)}};
  }
  return std::nullopt;
}

AttentionGradients attend_backward_on_cuda(const AttentionInputs& inputs, const Attended& result,
                                           const at::Tensor& grad_output) {
  const auto& [query, key, value, mask, scale] = inputs;
  const Documents documents = mask.documents.value_or(Documents());
  const at::Tensor& offsets = documents.device_offsets;
  const int64_t count = documents.count();
  const int64_t longest = documents.longest();
  const auto kernel = static_cast<SDPBackend>(result.saved[0].item<int64_t>());
  const at::Tensor& log_sums = result.saved[1];
  const at::Tensor& seed = result.saved[2];
  const at::Tensor& counter = result.saved[3];
  if (kernel == SDPBackend::cudnn_attention) {
    const auto all = at::_scaled_dot_product_cudnn_attention_backward(
        as_batch(grad_output, count), as_batch(query, count), as_batch(key, count),
        as_batch(value, count), as_batch(result.output, count), log_sums, seed, counter,
        /*attn_bias=*/{}, /*cum_seq_q=*/{}, /*cum_seq_k=*/{}, longest, longest, kNoDropout,
        /*is_causal=*/true, scale);
    return {from_batch(std::get<0>(all)), from_batch(std::get<1>(all)),
            from_batch(std::get<2>(all))};
  }
  if (kernel == SDPBackend::flash_attention) {
    const auto all = at::_flash_attention_backward(
        grad_output, query, key, value, result.output, log_sums, offsets, offsets, longest, longest,
        kNoDropout, /*is_causal=*/true, seed, counter, scale);
    return {std::get<0>(all), std::get<1>(all), std::get<2>(all)};
  }
  const auto all = at::_efficient_attention_backward(
      grad_output.unsqueeze(0), query.unsqueeze(0), ungrouped(key, query.size(1)),
      ungrouped(value, query.size(1)), std::nullopt, result.output.unsqueeze(0), offsets, offsets,
      longest, longest, log_sums, kNoDropout, seed, counter, kEfficientCausalMask,
      /*bias_requires_grad=*/false, scale);
  const auto by_key_head = [key_heads = key.size(1)](const at::Tensor& by_head) {
    return by_head.squeeze(0).unflatten(1, {key_heads, -1}).sum(2);
  };
  return {std::get<0>(all).squeeze(0), by_key_head(std::get<1>(all)),
          by_key_head(std::get<2>(all))};
}

}  // namespace plait::kernels
