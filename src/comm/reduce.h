#pragma once

#include <cstddef>
#include <cstring>
#include <span>

#include "comm/call.h"

namespace plait::comm {

/// A wide run holds elements in the type in which they accumulate.
struct Source {
  const std::byte* data = nullptr;
  bool wide = false;
  bool scaled = false;     ///< Multiplied by the factor as it is read.
  bool on_device = false;  ///< Only Staging takes such runs.
};

struct Target {
  std::byte* data = nullptr;
  bool wide = false;
  bool streamed = false;  ///< Too far from its next use to be worth a place in the caches.
  bool on_device = false;
};

struct Operands {
  std::span<const Source> sources;
  std::span<const Target> targets;
  size_t count = 0;
  double factor = 1;
  int divisor = 1;  ///< Of the result, for an average.
};

/// Combines `count` elements of each source, in the order given, into every target. Half types
/// accumulate in fp32; integers wrap; min and max keep NaN. A target may be one of the sources.
struct Reducer {
  void (*reduce)(const Operands&) = nullptr;  ///< Null where the type has no such reduction.
  size_t wide_bytes = 0;
};

const Reducer& reducer_for(DataType type, Reduction reduction);

void stream_bytes(const std::byte* source, std::byte* target, size_t bytes);

/// Copies bytes that do not overlap, unless onto themselves.
inline void copy_bytes(const std::byte* source, const Target& target, size_t bytes) {
  if (source != target.data && bytes > 0) {
    target.streamed ? stream_bytes(source, target.data, bytes)
                    : void(std::memcpy(target.data, source, bytes));
  }
}

/// Whether a call that writes `bytes` apart from its input should stream them.
bool is_worth_streaming(size_t bytes);

}  // namespace plait::comm
