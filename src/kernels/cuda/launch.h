#pragma once

namespace plait::kernels::cuda {

/// Where a kernel is queued, and what it reads there: dense arrays that start at a multiple of 16
/// bytes, in bf16 or else fp32.
struct Launch {
  int device;
  void* stream;
  bool bf16;
};

/// Null on success, or else CUDA's words for what went wrong.
using Failure = const char*;

}  // namespace plait::kernels::cuda
