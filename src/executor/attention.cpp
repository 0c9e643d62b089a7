#include "executor/attention.h"

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "kernels/attention.h"
#include "kernels/operands.h"
#include "kernels/operators.h"
#include "memory/storage.h"

namespace plait::executor {
namespace {

using kernels::as_batch;

/// The keys that a row of a bias leaves as they are, if those are neighbours and it hides all
/// others. Otherwise none.
template <class T>
layout::Range visible_keys(const T* row, int64_t keys) {
  const auto is_hidden = [](float bias) { return bias <= std::numeric_limits<T>::lowest(); };
  const T* const first = std::find_if_not(row, row + keys, is_hidden);
  const T* const end = std::find_if(first, row + keys, [](float bias) { return bias != 0; });
  return {first - row, std::all_of(end, row + keys, is_hidden) ? end - first : 0};
}

/// The rows of the batch become one stream. `keys_of(row, query)` counts from the row's first key.
template <class KeysOf>
std::optional<kernels::Mask> stream_mask(int64_t rows, int64_t queries, int64_t keys,
                                         const KeysOf& keys_of) {
  kernels::Mask mask{at::empty({rows * queries}, at::kLong), at::empty({rows * queries}, at::kLong),
                     rows * keys};
  auto* const firsts = mask.firsts.data_ptr<int64_t>();
  auto* const ends = mask.ends.data_ptr<int64_t>();
  for (int64_t token = 0; token < rows * queries; ++token) {
    const int64_t row = token / queries;
    const layout::Range seen = keys_of(row, token % queries);
    firsts[token] = row * keys + seen.offset;
    ends[token] = row * keys + seen.end();
    if (seen.size == 0 ||
        (token > 0 && (firsts[token] < firsts[token - 1] || ends[token] < ends[token - 1]))) {
      return std::nullopt;
    }
  }
  return mask;
}

std::optional<kernels::Mask> mask_of_bias(const at::Tensor& bias, const at::Tensor& query,
                                          int64_t keys) {
  const at::DimVector shape{query.size(0), query.size(1), query.size(2), keys};
  if (!bias.is_cpu() || !kernels::can_fuse(bias) || !memory::is_plain(bias) ||
      !at::is_expandable_to(bias.sizes(), shape)) {
    return std::nullopt;
  }
  const at::Tensor all = bias.expand(shape);
  if ((shape[1] > 1 && all.stride(1) != 0) || (keys > 1 && all.stride(3) != 1)) {
    return std::nullopt;
  }
  const auto read = [&](const auto* first) {
    return stream_mask(shape[0], shape[2], keys, [&](int64_t row, int64_t place) {
      return visible_keys(first + row * all.stride(0) + place * all.stride(2), keys);
    });
  };
  return all.scalar_type() == at::kFloat ? read(all.const_data_ptr<float>())
                                         : read(all.const_data_ptr<at::BFloat16>());
}

bool are_heads(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) {
  const auto suits = [&](const at::Tensor& each) {
    return each.is_cpu() && each.dim() == 4 && kernels::can_fuse(each) && memory::is_plain(each) &&
           each.dtype() == query.dtype() && each.size(0) == query.size(0) &&
           each.size(3) == query.size(3);
  };
  return suits(query) && suits(key) && suits(value) && key.sizes() == value.sizes() &&
         query.size(1) % key.size(1) == 0;
}

/// From [rows, heads, tokens, ...] to a dense [rows x tokens, heads, ...].
at::Tensor as_stream(const at::Tensor& batch) {
  return batch.transpose(1, 2).contiguous().flatten(0, 1);
}

/// Nothing where Plait's kernel would compute something else.
std::optional<kernels::AttentionInputs> streamed(const at::Tensor& query, const at::Tensor& key,
                                                 const at::Tensor& value, double dropout,
                                                 bool is_causal, const at::Tensor& bias,
                                                 std::optional<double> scale) {
  if (dropout != 0 || (is_causal && bias.defined()) || !are_heads(query, key, value)) {
    return std::nullopt;
  }
  const int64_t keys = key.size(2);
  const auto unbiased = [&](int64_t /*row*/, int64_t place) {
    return layout::Range{0, is_causal ? std::min(place + 1, keys) : keys};
  };
  auto mask = bias.defined() ? mask_of_bias(bias, query, keys)
                             : stream_mask(query.size(0), query.size(2), keys, unbiased);
  if (!mask) {
    return std::nullopt;
  }
  return kernels::AttentionInputs{as_stream(query), as_stream(key), as_stream(value),
                                  std::move(*mask), scale.value_or(1 / std::sqrt(query.size(3)))};
}

}  // namespace

std::tuple<at::Tensor, at::Tensor> fastest_attention(const at::Tensor& query, const at::Tensor& key,
                                                     const at::Tensor& value, double dropout,
                                                     bool is_causal,
                                                     const std::optional<at::Tensor>& bias,
                                                     std::optional<double> scale) {
  const auto inputs =
      streamed(query, key, value, dropout, is_causal, bias.value_or(at::Tensor()), scale);
  if (!inputs) {
    return at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout, is_causal,
                                                           bias, scale);
  }
  const kernels::Attended result = kernels::AttentionKernel::tuned().attend(*inputs);
  const at::Tensor output = as_batch(result.output, query.size(0));
  const at::Tensor wanted = at::empty_like(query);
  return {output.strides() == wanted.strides() ? output : wanted.copy_(output),
          as_batch(result.log_sums, query.size(0))};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> fastest_attention_backward(
    const at::Tensor& grad_output, const at::Tensor& query, const at::Tensor& key,
    const at::Tensor& value, const at::Tensor& output, const at::Tensor& log_sums, double dropout,
    bool is_causal, const std::optional<at::Tensor>& bias, std::optional<double> scale) {
  const auto is_like_query = [&](const at::Tensor& each) {
    return are_heads(query, each, each) && each.sizes() == query.sizes();
  };
  const bool fits = is_like_query(grad_output) && is_like_query(output) && log_sums.is_cpu() &&
                    log_sums.scalar_type() == at::kFloat &&
                    log_sums.sizes() == query.sizes().slice(0, 3);
  const auto inputs =
      fits ? streamed(query, key, value, dropout, is_causal, bias.value_or(at::Tensor()), scale)
           : std::nullopt;
  if (!inputs) {
    return at::_scaled_dot_product_flash_attention_for_cpu_backward(
        grad_output, query, key, value, output, log_sums, dropout, is_causal, bias, scale);
  }
  const kernels::AttentionGradients gradients = kernels::AttentionKernel::tuned().attend_backward(
      *inputs, {as_stream(output), as_stream(log_sums)}, as_stream(grad_output));
  const int64_t rows = query.size(0);
  return {as_batch(gradients.query, rows), as_batch(gradients.key, rows),
          as_batch(gradients.value, rows)};
}

}  // namespace plait::executor
