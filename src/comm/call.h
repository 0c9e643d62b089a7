#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <ostream>
#include <string_view>

namespace plait::comm {

/// The first ten are numbered as in NCCL.
enum class DataType : uint8_t {
  kInt8,
  kUInt8,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat16,
  kFloat32,
  kFloat64,
  kBFloat16,
  kInt16,
  kBool,
  // These can be moved but not reduced. They have names so that ranks can disagree about them.
  kUInt16,
  kFloat8E4M3Fn,
  kFloat8E5M2,
  kFloat8E4M3Fnuz,
  kFloat8E5M2Fnuz,
  kFloat8E8M0Fnu,
  kFloat4E2M1FnPair,
  kOpaque,  ///< The bytes of any other type.
};

/// The first five are numbered as in NCCL.
enum class Reduction : uint8_t {
  kSum,
  kProduct,
  kMax,
  kMin,
  kAverage,    ///< Of integers, rounded towards zero.
  kScaledSum,  ///< Each rank's values are first multiplied by that rank's own factor.
  kAnd,
  kOr,
  kXor,
};

enum class Collective : uint8_t {
  kBarrier,
  kBroadcast,
  kAllGather,
  kAllReduce,
  kReduceScatter,
  kReduce,
  kGather,
  kScatter,
  kAllToAll,
  kAllToAllV,
  kSend,
  kReceive,
};

/// Those with arithmetic, and all.
inline constexpr int kDataTypes = static_cast<int>(DataType::kBool) + 1;
inline constexpr int kMovedTypes = static_cast<int>(DataType::kOpaque) + 1;
inline constexpr int kReductions = static_cast<int>(Reduction::kXor) + 1;
inline constexpr int kCollectives = static_cast<int>(Collective::kReceive) + 1;

/// As the peer of a receive: whichever rank sends first.
inline constexpr int kAnyRank = -1;

inline constexpr std::array<uint8_t, kMovedTypes> kTypeBytes = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2,
                                                                2, 1, 2, 1, 1, 1, 1, 1, 1, 1};
constexpr size_t size_of(DataType type) { return kTypeBytes[static_cast<size_t>(type)]; }

constexpr bool is_floating(DataType type) {
  return type >= DataType::kFloat16 && type <= DataType::kBFloat16;
}

constexpr bool reduces(Collective collective) {
  return collective >= Collective::kAllReduce && collective <= Collective::kReduce;
}

constexpr bool has_root(Collective collective) {
  return collective == Collective::kBroadcast ||
         (collective >= Collective::kReduce && collective <= Collective::kScatter);
}

constexpr bool is_outgoing(Collective collective) { return collective == Collective::kSend; }
constexpr bool is_point_to_point(Collective collective) { return collective >= Collective::kSend; }

std::string_view name_of(DataType type);
std::string_view name_of(Reduction reduction);
std::string_view name_of(Collective collective);

/// Everything that the ranks of one collective must agree on.
struct Call {
  Collective collective = Collective::kBarrier;
  DataType type = DataType::kUInt8;
  Reduction reduction = Reduction::kSum;
  int32_t root = 0;    ///< For a send or a receive, the peer.
  uint64_t count = 0;  ///< Elements in the buffer, or in each rank's part if it has parts.

  bool operator==(const Call&) const = default;
  /// Of `count` elements.
  size_t bytes() const { return count * size_of(type); }
  /// Whether the three enumerations are in range, which a call from the wire need not be.
  bool is_valid() const {
    return static_cast<int>(collective) < kCollectives && static_cast<int>(type) < kMovedTypes &&
           static_cast<int>(reduction) < kReductions;
  }
};

/// Prints, for example, "all_reduce(8 x float32, sum)".
std::ostream& operator<<(std::ostream& out, const Call& call);

}  // namespace plait::comm
