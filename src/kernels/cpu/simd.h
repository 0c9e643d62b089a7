// Vectors of PLAIT_LANES floats, on the compiler's vector extensions. This is the only file that
// names instructions; every intrinsic has a portable twin, so any width runs on any processor.
//
// Code built per instruction set lives in namespace PLAIT_ISA and calls no inline function from
// outside it: the linker would keep one copy of that function, perhaps the AVX-512 one.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "base/arithmetic.h"
#include "kernels/cpu/routines.h"

#define PLAIT_INLINE [[gnu::always_inline]] inline
#define PLAIT_UNROLL _Pragma("GCC unroll 16")

namespace plait::kernels::cpu::PLAIT_ISA {

inline constexpr int kLanes = PLAIT_LANES;
inline constexpr float kInfinity = __builtin_inff();

enum class BFloat16 : uint16_t {};

template <class T, int N>
using Vector [[gnu::vector_size(N * sizeof(T))]] = T;
using Floats = Vector<float, kLanes>;
using Bits = Vector<uint32_t, kLanes>;

PLAIT_INLINE constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
PLAIT_INLINE constexpr int64_t larger(int64_t a, int64_t b) { return a < b ? b : a; }

/// Calls `body` with a value of the C++ type that `format` stands for.
template <class Body>
PLAIT_INLINE void with_type(Format format, Body body) {
  if (format == Format::kFloat32) {
    body(float{});
  } else {
    body(BFloat16{});
  }
}

PLAIT_INLINE Floats splat(float value) { return value - Floats{}; }

PLAIT_INLINE float to_float(float value) { return value; }
PLAIT_INLINE float to_float(BFloat16 value) {
  return __builtin_bit_cast(float, static_cast<uint32_t>(value) << 16U);
}

/// The bits of N bf16 numbers, each in the low half of a lane.
template <int N>
PLAIT_INLINE Vector<uint32_t, N> load_halves(const BFloat16* source) {
  Vector<uint16_t, N> halves;
  std::memcpy(&halves, source, sizeof(halves));
#ifdef __AVX512F__
  if constexpr (N == 16) {
    return reinterpret_cast<Bits>(
        _mm512_maskz_cvtepu16_epi32(0xffff, reinterpret_cast<__m256i>(halves)));
  }
#endif
#ifdef __AVX2__
  if constexpr (N == 8) {
    return reinterpret_cast<Vector<uint32_t, N>>(
        _mm256_cvtepu16_epi32(reinterpret_cast<__m128i>(halves)));
  }
#endif
  return __builtin_convertvector(halves, Vector<uint32_t, N>);
}

template <int N = kLanes>
PLAIT_INLINE Vector<float, N> load(const float* source) {
  Vector<float, N> values;
  std::memcpy(&values, source, sizeof(values));
  return values;
}

template <int N = kLanes>
PLAIT_INLINE Vector<float, N> load(const BFloat16* source) {
  return reinterpret_cast<Vector<float, N>>(load_halves<N>(source) << 16U);
}

PLAIT_INLINE void store(float* target, Floats values) {
  std::memcpy(target, &values, sizeof(values));
}

/// Rounds to the nearest, ties to even, and keeps NaN a NaN.
PLAIT_INLINE void store(BFloat16* target, Floats values) {
  const auto bits = reinterpret_cast<Bits>(values);
  const Bits rounded = (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U;
  const Bits kept =
      values == values ? rounded : Bits{} + 0x7fc0U;  // NOLINT(*-redundant-expression)
#if defined(__AVX2__) && PLAIT_LANES == 8
  const auto wide = reinterpret_cast<__m256i>(kept);
  const auto halves =
      _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
#else
  const auto halves = __builtin_convertvector(kept, Vector<uint16_t, kLanes>);
#endif
  std::memcpy(target, &halves, sizeof(halves));
}

/// The first `count` lanes come from memory and the others hold `padding`.
template <class T>
PLAIT_INLINE Floats load(const T* source, int64_t count, float padding = 0) {
  if (count == kLanes) {
    return load(source);
  }
  float lanes[kLanes];
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    lanes[lane] = lane < count ? to_float(source[lane]) : padding;
  }
  return load(lanes);
}

template <class T>
PLAIT_INLINE void store(T* target, Floats values, int64_t count) {
  if (count == kLanes) {
    store(target, values);
    return;
  }
  T lanes[kLanes];
  store(lanes, values);
  std::memcpy(target, lanes, count * sizeof(T));
}

/// Calls body(index, count) for each vector of an array. The count of whole vectors is a constant,
/// so their code holds no test for the tail.
template <class Body>
PLAIT_INLINE void for_each_vector(int64_t size, Body body) {
  int64_t index = 0;
  for (; index + kLanes <= size; index += kLanes) {
    body(index, std::integral_constant<int64_t, kLanes>{});
  }
  if (index < size) {
    body(index, size - index);
  }
}

PLAIT_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

template <int N = kLanes>
PLAIT_INLINE float sum_lanes(Vector<float, N> values) {
  if constexpr (N == 4) {
    return (values[0] + values[2]) + (values[1] + values[3]);
  } else if constexpr (N == 8) {
    return sum_lanes<4>(__builtin_shufflevector(values, values, 0, 1, 2, 3) +
                        __builtin_shufflevector(values, values, 4, 5, 6, 7));
  } else {
    return sum_lanes<8>(__builtin_shufflevector(values, values, 0, 1, 2, 3, 4, 5, 6, 7) +
                        __builtin_shufflevector(values, values, 8, 9, 10, 11, 12, 13, 14, 15));
  }
}

PLAIT_INLINE float max_lanes(Floats values) {
  float most = values[0];
  for (int lane = 1; lane < kLanes; ++lane) {
    most = values[lane] > most ? values[lane] : most;
  }
  return most;
}

PLAIT_INLINE Floats sqrt(Floats values) {
#ifdef __AVX512F__
  return _mm512_maskz_sqrt_ps(0xffff, values);
#elif defined(__AVX2__) && PLAIT_LANES == 8
  return _mm256_sqrt_ps(values);
#else
  PLAIT_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    values[lane] = __builtin_sqrtf(values[lane]);
  }
  return values;
#endif
}

/// Within 3e-7 of e^x, relatively, up to x = 88. Below e^-64 it gives 0, which keeps slow
/// subnormal numbers out of later products. NaN stays NaN.
PLAIT_INLINE Floats exp(Floats x) {
  constexpr float kLowest = -64;
  constexpr float kHighest = 88;
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  const Floats bounded = splat(kHighest) < x ? splat(kHighest) : x;
  const Floats shifted = bounded * 1.44269504F + kRounder;  // NOLINT(*-std-numbers)
  const Floats power = shifted - kRounder;
  // x = power·ln 2 + rest, with ln 2 in two parts so that the first product is exact.
  const Floats rest =
      bounded - power * 0x1.62e4p-1F - power * 0x1.7f7d1cp-20F;  // NOLINT(*-numbers)
  Floats series = rest * (1.F / 720) + (1.F / 120);
  series = series * rest + (1.F / 24);
  series = series * rest + (1.F / 6);
  series = series * rest + 0.5F;
  series = series * rest + 1.F;
  series = series * rest + 1.F;
  const auto two_to_power =
      reinterpret_cast<Floats>((reinterpret_cast<Bits>(shifted) + 127U) << 23U);
  return x < kLowest ? Floats{} : series * two_to_power;
}

/// While one exists, this thread takes subnormal numbers for 0 where they would be slow.
class WithoutSubnormals {
#ifdef __SSE__
 public:
  WithoutSubnormals() { __builtin_ia32_ldmxcsr(before_ | kFlushResultsAndInputs); }
  ~WithoutSubnormals() { __builtin_ia32_ldmxcsr(before_); }
  WithoutSubnormals(const WithoutSubnormals&) = delete;
  WithoutSubnormals& operator=(const WithoutSubnormals&) = delete;

 private:
  static constexpr unsigned kFlushResultsAndInputs = 0x8040;
  unsigned before_ = __builtin_ia32_stmxcsr();
#endif
};

/// Each lane of `b`, and the word at `a`, hold two bf16 numbers: adds both their products.
PLAIT_INLINE Floats add_pair_products(Floats sum, const float* a, Floats b) {
  uint32_t pair = 0;
  std::memcpy(&pair, a, sizeof(pair));
  const Bits pairs = Bits{} + pair;
#ifdef __AVX512BF16__
  return _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(pairs), reinterpret_cast<__m512bh>(b));
#else
  const auto low = [](Bits bits) { return reinterpret_cast<Floats>(bits << 16U); };
  const auto high = [](Bits bits) { return reinterpret_cast<Floats>(bits & 0xffff0000U); };
  const auto others = reinterpret_cast<Bits>(b);
  return sum + high(pairs) * high(others) + low(pairs) * low(others);
#endif
}

}  // namespace plait::kernels::cpu::PLAIT_ISA
