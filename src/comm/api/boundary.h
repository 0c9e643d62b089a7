// Where C meets C++: handles, checked arguments, and exceptions turned into statuses.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>

#include "base/error.h"
#include "comm/communicator.h"
#include "comm/device/staging.h"
#include "plait/device.h"
#include "plait/window.h"

struct plait_comm {
  std::unique_ptr<plait::comm::Communicator> communicator;
  bool has_device = communicator->device() != nullptr;
  std::atomic<void*> stream = PLAIT_NO_STREAM;
  /// Expires with this handle.
  const std::shared_ptr<const char> life = std::make_shared<const char>();

  bool has_stream() const { return has_device && stream != PLAIT_NO_STREAM; }
};

struct plait_device {
  std::shared_ptr<plait::comm::Device> device;
  std::mutex mutex = {};
  std::optional<plait::comm::Staging> staging = {};
};

namespace plait::comm::api {

/// Makes the exception being handled this thread's last error.
plait_status_t note_current_exception() noexcept;

template <class Action>
plait_status_t status_of(const Action& action) noexcept {
  try {
    action();
    return PLAIT_SUCCESS;
  } catch (...) {
    return note_current_exception();
  }
}

[[noreturn]] void refuse_null(std::string_view operation, std::string_view argument);

template <class T>
T& pointee(T* pointer, std::string_view operation, std::string_view argument) {
  if (pointer == nullptr) [[unlikely]] {
    refuse_null(operation, argument);
  }
  return *pointer;
}

/// Where a new handle goes. It is left null by any later failure.
template <class T>
T*& cleared(T** handle, std::string_view operation, std::string_view argument) {
  return pointee(handle, operation, argument) = nullptr;
}

inline Communicator& communicator_of(plait_comm_t comm, std::string_view operation) {
  return *pointee(comm, operation, "comm").communicator;
}

/// What a plait_window_t stands for.
struct WindowHandle {
  std::shared_ptr<Window> window;
  plait_comm* comm = nullptr;  ///< Dangling once `life` has expired.
  std::weak_ptr<const char> life = {};
  bool has_device = false;
};

/// Throws a UsageError for one that was freed, or never made.
const WindowHandle& window_of(plait_window_t window, std::string_view operation);

}  // namespace plait::comm::api
