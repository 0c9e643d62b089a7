#include "comm/measure/pattern.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace plait::comm {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kPeriod = 8191;

/// SplitMix64's finaliser.
uint64_t noise(int rank, size_t index) {
  uint64_t bits = (static_cast<uint64_t>(rank) * kPeriod + index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

bool is_signed(DataType type) {
  return type == DataType::kInt8 || type == DataType::kInt16 || type == DataType::kInt32 ||
         type == DataType::kInt64 || is_floating(type);
}

/// Rounds to nearest even. `value` is zero or in the normal range.
uint64_t half_bits(double value, int fraction_bits, int bias) {
  int exponent = 0;
  const double fraction = std::frexp(std::fabs(value), &exponent);
  const auto digits =
      static_cast<uint64_t>(std::nearbyint(std::ldexp(fraction, fraction_bits + 1)));
  // The leading digit adds one to the exponent.
  const uint64_t magnitude = (static_cast<uint64_t>(exponent + bias - 2) << fraction_bits) + digits;
  return (value < 0 ? 0x8000 : 0) | (value == 0 ? 0 : magnitude);
}

/// The element that holds `whole / divisor`, in the low bytes.
uint64_t encode(DataType type, int64_t whole, int divisor = 1) {
  const float quotient = static_cast<float>(whole) / static_cast<float>(divisor);
  switch (type) {
    case DataType::kFloat16:
      return half_bits(quotient, 10, 15);
    case DataType::kBFloat16:
      return half_bits(quotient, 7, 127);
    case DataType::kFloat32:
      return std::bit_cast<uint32_t>(quotient);
    case DataType::kFloat64:
      return std::bit_cast<uint64_t>(static_cast<double>(whole) / divisor);
    case DataType::kBool:
      return whole / divisor == 0 ? 0 : 1;
    default:
      return whole / divisor;
  }
}

/// What `rank` gives to a reduction: a whole number that the type holds exactly.
int64_t operand(const Call& call, int rank, int ranks, size_t index, bool is_gentle) {
  const uint64_t random = noise(rank, index);
  const size_t bits = 8 * size_of(call.type);
  if (call.type == DataType::kBool) {
    // Few ranks stray from the value that changes nothing, or every result would be the same.
    const bool all = call.reduction == Reduction::kProduct || call.reduction == Reduction::kMin ||
                     call.reduction == Reduction::kAnd || call.reduction == Reduction::kAverage;
    return (random % (ranks + 1) == 0) == all ? 0 : 1;
  }
  const auto bit = static_cast<int64_t>(uint64_t{1} << random % bits);
  const int64_t sign = is_signed(call.type) && random >> 63 != 0 ? -1 : 1;
  // Integers take their whole range, which shows a wrong sign and a sum that does not wrap.
  if (!is_floating(call.type) && call.reduction <= Reduction::kMin &&
      call.reduction != Reduction::kProduct) {
    return is_signed(call.type) ? static_cast<int64_t>(random) >> (64 - bits)
                                : static_cast<int64_t>(random >> (64 - bits));
  }
  switch (call.reduction) {
    case Reduction::kAnd:
      return ~bit;
    case Reduction::kOr:
      return bit;
    case Reduction::kXor:
      return static_cast<int64_t>(random);
    case Reduction::kProduct:  // Only two ranks at a time make it grow.
      return sign * static_cast<int64_t>((index + rank) % ranks < 2 ? 1 + random % 11 : 1);
    default:
      if (is_gentle && bits == 16 && is_floating(call.type)) {
        return sign * static_cast<int64_t>(1 + random % std::max(1, 255 / ranks));
      }
      return sign * static_cast<int64_t>(1 + random % (bits > 16 ? 2047 : 127));
  }
}

int64_t combine(const Call& call, int64_t left, int64_t right) {
  const auto [one, other] = std::pair<uint64_t, uint64_t>(left, right);
  const bool rises = is_signed(call.type) ? left < right : one < other;
  switch (call.reduction) {
    case Reduction::kProduct:
      return left * right;
    case Reduction::kMax:
      return rises ? right : left;
    case Reduction::kMin:
      return rises ? left : right;
    case Reduction::kAnd:
      return left & right;
    case Reduction::kOr:
      return left | right;
    case Reduction::kXor:
      return left ^ right;
    default:
      return static_cast<int64_t>(one + other);
  }
}

}  // namespace

template <class Bits>
Pattern::Pattern(DataType type, size_t count, const Bits& bits_at)
    : width_(size_of(type)), period_(std::min(count, kPeriod) * width_) {
  for (size_t index = 0; index * width_ < period_.size(); ++index) {
    const uint64_t bits = bits_at(index);
    std::memcpy(&period_[index * width_], &bits, width_);
  }
}

Pattern Pattern::input(const Call& call, int rank, int ranks, size_t count, bool is_gentle) {
  return {call.type, count, [&](size_t index) {
            if (reduces(call.collective)) {
              return encode(call.type, operand(call, rank, ranks, index, is_gentle));
            }
            return noise(rank, index) >> (call.type == DataType::kBool ? 63 : 0);
          }};
}

Pattern Pattern::result(const Call& call, int ranks, size_t count, bool is_gentle) {
  return {call.type, count, [&](size_t index) {
            int64_t whole = operand(call, 0, ranks, index, is_gentle);
            for (int rank = 1; rank < ranks; ++rank) {
              const double scale = call.reduction == Reduction::kScaledSum ? factor(rank) : 1;
              whole = combine(
                  call, whole,
                  static_cast<int64_t>(scale) * operand(call, rank, ranks, index, is_gentle));
            }
            return encode(call.type, whole, call.reduction == Reduction::kAverage ? ranks : 1);
          }};
}

void Pattern::write(std::byte* target, size_t count) const {
  for (size_t done = 0; done < count * width_; done += period_.size()) {
    std::memcpy(target + done, period_.data(), std::min(period_.size(), count * width_ - done));
  }
}

size_t Pattern::count_wrong(const std::byte* found, size_t first, size_t count) const {
  size_t wrong = 0;
  for (size_t done = 0, bytes = 0; done < count * width_; done += bytes) {
    const size_t phase = (first * width_ + done) % period_.size();
    bytes = std::min(period_.size() - phase, count * width_ - done);
    if (std::memcmp(found + done, &period_[phase], bytes) != 0) {
      for (size_t at = 0; at < bytes; at += width_) {
        wrong += std::memcmp(found + done + at, &period_[phase + at], width_) == 0 ? 0 : 1;
      }
    }
  }
  return wrong;
}

}  // namespace plait::comm
