// Plait's own CUDA kernels, for what ATen does not fuse. No torch header and no CUDA header.
#pragma once

#include <cstdint>

#include "kernels/cuda/launch.h"

namespace plait::kernels::cuda {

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
};

/// Null in a build without nvcc. Does not initialise CUDA.
const Routines* routines();

}  // namespace plait::kernels::cuda
