// Turns a plait_reduce_t into the arguments of the kernel.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <optional>

#include "base/error.h"
#include "comm/device/formula.h"
#include "comm/numbering.h"
#include "comm/reduce.h"

namespace plait::comm {

static_assert(kTargetBuffer == PLAIT_MOST_SOURCES);
inline constexpr const char* kKernelName = "plait_reduce";

/// Without operands. Nothing if the type has no such reduction.
inline std::optional<Formula> formula_for(plait_type_t type_number, int reduction_number) {
  static constexpr std::array<int, kDataTypes> kFormats = {
      kSignedInteger, kUnsignedInteger, kSignedInteger, kUnsignedInteger,
      kSignedInteger, kUnsignedInteger, kBinary16,      kBinary32,
      kBinary64,      kBrainFloat,      kSignedInteger, kUnsignedInteger};
  static constexpr std::array<int, kReductions> kOnNumbers = {
      kAdd, kMultiply, kGreater, kLesser, kAdd, kAdd, kBitAnd, kBitOr, kBitXor};
  const auto type = type_numbered(type_number);
  const auto reduction = reduction_numbered(reduction_number);
  if (!type || !reduction || reducer_for(*type, *reduction).reduce == nullptr) {
    return std::nullopt;
  }
  Formula formula = {};
  formula.format = kFormats.at(static_cast<size_t>(*type));
  formula.operation = kOnNumbers.at(static_cast<size_t>(*reduction));
  if (*type == DataType::kBool && formula.operation < kBitAnd) {
    formula.operation =
        formula.operation == kAdd || formula.operation == kGreater ? kBitOr : kBitAnd;
  }
  formula.bytes = static_cast<int>(size_of(*type));
  formula.wide_bytes = static_cast<int>(reducer_for(*type, *reduction).wide_bytes);
  formula.run = 1;
  formula.divisor = 1;
  return formula;
}

struct Launch {
  /// Of no elements: it makes a runtime load the kernel.
  Launch() = default;

  explicit Launch(const plait_reduce_t& work) {
    const auto known = formula_for(work.type, work.reduction);
    require(known && work.source_count >= 1 && work.source_count <= PLAIT_MOST_SOURCES, "reduce",
            "There is no reduction ", work.reduction, " of type ", work.type, " from ",
            work.source_count, " sources. Ask can_reduce first.");
    formula = *known;
    formula.count = work.count;
    formula.sources = work.source_count;
    if (formula.wide_bytes != formula.bytes) {
      formula.wide = work.wide_sources | (work.is_target_wide != 0 ? 1U << kTargetBuffer : 0);
    }
    if (work.reduction == PLAIT_AVERAGE) {
      formula.divisor = work.divisor;
    } else if (work.reduction == PLAIT_SCALED_SUM) {
      formula.scaled = work.scaled;
      formula.factor = bits_of(work.factor);
    }
    for (int i = 0; i < kBuffers; ++i) {
      buffers.at(i) = i < work.source_count ? work.sources[i] : work.target;
    }
  }

  size_t bytes_of(int buffer) const {
    const int used = buffer < formula.sources ? buffer : kTargetBuffer;
    return formula.count * ((formula.wide >> used & 1) != 0 ? formula.wide_bytes : formula.bytes);
  }

  Formula formula = {};
  std::array<const void*, kBuffers> buffers = {};  ///< The target stands in for unused sources.

 private:
  uint64_t bits_of(double factor) const {
    if (formula.format < kBinary16) {
      return static_cast<int64_t>(factor);
    }
    return formula.format == kBinary64 ? std::bit_cast<uint64_t>(factor)
                                       : std::bit_cast<uint32_t>(static_cast<float>(factor));
  }
};

}  // namespace plait::comm
