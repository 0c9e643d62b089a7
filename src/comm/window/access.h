#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "base/error.h"
#include "comm/call.h"

namespace plait::comm {

/// Of each window and peer. Those above the users' are Plait's own.
inline constexpr int kUserSignals = 64;
inline constexpr int kSignals = 288;
inline constexpr int kNoSignal = -1;

[[noreturn, gnu::cold]] inline void refuse_signal(std::string_view operation, int signal) {
  fail<UsageError>(operation, "There is no signal ", signal, ". Use one from 0 to ",
                   kUserSignals - 1, '.');
}

/// One one-sided call, with the meaning that plait/window.h gives it.
struct Access {
  enum class Kind : uint8_t { kPut, kPutValue, kSignal, kGet, kWait, kFlush };

  Kind kind = Kind::kFlush;
  int peer = 0;
  size_t offset = 0;
  size_t bytes = 0;
  const void* input = nullptr;
  void* output = nullptr;
  uint64_t value = 0;  ///< What is stored or added, or the count that is awaited.
  int counter = kNoSignal;
  bool on_device = false;  ///< Whether `input` or `output` is memory of the window's device.
  /// Whether it waits for such earlier calls to its peer that are not ready. A kernel's must not,
  /// since they may be waiting for that kernel.
  bool keeps_turn = false;
  bool by_tenant = false;  ///< Other calls follow what the window's tenant has queued.

  static Access put(const void* input, size_t bytes, int peer, size_t offset,
                    int signal = kNoSignal) {
    return {Kind::kPut, peer, offset, bytes, input, nullptr, 0, signal};
  }
  static Access put_value(uint64_t value, int peer, size_t offset) {
    return {Kind::kPutValue, peer, offset, sizeof value, nullptr, nullptr, value};
  }
  static Access signal(int peer, int signal, uint64_t amount = 1) {
    return {.kind = Kind::kSignal, .peer = peer, .value = amount, .counter = signal};
  }
  static Access get(void* output, size_t bytes, int peer, size_t offset) {
    return {Kind::kGet, peer, offset, bytes, nullptr, output};
  }
  static Access wait(int peer, int signal, uint64_t count) {
    return {.kind = Kind::kWait, .peer = peer, .value = count, .counter = signal};
  }
  /// `peer` may be kAnyRank, for all.
  static Access flush(int peer) { return {.kind = Kind::kFlush, .peer = peer}; }

  bool writes() const { return kind <= Kind::kSignal; }
  std::string_view name() const {
    constexpr std::array kNames = {"put", "put_value", "signal", "get", "wait_signal", "flush"};
    return kind == Kind::kPut && counter != kNoSignal ? "put_signal"
                                                      : kNames[static_cast<size_t>(kind)];
  }
};

}  // namespace plait::comm
