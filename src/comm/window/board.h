#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "comm/window/access.h"

namespace plait::comm {

/// One rank's signals in one window: page-aligned, shared host memory that starts as zeros. This
/// header is followed by `kSignals` counters for each rank, which only that rank's calls raise.
struct alignas(128) Board {
  static constexpr size_t bytes_for(int ranks) {
    return sizeof(Board) + static_cast<size_t>(ranks) * kSignals * sizeof(uint64_t);
  }

  std::atomic<uint64_t>& counter(int source, int signal) {
    return reinterpret_cast<std::atomic<uint64_t>*>(this + 1)[source * kSignals + signal];
  }

  std::atomic<uint64_t> is_open;  ///< 1 until its rank frees the window.
};

}  // namespace plait::comm
