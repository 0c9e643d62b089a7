#include "kernels/cuda/gpu.cuh"
#include "kernels/cuda/table.h"

namespace plait::kernels::cuda {
namespace {

constexpr int kWarp = 32;

__device__ float from_lane(float value, int distance) {
  return __shfl_xor_sync(~0U, value, distance);
}

__device__ ExpSum from_lane(ExpSum value, int distance) {
  return {from_lane(value.largest, distance), from_lane(value.sum, distance)};
}

/// Small teams share a block. Those beyond the last row only keep their warp company.
template <class Body>
__global__ void __launch_bounds__(kLargestTeam) run_rows(int64_t count, Body body) {
  using Sum = decltype(body.scan(0, 0));
  __shared__ Sum of_warps[kLargestTeam / kWarp];
  const int teams = blockDim.x / body.team;
  const int team = threadIdx.x / body.team;
  const int thread = threadIdx.x % body.team;
  for (int64_t first = int64_t{blockIdx.x} * teams; first < count;
       first += int64_t{gridDim.x} * teams) {
    const int64_t row = first + team;
    Sum sum = row < count ? body.scan(row, thread) : Sum{};
    for (int distance = min(body.team, kWarp) / 2; distance > 0; distance /= 2) {
      sum = merge(sum, from_lane(sum, distance));
    }
    if (const int warps = body.team / kWarp; warps > 1) {
      if (thread % kWarp == 0) {
        of_warps[threadIdx.x / kWarp] = sum;
      }
      __syncthreads();
      sum = of_warps[team * warps];
      for (int warp = 1; warp < warps; ++warp) {
        sum = merge(sum, of_warps[team * warps + warp]);
      }
      __syncthreads();
    }
    if (row < count) {
      body.finish(row, thread, sum);
    }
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
    const int threads = std::max(body.team, kThreadsPerBlock);
    const int teams = threads / body.team;
    return queue(launch, run_rows<Body>, (count + teams - 1) / teams, threads, count, body);
  }
};

}  // namespace

const Routines* routines() { return &Table<DenseRunner>::kRoutines; }

}  // namespace plait::kernels::cuda
