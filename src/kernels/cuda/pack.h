// The numbers that the CUDA kernels load and store. Plain C++17, so tests can use it on the host.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define PLAIT_ANYWHERE __host__ __device__ __forceinline__
#else
#define PLAIT_ANYWHERE inline
#endif

namespace plait::kernels::cuda {

/// CUDA's own type would tie this file to its headers.
struct Bf16 {
  Bf16() = default;

  /// Rounds to the nearest, ties to even.
  PLAIT_ANYWHERE explicit Bf16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    uint32_t wide = 0;
    memcpy(&wide, &value, sizeof(wide));
    const bool nan = (wide & 0x7fffffffU) > 0x7f800000U;
    bits = nan ? 0x7fc0U : (wide + 0x7fffU + ((wide >> 16) & 1U)) >> 16;
#endif
  }

  PLAIT_ANYWHERE explicit operator float() const {
    const uint32_t wide = uint32_t{bits} << 16;
    float value = 0;
    memcpy(&value, &wide, sizeof(value));
    return value;
  }

  uint16_t bits;
};

/// Neighbouring elements that one instruction loads or stores.
template <class Element, int Lanes>
struct alignas(sizeof(Element) * Lanes < 16 ? sizeof(Element) * Lanes : 16) Pack {
  static constexpr int kLanes = Lanes;

  PLAIT_ANYWHERE float operator[](int lane) const { return static_cast<float>(elements[lane]); }
  PLAIT_ANYWHERE void set(int lane, float value) { elements[lane] = static_cast<Element>(value); }

  Element elements[Lanes];
};

/// Calls `body` with a pack of 16 bytes if those divide `run` elements, else with a pack of one.
template <class Body>
auto with_pack(bool bf16, int64_t run, Body body) {
  if (bf16) {
    return run % 8 == 0 ? body(Pack<Bf16, 8>{}) : body(Pack<Bf16, 1>{});
  }
  return run % 4 == 0 ? body(Pack<float, 4>{}) : body(Pack<float, 1>{});
}

PLAIT_ANYWHERE float logistic(float x) { return 1 / (1 + expf(-x)); }

}  // namespace plait::kernels::cuda
