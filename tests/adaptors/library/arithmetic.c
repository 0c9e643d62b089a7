#include <stdint.h>

#include "adaptors/library/clique.h"

size_t width_of(Type type) {
  static const size_t kWidths[] = {0, 1, 1, 2, 4, 4, 8, 8, 2, 2, 4, 8};
  return kWidths[type];
}

typedef union {
  uint32_t bits;
  float value;
} Single;

static float from_brain(uint16_t half) { return (Single){(uint32_t)half << 16}.value; }

static uint16_t to_brain(float value) {
  const uint32_t bits = (Single){.value = value}.bits;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static int64_t limited(int64_t value, int64_t least, int64_t most) {
  return !kMake.saturates ? value : value < least ? least : value > most ? most : value;
}

// NOLINTBEGIN(bugprone-macro-parentheses,bugprone-signed-char-misuse): of types.
#define FOLD(Stored, Wide, load, store)                              \
  for (size_t index = 0; index < call.count; ++index) {              \
    const Stored a = ((Stored*)result)[index];                       \
    const Stored b = ((const Stored*)other)[index];                  \
    const int is_less = load(a) < load(b);                           \
    const Wide x = load(a), y = load(b);                             \
    const Wide value = call.reduction == kSum                ? x + y \
                       : call.reduction == kProduct          ? x * y \
                       : is_less == (call.reduction == kMin) ? x     \
                                                             : y;    \
    ((Stored*)result)[index] = (Stored)(store);                      \
  }                                                                  \
  return

void fold(Call call, void* result, const void* other) {
  switch (call.type) {
    case kI8:
      FOLD(int8_t, int64_t, , limited(value, INT8_MIN, INT8_MAX));
    case kU8:
      FOLD(uint8_t, int64_t, , limited(value, 0, UINT8_MAX));
    case kI16:
      FOLD(int16_t, int64_t, , limited(value, INT16_MIN, INT16_MAX));
    case kI32:
      FOLD(int32_t, uint64_t, , value);
    case kU32:
      FOLD(uint32_t, uint64_t, , value);
    case kI64:
      FOLD(int64_t, uint64_t, , value);
    case kU64:
      FOLD(uint64_t, uint64_t, , value);
    case kF16:
      FOLD(_Float16, float, , value);
    case kBf16:
      FOLD(uint16_t, float, from_brain, to_brain(value));
    case kF32:
      FOLD(float, float, , value);
    default:
      FOLD(double, double, , value);
  }
}
// NOLINTEND(bugprone-macro-parentheses,bugprone-signed-char-misuse)
