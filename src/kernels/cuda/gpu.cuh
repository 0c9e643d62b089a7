// Queues kernels. This library has a CUDA runtime of its own, which shares torch's contexts and
// streams.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/launch.h"

namespace plait::kernels::cuda {

constexpr int kThreadsPerBlock = 256;
constexpr int64_t kMostBlocks = int64_t{1} << 20;  // Blocks go round again for the rest.

template <class Body>
__global__ void __launch_bounds__(kThreadsPerBlock) run_each(int64_t count, Body body) {
  const int64_t stride = int64_t{gridDim.x} * kThreadsPerBlock;
  for (int64_t thread = int64_t{blockIdx.x} * kThreadsPerBlock + threadIdx.x; thread < count;
       thread += stride) {
    body(thread);
  }
}

struct Gpu {
  static Failure failure(cudaError_t status) {
    return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
  }

  template <class Body>
  static Failure queue(Launch launch, void (*kernel)(int64_t, Body), int64_t blocks, int threads,
                       int64_t count, Body body) {
    if (const Failure failed = failure(cudaSetDevice(launch.device))) {
      return failed;
    }
    void* arguments[] = {&count, &body};
    return failure(cudaLaunchKernel(kernel, dim3(std::min(blocks, kMostBlocks)), dim3(threads),
                                    arguments, 0, static_cast<cudaStream_t>(launch.stream)));
  }

  /// Runs `count` independent threads.
  template <class Body>
  static Failure each(Launch launch, int64_t count, Body body) {
    const int64_t blocks = (count + kThreadsPerBlock - 1) / kThreadsPerBlock;
    return queue(launch, run_each<Body>, blocks, kThreadsPerBlock, count, body);
  }
};

}  // namespace plait::kernels::cuda
