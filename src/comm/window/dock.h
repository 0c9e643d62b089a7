// What a rank's ferries share.
#pragma once

#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <optional>

#include "comm/device/staging.h"
#include "comm/window/window.h"

namespace plait::comm {

/// A call that has yet to finish. A flush of all peers has one for each.
struct Parcel {
  Window* window = nullptr;
  Access access = {};
  std::shared_ptr<Request> request = {};
  size_t done = 0;                  ///< Bytes, or the signals of a wait.
  uint64_t ticket = 0;              ///< It is over once the peer has handled this many writes.
  std::exception_ptr refusal = {};  ///< Why it had no effect.
  uint64_t progress = 0;            ///< Any number that changes while it gets on,
  Clock::time_point since = {};     ///< and when that was first seen.
  std::optional<Window::Mark> mark = {};  ///< Once it is ready: the tenant's orders that go first.
};

struct Dock {
  Window* find(uint32_t number) const {
    const auto found = windows.find(number);
    return found == windows.end() ? nullptr : found->second;
  }

  std::map<uint32_t, Window*> windows;
  std::optional<Staging> staging;  ///< Once a window is on a device.
  std::deque<Parcel> finished;
};

/// The argument of `apply` for a buffer of `window`.
inline Staging* staging_for(const Window& window, Dock& dock) {
  return window.on_device() && dock.staging ? &*dock.staging : nullptr;
}

}  // namespace plait::comm
