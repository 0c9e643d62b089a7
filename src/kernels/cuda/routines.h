// Plait's own CUDA kernels, for what ATen does not fuse. No torch header and no CUDA header.
#pragma once

#include <cstdint>

#include "kernels/adamw_step.h"
#include "kernels/cuda/launch.h"

namespace plait::kernels::cuda {

/// What both directions of a norm take. The weight may be fp32 when the rest is bf16.
struct Norm {
  int64_t rows, width;
  const void* weight;
  bool is_weight_fp32;
  float* inverse_rms;
};

/// The arithmetic is that of the Primitives of the same names. Nothing waits for the device.
struct Routines {
  /// Fails if the driver or the device cannot run these kernels.
  Failure (*check)(int device);
  Failure (*rotate)(Launch launch, int64_t tokens, int64_t heads, int64_t width, const void* input,
                    const void* cos, const void* sin, float direction, void* output);
  Failure (*swiglu)(Launch launch, int64_t count, const void* gate, const void* up, void* output);
  Failure (*swiglu_backward)(Launch launch, int64_t count, const void* grad_output,
                             const void* gate, const void* up, void* grad_gate, void* grad_up);
  Failure (*cross_entropy)(Launch launch, int64_t rows, int64_t width, void* logits,
                           const int64_t* targets, float scale, float* losses);
  /// Without a `residual`, `sum` is not written.
  Failure (*rms_norm)(Launch launch, Norm norm, const void* input, const void* residual, float eps,
                      void* sum, void* output);
  /// The weight's gradient is the sum of the `parts` rows of `grad_weight`.
  Failure (*rms_norm_backward)(Launch launch, Norm norm, const void* grad_output,
                               const void* grad_sum, const void* sum, void* result, int64_t parts,
                               float* grad_weight);
  Failure (*adamw)(Launch launch, AdamWStep step, int64_t count, void* weight, const void* gradient,
                   void* mean, void* variance);
};

/// Null in a build without nvcc. Does not initialise CUDA.
const Routines* routines();

}  // namespace plait::kernels::cuda
