#include "kernels/cuda/gpu.cuh"
#include "kernels/cuda/table.h"

namespace plait::kernels::cuda {
namespace {

template <class Body>
__global__ void __launch_bounds__(Body::kThreads) run_rows(int64_t count, Body body) {
  __shared__ ExpSum sums[Body::kThreads];
  const int thread = threadIdx.x;
  for (int64_t row = blockIdx.x; row < count; row += gridDim.x) {
    sums[thread] = body.scan(row, thread);
    __syncthreads();
    for (int half = Body::kThreads / 2; half > 0; half /= 2) {
      if (thread < half) {
        sums[thread] = merge(sums[thread], sums[thread + half]);
      }
      __syncthreads();
    }
    body.finish(row, thread, sums[0]);
    __syncthreads();
  }
}

struct DenseRunner : Gpu {
  static Failure check(int device) {
    cudaFuncAttributes attributes;
    const Failure failed = failure(cudaSetDevice(device));
    return failed ? failed
                  : failure(cudaFuncGetAttributes(&attributes,
                                                  run_each<SwiGluForward<Pack<float, 1>>>));
  }

  template <class Body>
  static Failure rows(Launch launch, int64_t count, Body body) {
    return queue(launch, run_rows<Body>, count, Body::kThreads, count, body);
  }
};

}  // namespace

const Routines* routines() { return &Table<DenseRunner>::kRoutines; }

}  // namespace plait::kernels::cuda
