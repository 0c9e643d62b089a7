// How a one-sided call takes effect on memory.
#pragma once

#include <atomic>
#include <cstring>

#include "comm/device/staging.h"
#include "comm/window/board.h"

namespace plait::comm {

/// Orders this thread's earlier loads and stores before its later ones.
inline void fence_memory() {
#if defined(__SANITIZE_THREAD__)  // It has no fences, and sees no other process anyway.
  std::atomic_signal_fence(std::memory_order_seq_cst);
#else
  std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
}

/// Done on return. `staging` is needed only if either side is on a device.
[[gnu::always_inline]] inline void carry(const Source& from, const Target& to, size_t bytes,
                                         Staging* staging) {
  if (bytes == 0 || from.data == to.data) {
    return;
  }
  if (staging != nullptr && (from.on_device || to.on_device)) {
    staging->copy(from, to, bytes);
    staging->finish();
  } else {
    std::memmove(to.data, from.data, bytes);
  }
}

/// Carries out a write or a get of `source` on the buffer `data`, which is on the device of
/// `staging`, if that is not null.
[[gnu::always_inline]] inline void apply(const Access& access, std::byte* data, Board& board,
                                         int source, Staging* staging) {
  const bool on_device = staging != nullptr;
  std::byte* const place = data + access.offset;
  if (access.kind == Access::Kind::kGet) {
    carry({.data = place, .on_device = on_device},
          {.data = static_cast<std::byte*>(access.output), .on_device = access.on_device},
          access.bytes, staging);
  } else if (access.kind != Access::Kind::kPutValue) {
    carry({.data = static_cast<const std::byte*>(access.input), .on_device = access.on_device},
          {.data = place, .on_device = on_device}, access.bytes, staging);
  } else if (!on_device && reinterpret_cast<uintptr_t>(place) % sizeof access.value == 0) {
    std::atomic_ref(*reinterpret_cast<uint64_t*>(place))
        .store(access.value, std::memory_order_release);
  } else {
    carry({reinterpret_cast<const std::byte*>(&access.value)},
          {.data = place, .on_device = on_device}, sizeof access.value, staging);
  }
  if (access.counter != kNoSignal) {
    const uint64_t amount = access.kind == Access::Kind::kSignal ? access.value : 1;
    board.counter(source, access.counter).fetch_add(amount, std::memory_order_release);
  }
}

/// Likewise for a mapped peer. False if that has freed the window, which may have emptied what a
/// get was reading.
[[gnu::always_inline]] inline bool apply_if_open(const Access& access, std::byte* data,
                                                 Board& board, int source, Staging* staging) {
  if (board.is_open.load(std::memory_order_acquire) == 0) {
    return false;
  }
  apply(access, data, board, source, staging);
  if (access.kind != Access::Kind::kGet) {
    return true;
  }
  fence_memory();
  return board.is_open != 0;
}

}  // namespace plait::comm
