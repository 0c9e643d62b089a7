// ATen's GEMMs and attention, Plait's kernels between them, and else the inherited code. ATen
// is reached through its dispatcher, so this builds against a torch without CUDA too.
#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>

#include "kernels/cuda/routines.h"
#include "kernels/cuda_attention.h"
#include "kernels/cuda_launch.h"
#include "kernels/fused_aten.h"
#include "layout/pieces.h"

namespace plait::kernels {
namespace {

constexpr int64_t kSumsThatFillGpu = int64_t{1} << 19;

/// The kernels for packed documents take one width, so narrower values get zeros.
at::Tensor as_wide_as(const at::Tensor& values, const at::Tensor& keys) {
  const int64_t missing = keys.size(2) - values.size(2);
  return missing > 0 ? at::constant_pad_nd(values, {0, missing}) : vector_aligned(values);
}

AttentionInputs aligned_and_widened(const AttentionInputs& inputs) {
  return {vector_aligned(inputs.query), vector_aligned(inputs.key),
          as_wide_as(inputs.value, inputs.key), inputs.mask, inputs.scale};
}

/// The fp32 c takes the product of bf16 matrices without rounding it to bf16 first.
void multiply_widening(const at::Tensor& a, const at::Tensor& b, at::Tensor c, bool accumulate) {
  accumulate ? at::addmm_out(c, c, a, b, at::kFloat) : at::mm_out(c, a, b, at::kFloat);
}

/// ATen refuses before Ampere and under TunableOp. The exact answer, 514, is not a bf16 number.
bool can_multiply_widening(at::Device device) {
  const auto ones = at::ones({16, 257}, at::dtype(at::kBFloat16).device(device));
  const auto product = at::empty({16, 16}, ones.options().dtype(at::kFloat));
  try {
    multiply_widening(ones, ones.t(), product, /*accumulate=*/false);
    multiply_widening(ones, ones.t(), product, /*accumulate=*/true);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error&) {
    return false;
  }
  return product.eq(514).all().item<bool>();
}

const cuda::Routines* usable_cuda_routines(at::Device device) {
  const c10::DeviceGuard guard(device);
  const cuda::Routines* routines = cuda::routines();
  const cuda::Failure failure = routines ? routines->check(device.index()) : "built without nvcc";
  if (failure) {
    TORCH_WARN("[kernels] Plait's own CUDA kernels cannot run on ", device, " (", failure,
               "), so steps are slower. Rebuild Plait with a CUDA toolkit that suits the driver.");
  }
  return failure ? nullptr : routines;
}

const void* data_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr() : nullptr;
}

cuda::Norm norm_of(const at::Tensor& weight, const at::Tensor& inverse_rms) {
  return {inverse_rms.numel(), weight.numel(), weight.const_data_ptr(),
          weight.scalar_type() == at::kFloat, inverse_rms.data_ptr<float>()};
}

class CudaPrimitives final : public FusedAten {
 public:
  explicit CudaPrimitives(at::Device device)
      : routines_(usable_cuda_routines(device)), widens_(can_multiply_widening(device)) {}

  void multiply(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c,
                bool accumulate) const override {
    if (widens_ && c.scalar_type() != a.scalar_type()) {
      multiply_widening(a, b, c, accumulate);
    } else {
      Primitives::multiply(a, b, c, accumulate);
    }
  }

  Normalized rms_norm(const at::Tensor& input, const at::Tensor& residual, const at::Tensor& weight,
                      double eps) const override {
    if (!routines_take({input, residual, weight})) {
      return FusedAten::rms_norm(input, residual, weight, eps);
    }
    const Normalized result{at::empty_like(input),
                            residual.defined() ? at::empty_like(input) : input,
                            input.new_empty({input.size(0), 1}, at::kFloat)};
    queue_kernel("rms_norm", routines_->rms_norm, input, norm_of(weight, result.inverse_rms),
                 input.const_data_ptr(), data_or_null(residual), static_cast<float>(eps),
                 result.sum.data_ptr(), result.output.data_ptr());
    return result;
  }

  std::pair<at::Tensor, at::Tensor> rms_norm_backward(
      const at::Tensor& grad_output, const at::Tensor& grad_sum, const at::Tensor& sum,
      const at::Tensor& weight, const at::Tensor& inverse_rms) const override {
    if (!routines_take({grad_output, grad_sum, sum, weight})) {
      return FusedAten::rms_norm_backward(grad_output, grad_sum, sum, weight, inverse_rms);
    }
    const int64_t parts = std::clamp<int64_t>(kSumsThatFillGpu / sum.size(1), 1, sum.size(0));
    const auto grad = at::empty_like(sum);
    const auto grad_weight = sum.new_empty({parts, sum.size(1)}, at::kFloat);
    queue_kernel("rms_norm", routines_->rms_norm_backward, sum, norm_of(weight, inverse_rms),
                 grad_output.const_data_ptr(), data_or_null(grad_sum), sum.const_data_ptr(),
                 grad.data_ptr(), parts, grad_weight.data_ptr<float>());
    return {grad, grad_weight.sum(0)};
  }

  at::Tensor rotate(const at::Tensor& input, const at::Tensor& cos, const at::Tensor& sin,
                    int direction) const override {
    if (!routines_take({input, cos, sin})) {
      return Primitives::rotate(input, cos, sin, direction);
    }
    auto output = at::empty_like(input);
    queue_kernel("rope", routines_->rotate, input, input.size(0), input.size(1), input.size(2),
                 input.const_data_ptr(), cos.const_data_ptr(), sin.const_data_ptr(),
                 static_cast<float>(direction), output.data_ptr());
    return output;
  }

  at::Tensor gated(Gating gating, const at::Tensor& gate, const at::Tensor& up) const override {
    if (gating.kind != Gating::Kind::kSilu || !routines_take({gate, up})) {
      return Primitives::gated(gating, gate, up);
    }
    auto output = at::empty_like(gate);
    queue_kernel("swiglu", routines_->swiglu, gate, gate.numel(), gate.const_data_ptr(),
                 up.const_data_ptr(), output.data_ptr());
    return output;
  }

  std::pair<at::Tensor, at::Tensor> gated_backward(Gating gating, const at::Tensor& grad_output,
                                                   const at::Tensor& gate,
                                                   const at::Tensor& up) const override {
    if (gating.kind != Gating::Kind::kSilu || !routines_take({grad_output, gate, up})) {
      return Primitives::gated_backward(gating, grad_output, gate, up);
    }
    const auto grad_gate = at::empty_like(gate);
    const auto grad_up = at::empty_like(up);
    queue_kernel("swiglu", routines_->swiglu_backward, gate, gate.numel(),
                 grad_output.const_data_ptr(), gate.const_data_ptr(), up.const_data_ptr(),
                 grad_gate.data_ptr(), grad_up.data_ptr());
    return {grad_gate, grad_up};
  }

  /// The kernels for packed documents take no other mask.
  static bool needs_bias(const AttentionInputs& inputs) {
    const bool is_plain = inputs.mask.documents && inputs.key.size(2) >= inputs.value.size(2);
    return !is_plain && sdpa_takes(inputs.query);
  }

  Attended attend(const AttentionInputs& inputs) const override {
    if (const auto fused = attend_on_cuda(aligned_and_widened(inputs))) {
      return {fused->output.narrow(2, 0, inputs.value.size(2)).contiguous(), {}, fused->saved};
    }
    return needs_bias(inputs) ? AttentionKernel::sdpa().attend(inputs) : Primitives::attend(inputs);
  }

  AttentionGradients attend_backward(const AttentionInputs& inputs, const Attended& result,
                                     const at::Tensor& grad_output) const override {
    if (!result.saved.empty()) {
      const auto [query, key, value] = attend_backward_on_cuda(
          aligned_and_widened(inputs), {as_wide_as(result.output, inputs.key), {}, result.saved},
          as_wide_as(grad_output, inputs.key));
      return {query, key, value.narrow(2, 0, inputs.value.size(2))};
    }
    return needs_bias(inputs) ? AttentionKernel::sdpa().attend_backward(inputs, result, grad_output)
                              : Primitives::attend_backward(inputs, result, grad_output);
  }

  at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                           double scale) const override {
    if (!routines_take({logits})) {
      return Primitives::cross_entropy(logits, targets, scale);
    }
    auto losses = at::empty({logits.size(0)}, logits.options().dtype(at::kFloat));
    queue_kernel("linear_cross_entropy", routines_->cross_entropy, logits, logits.size(0),
                 logits.size(1), logits.data_ptr(), targets.const_data_ptr<int64_t>(),
                 static_cast<float>(scale), losses.data_ptr<float>());
    return losses;
  }

  /// Each chunk reads and writes the weight's fp32 gradient; 2048 rows of arithmetic hide that.
  int64_t logit_rows(int64_t vocabulary) const override {
    return routines_ ? layout::logit_rows_on_cuda(vocabulary) : Primitives::logit_rows(vocabulary);
  }

  void adamw(const std::vector<AdamWTensors>& tensors, const AdamWOptions& options,
             double gradient_scale) const override {
    std::vector<AdamWTensors> others;
    for (const AdamWTensors& each : tensors) {
      const auto& [weight, gradient, mean, variance, step] = each;
      if (!routines_take({weight, gradient, mean, variance})) {
        others.push_back(each);
      } else if (weight.numel() > 0) {
        queue_kernel("adamw", routines_->adamw, weight, adamw_step(options, step, gradient_scale),
                     weight.numel(), weight.data_ptr(), gradient.const_data_ptr(), mean.data_ptr(),
                     variance.data_ptr());
      }
    }
    if (!others.empty()) {
      FusedAten::adamw(others, options, gradient_scale);
    }
  }

 private:
  bool routines_take(at::TensorList operands) const {
    return routines_ && std::ranges::all_of(operands, on_vector_boundary);
  }

  const cuda::Routines* routines_;  // Null if they cannot run here.
  bool widens_;
};

}  // namespace

const Primitives& cuda_primitives(at::Device device) {
  static std::mutex mutex;
  static std::map<c10::DeviceIndex, CudaPrimitives> by_device;
  const std::scoped_lock lock(mutex);
  return by_device.try_emplace(device.index(), device).first->second;
}

}  // namespace plait::kernels
