#pragma once

#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

#include "kernels/adamw_step.h"
#include "kernels/attention.h"
#include "kernels/gating.h"
#include "kernels/linear_attention.h"
#include "kernels/sparse_attention.h"

namespace plait::kernels {

struct Normalized {
  at::Tensor output;
  at::Tensor sum;          // input + residual; the input itself where there is no residual.
  at::Tensor inverse_rms;  // fp32, one for each row.
};

/// Dense fp32 tensors of one shape, and the number of this update, from 1.
struct AdamWTensors {
  at::Tensor weight, gradient, mean, variance;
  int64_t step;
};

/// The arithmetic under the fused operators, for one kind of device, with no autograd and no
/// checks. This class composes ATen's operators and so serves any device; subclasses override what
/// they do faster. Unless noted, tensors are dense, not empty, and all fp32 or all bf16.
class Primitives {
 public:
  virtual ~Primitives() = default;

  /// c = a·b, or c += a·b. a and b may be transposed views, and c may be fp32 when they are bf16.
  virtual void multiply(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c,
                        bool accumulate) const;

  /// The same for shapes that change with every call: it times nothing, and caches nothing. Rows
  /// may lie apart, and any size may be 0.
  virtual void multiply_any_shape(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c,
                                  bool accumulate) const;

  /// alpha·a·b + beta·base for each matrix of a batch, rounded once. `base` may be undefined.
  virtual at::Tensor multiply_batches(const at::Tensor& a, const at::Tensor& b, double alpha,
                                      const at::Tensor& base, double beta) const;

  /// Normalises the rows of input + residual, both [rows, width]. `residual` may be undefined.
  virtual Normalized rms_norm(const at::Tensor& input, const at::Tensor& residual,
                              const at::Tensor& weight, double eps) const;
  /// The gradients of the sum, to which `grad_sum` is added if defined, and of the weight (maybe
  /// in fp32).
  virtual std::pair<at::Tensor, at::Tensor> rms_norm_backward(const at::Tensor& grad_output,
                                                              const at::Tensor& grad_sum,
                                                              const at::Tensor& sum,
                                                              const at::Tensor& weight,
                                                              const at::Tensor& inverse_rms) const;

  /// Turns [tokens, heads, width] by `direction` (1 or -1) times the angles of the [tokens, width]
  /// tables, whose two halves are equal. Feature i pairs with feature i + width/2.
  virtual at::Tensor rotate(const at::Tensor& input, const at::Tensor& cos, const at::Tensor& sin,
                            int direction) const;

  virtual at::Tensor gated(Gating gating, const at::Tensor& gate, const at::Tensor& up) const;
  /// The gradients of gate and up.
  virtual std::pair<at::Tensor, at::Tensor> gated_backward(Gating gating,
                                                           const at::Tensor& grad_output,
                                                           const at::Tensor& gate,
                                                           const at::Tensor& up) const;

  // For experts. There may be no rows, those of `target` and `rows` may lie apart, and so may
  // scales, which are fp32.

  /// Row n of `target` becomes row slots[n] / `choices` of `source`. If there are `scales`,
  /// taken[n] becomes element slots[n] of them.
  virtual void take_rows(const at::Tensor& source, const at::Tensor& scales,
                         const at::Tensor& slots, int64_t choices, const at::Tensor& target,
                         const at::Tensor& taken) const;
  /// sums[n] = Σ rows[places[n, k]], in fp32 and in that order.
  virtual void sum_rows(const at::Tensor& rows, const at::Tensor& places,
                        const at::Tensor& sums) const;
  /// output = gated(gate, up)·scale, where a row of `halves` is a gate and then an up.
  virtual void gate(Gating gating, const at::Tensor& halves, const at::Tensor& scales,
                    const at::Tensor& output) const;
  /// Also replaces the output's gradient by the output.
  virtual void gate_backward(Gating gating, const at::Tensor& halves, const at::Tensor& scales,
                             const at::Tensor& gradient_then_output, const at::Tensor& grad_halves,
                             const at::Tensor& grad_scales) const;

  /// As an AttentionKernel.
  virtual Attended attend(const AttentionInputs& inputs) const;
  virtual AttentionGradients attend_backward(const AttentionInputs& inputs, const Attended& result,
                                             const at::Tensor& grad_output) const;

  /// Fills `shares` if that is defined.
  virtual Attended attend_sparsely(const SparseInputs& inputs, const at::Tensor& shares) const;
  /// The gradients of the query and the keys.
  virtual std::pair<at::Tensor, at::Tensor> attend_sparsely_backward(
      const SparseInputs& inputs, const Attended& result, const at::Tensor& grad_output) const;

  virtual DeltaResult delta_rule(const DeltaInputs& inputs, bool only_state) const;
  /// `grad_state`, of the last state, may be undefined. The checkpoints of all documents also serve
  /// for the first alone.
  virtual DeltaGradients delta_rule_backward(const DeltaInputs& inputs,
                                             const at::Tensor& checkpoints,
                                             const at::Tensor& grad_output,
                                             const at::Tensor& grad_state) const;

  /// As causal_convolution. The weight may have any strides.
  virtual at::Tensor convolve(const at::Tensor& input, const at::Tensor& weight,
                              const at::Tensor& reach) const;
  /// The gradients of the input and, in fp32, of the weight.
  virtual std::pair<at::Tensor, at::Tensor> convolve_backward(const at::Tensor& input,
                                                              const at::Tensor& weight,
                                                              const at::Tensor& reach,
                                                              const at::Tensor& grad_output) const;

  /// Returns each row's fp32 loss, and overwrites its logits with `scale` times their gradient.
  /// Every target is a column of `logits`.
  virtual at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                                   double scale) const;
  /// How many rows of logits to hold at a time: enough for a fast GEMM, and no more.
  virtual int64_t logit_rows(int64_t vocabulary) const;

  /// An fp32 scalar, from one or more fp32 tensors.
  virtual at::Tensor sum_of_squares(const std::vector<at::Tensor>& tensors) const;
  /// Updates with `gradient_scale` times each gradient. May overwrite the gradients.
  virtual void adamw(const std::vector<AdamWTensors>& tensors, const AdamWOptions& options,
                     double gradient_scale) const;
};

/// The fastest primitives for the tensor's device, or the plain ones for fp16 or if
/// PLAIT_KERNELS=aten.
const Primitives& primitives_for(const at::Tensor& tensor);

const Primitives& cpu_primitives();
/// The first call for a device finds out what it can run, and so waits for it.
const Primitives& cuda_primitives(at::Device device);

}  // namespace plait::kernels
