// Types and reductions as the C headers number them.
#pragma once

#include <optional>

#include "comm/call.h"
#include "plait/device_adaptor.h"

namespace plait::comm {

static_assert(PLAIT_BFLOAT16 == static_cast<int>(DataType::kBFloat16));
static_assert(PLAIT_SCALED_SUM == static_cast<int>(Reduction::kScaledSum));

/// Of a type with arithmetic.
constexpr plait_type_t number_of(DataType type) {
  const int index = static_cast<int>(type);
  return index <= PLAIT_BFLOAT16 ? index : index - PLAIT_BFLOAT16 - 1 + PLAIT_INT16;
}

constexpr int number_of(Reduction reduction) {
  const int index = static_cast<int>(reduction);
  return index <= PLAIT_SCALED_SUM ? index : index - PLAIT_SCALED_SUM - 1 + PLAIT_AND;
}

constexpr std::optional<DataType> type_numbered(plait_type_t number) {
  if (number >= PLAIT_INT8 && number <= PLAIT_BFLOAT16) {
    return static_cast<DataType>(number);
  }
  return number == PLAIT_INT16  ? DataType::kInt16
         : number == PLAIT_BOOL ? DataType::kBool
                                : std::optional<DataType>();
}

constexpr std::optional<Reduction> reduction_numbered(int64_t number) {
  if (number >= PLAIT_SUM && number <= PLAIT_SCALED_SUM) {
    return static_cast<Reduction>(number);
  }
  return number >= PLAIT_AND && number <= PLAIT_XOR
             ? static_cast<Reduction>(number - PLAIT_AND + PLAIT_SCALED_SUM + 1)
             : std::optional<Reduction>();
}

}  // namespace plait::comm
