#pragma once

#include <array>
#include <cstdint>
#include <cstring>

#include "comm/call.h"

namespace plait::comm {

/// How an element's bits are used. An integer has no fraction.
struct Encoding {
  size_t bytes;
  int fraction;

  Encoding(DataType type, size_t size)
      : bytes(size),
        fraction(!is_floating(type)           ? 0
                 : size != 2                  ? (size == 4 ? 23 : 52)
                 : type == DataType::kFloat16 ? 10
                                              : 7) {}

  uint64_t sign() const { return uint64_t{1} << (8 * bytes - 1); }
  uint64_t infinity() const { return (sign() - 1) >> fraction << fraction; }
  bool is_nan(uint64_t bits) const { return fraction > 0 && (bits & (sign() - 1)) > infinity(); }
  uint64_t read(const std::byte* element) const {
    uint64_t bits = 0;
    std::memcpy(&bits, element, bytes);
    return bits;
  }

  /// Turns random bits into one of five kinds of value: any, an extreme, a subnormal or small one,
  /// one near 1, and one in the range of float16 that may lie halfway between two.
  uint64_t shape(uint64_t bits, uint64_t choice, size_t kind) const {
    const uint64_t one = infinity() >> 1 >> fraction << fraction;
    const uint64_t without_exponent = bits & (sign() | ((uint64_t{1} << fraction) - 1));
    const std::array<uint64_t, 6> extremes = {0, 1, one, infinity() - 1, infinity(), sign() - 1};
    if (kind == 1) {
      return extremes.at(choice % extremes.size()) | (bits & sign());
    }
    if (kind == 0 || fraction == 0) {
      return kind == 2 ? bits % 7 - 3 : bits;
    }
    if (kind == 4 && bytes > 2) {
      const uint64_t zeros = choice / 44 % fraction;
      return without_exponent >> zeros << zeros | (one + ((choice % 44 - 27) << fraction));
    }
    return without_exponent | ((kind == 2 ? 0 : one) + (choice % 3 << fraction));
  }
};

}  // namespace plait::comm
