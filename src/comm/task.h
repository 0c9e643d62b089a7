#pragma once

#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "comm/call.h"
#include "comm/method.h"

namespace plait::comm {

/// A run of elements in a buffer.
struct Portion {
  size_t offset = 0;
  size_t count = 0;

  bool operator==(const Portion&) const = default;
};

/// One rank's side of a call. A buffer "with parts" holds `count` elements for each rank. The input
/// and the output lie apart, or else in place: they are the same, or the smaller is this rank's
/// part of the larger. A buffer that only the root has is ignored elsewhere.
struct Task {
  Call call;
  const void* input = nullptr;
  void* output = nullptr;
  double factor = 1;  ///< This rank's, for Reduction::kScaledSum.
  int tag = 0;        ///< A receive takes the first send from its peer with the same tag.
  std::vector<Portion> sent = {};      ///< For all_to_allv: what goes to each rank,
  std::vector<Portion> received = {};  ///< and where each rank's data lands.
  std::optional<Method> method = {};   ///< Overrides the choice. Must be the same on every rank.
  bool on_device = false;  ///< Whether the buffers are memory of the communicator's device.

  static Task barrier() { return {}; }
  static Task send(const void* input, size_t count, DataType type, int peer, int tag = 0) {
    return {.call = {Collective::kSend, type, {}, peer, count}, .input = input, .tag = tag};
  }
  /// `peer` may be kAnyRank.
  static Task receive(void* output, size_t count, DataType type, int peer, int tag = 0) {
    return {.call = {Collective::kReceive, type, {}, peer, count}, .output = output, .tag = tag};
  }
  static Task broadcast(const void* input, void* output, size_t count, DataType type, int root) {
    return {{Collective::kBroadcast, type, {}, root, count}, input, output};
  }
  /// The root's output has parts.
  static Task gather(const void* input, void* output, size_t count, DataType type, int root) {
    return {{Collective::kGather, type, {}, root, count}, input, output};
  }
  /// The root's input has parts.
  static Task scatter(const void* input, void* output, size_t count, DataType type, int root) {
    return {{Collective::kScatter, type, {}, root, count}, input, output};
  }
  static Task reduce(const void* input, void* output, size_t count, DataType type,
                     Reduction reduction, int root) {
    return {{Collective::kReduce, type, reduction, root, count}, input, output};
  }
  static Task all_reduce(const void* input, void* output, size_t count, DataType type,
                         Reduction reduction) {
    return {{Collective::kAllReduce, type, reduction, 0, count}, input, output};
  }
  /// The output has parts.
  static Task all_gather(const void* input, void* output, size_t count, DataType type) {
    return {{Collective::kAllGather, type, {}, 0, count}, input, output};
  }
  /// The input has parts.
  static Task reduce_scatter(const void* input, void* output, size_t count, DataType type,
                             Reduction reduction) {
    return {{Collective::kReduceScatter, type, reduction, 0, count}, input, output};
  }
  /// Both have parts.
  static Task all_to_all(const void* input, void* output, size_t count, DataType type) {
    return {{Collective::kAllToAll, type, {}, 0, count}, input, output};
  }
  /// In place only if `sent` equals `received`.
  static Task all_to_allv(const void* input, std::vector<Portion> sent, void* output,
                          std::vector<Portion> received, DataType type) {
    return {.call = {.collective = Collective::kAllToAllV, .type = type},
            .input = input,
            .output = output,
            .sent = std::move(sent),
            .received = std::move(received)};
  }
};

/// How many times `count` elements a rank's buffers hold.
struct PartCounts {
  size_t input;
  size_t output;
};

constexpr PartCounts parts_of(const Call& call, int rank, int ranks) {
  const size_t all = ranks;
  const size_t at_root = rank == call.root ? 1 : 0;
  switch (call.collective) {
    case Collective::kBarrier:
      return {0, 0};
    case Collective::kBroadcast:
      return {at_root, 1};
    case Collective::kAllGather:
      return {1, all};
    case Collective::kAllReduce:
      return {1, 1};
    case Collective::kReduceScatter:
      return {all, 1};
    case Collective::kReduce:
      return {1, at_root};
    case Collective::kGather:
      return {1, at_root * all};
    case Collective::kScatter:
      return {at_root * all, 1};
    case Collective::kSend:
      return {1, 0};
    case Collective::kReceive:
      return {0, 1};
    default:
      return {all, all};
  }
}

/// Throws a UsageError unless `rank` of `ranks` can run `task`.
void check(const Task& task, int rank, int ranks);

}  // namespace plait::comm
