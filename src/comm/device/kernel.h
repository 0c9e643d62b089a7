// The one kernel that reduces every type, in what OpenCL C, CUDA, HIP and C have in common. It
// follows formula.h. All threads take the same branches, and one kernel is quick to compile.
//
// A value is the bits of its wide type. Integers are extended to 64, and cut as they are stored.

// NOLINTBEGIN(modernize-*): this is C.
#ifdef __OPENCL_VERSION__
#pragma OPENCL FP_CONTRACT OFF
#define KERNEL __kernel
#define HELPER static inline
#define GLOBAL __global
#define THREAD get_global_id(0)
#else
#ifdef __cplusplus
#define KERNEL extern "C" __global__
#define HELPER static __device__ inline
#else
#define KERNEL static
#define HELPER static inline
#endif
#define GLOBAL
#define THREAD ((unsigned long)blockIdx.x * blockDim.x + threadIdx.x)
#endif

typedef unsigned long Bits;

#define DEFINE_CAST(name, From, To) \
  HELPER To name(From value) {      \
    union {                         \
      From from;                    \
      To to;                        \
    } both = {value};               \
    return both.to;                 \
  }

// Defines combine_floats, divide_float and so on.
#define DEFINE_ARITHMETIC(Real, Word)                                        \
  DEFINE_CAST(Real##_of, Word, Real)                                         \
  DEFINE_CAST(bits_of_##Real, Real, Word)                                    \
  HELPER Bits combine_##Real##s(int operation, Bits left, Bits right) {      \
    const Real a = Real##_of((Word)left);                                    \
    const Real b = Real##_of((Word)right);                                   \
    if (operation == kAdd || operation == kMultiply) {                       \
      return bits_of_##Real(operation == kAdd ? a + b : a * b);              \
    }                                                                        \
    return b != b || (operation == kGreater ? a < b : b < a) ? right : left; \
  }                                                                          \
  HELPER Bits divide_##Real(Bits value, int divisor) {                       \
    return bits_of_##Real(Real##_of((Word)value) / (Real)divisor);           \
  }

DEFINE_ARITHMETIC(float, unsigned)
#if !defined(__OPENCL_VERSION__) || defined(cl_khr_fp64)
DEFINE_ARITHMETIC(double, Bits)
#else  // Such a device is never asked.
#define combine_doubles(operation, left, right) 0
#define divide_double(value, divisor) 0
#endif

HELPER long with_sign(Bits value, int bytes) {
  return (long)(value << (64 - 8 * bytes)) >> (64 - 8 * bytes);
}

// The exponents of float16 and float32 differ by 112, for subnormal values too.
HELPER unsigned widen_half(unsigned half_bits) {
  const unsigned shifted = (half_bits & 0x7fffU) << 13;
  const unsigned finite = bits_of_float(float_of(shifted) * float_of((127U + 112) << 23));
  return (half_bits >> 15) << 31 | (shifted < 0x1fU << 23 ? finite : shifted | 0xffU << 23);
}

// To the nearest multiple of 2^places, or of two the even one, in those units.
HELPER unsigned round_off(unsigned value, int places) {
  return (value + (1U << (places - 1)) - 1 + (value >> places & 1)) >> places;
}

HELPER unsigned narrow_half(unsigned bits) {
  const unsigned size = bits & 0x7fffffffU;
  const int exponent = (int)(size >> 23) - 127;
  unsigned result = 0;
  if (exponent > 15) {
    result = size > 0xffU << 23 ? 0x7e00 : 0x7c00;
  } else if (exponent >= -14) {
    result = round_off(size - (112U << 23), 13);
  } else if (exponent >= -25) {
    result = round_off((size & 0x7fffffU) | 0x800000U, -1 - exponent);
  }
  return (bits >> 31) << 15 | result;
}

HELPER Bits widen(int format, int bytes, Bits stored) {
  switch (format) {
    case kSignedInteger:
      return (Bits)with_sign(stored, bytes);
    case kBinary16:
      return widen_half((unsigned)stored);
    case kBrainFloat:
      return stored << 16;
    default:
      return stored;
  }
}

HELPER Bits narrow(int format, Bits value) {
  if (format == kBrainFloat) {
    return (value & 0x7fffffffU) > 0xffU << 23 ? 0x7fc0 : round_off((unsigned)value, 16);
  }
  return format == kBinary16 ? narrow_half((unsigned)value) : value;
}

HELPER Bits combine(int format, int operation, Bits left, Bits right) {
  if (format >= kBinary16) {
    return format == kBinary64 ? combine_doubles(operation, left, right)
                               : combine_floats(operation, left, right);
  }
  const int is_less = format == kSignedInteger ? (long)left < (long)right : left < right;
  switch (operation) {
    case kAdd:
      return left + right;
    case kMultiply:
      return left * right;
    case kGreater:
      return is_less ? right : left;
    case kLesser:
      return is_less ? left : right;
    case kBitAnd:
      return left & right;
    case kBitOr:
      return left | right;
    default:
      return left ^ right;
  }
}

// The wide type of uint8 has a sign.
HELPER Bits divide(int format, int wide_bytes, Bits value, int divisor) {
  if (format >= kBinary16) {
    return format == kBinary64 ? divide_double(value, divisor) : divide_float(value, divisor);
  }
  return format == kSignedInteger || wide_bytes == 4
             ? (Bits)(with_sign(value, wide_bytes) / divisor)
             : value / (Bits)divisor;
}

HELPER Bits load(const GLOBAL char* data, int bytes, unsigned long i) {
  switch (bytes) {
    case 1:
      return ((const GLOBAL unsigned char*)data)[i];
    case 2:
      return ((const GLOBAL unsigned short*)data)[i];
    case 4:
      return ((const GLOBAL unsigned*)data)[i];
    default:
      return ((const GLOBAL Bits*)data)[i];
  }
}

HELPER void store(GLOBAL char* data, int bytes, unsigned long i, Bits value) {
  switch (bytes) {
    case 1:
      ((GLOBAL unsigned char*)data)[i] = (unsigned char)value;
      break;
    case 2:
      ((GLOBAL unsigned short*)data)[i] = (unsigned short)value;
      break;
    case 4:
      ((GLOBAL unsigned*)data)[i] = (unsigned)value;
      break;
    default:
      ((GLOBAL Bits*)data)[i] = value;
  }
}

#ifndef ONLY_ARITHMETIC
typedef const GLOBAL char* Input;

KERNEL void plait_reduce(Input s0, Input s1, Input s2, Input s3, Input s4, Input s5, Input s6,
                         Input s7, GLOBAL char* target, struct Formula f) {
  const unsigned long first = THREAD * f.run;
  for (unsigned long i = first; i < first + f.run && i < f.count; ++i) {
    Bits total = 0;
    for (int s = 0; s < f.sources; ++s) {
      const unsigned is_wide = f.wide >> s & 1;
      // A GPU would have to keep an array of these in its memory.
#define PICK(a, b) (s & 1 ? s##b + f.offsets[b] : s##a + f.offsets[a])
      const Input data =
          s & 4 ? (s & 2 ? PICK(6, 7) : PICK(4, 5)) : (s & 2 ? PICK(2, 3) : PICK(0, 1));
      Bits value = load(data, is_wide ? f.wide_bytes : f.bytes, i);
      value = is_wide ? value : widen(f.format, f.bytes, value);
      value = f.scaled >> s & 1 ? combine(f.format, kMultiply, value, f.factor) : value;
      total = s == 0 ? value : combine(f.format, f.operation, total, value);
    }
    total = f.divisor == 1 ? total : divide(f.format, f.wide_bytes, total, f.divisor);
    const unsigned is_wide = f.wide >> kTargetBuffer & 1;
    store(target + f.offsets[kTargetBuffer], is_wide ? f.wide_bytes : f.bytes, i,
          is_wide ? total : narrow(f.format, total));
  }
}
#endif
// NOLINTEND(modernize-*)
