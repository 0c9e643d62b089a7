// The windows of the C API.
#include "plait/window.h"

#include <array>
#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include "comm/api/boundary.h"
#include "comm/api/open_group.h"
#include "comm/vendor/library.h"

namespace plait::comm::api {
namespace {

/// A handle is a count of all windows so far, and below that the number of a slot. Slots last for
/// ever, so any handle can be checked without a lock.
class WindowSlots {
 public:
  static constexpr size_t kSlots = 1 << 16;

  static WindowSlots& all() {
    static auto* const slots = new WindowSlots;
    return *slots;
  }

  plait_window_t add(WindowHandle handle) {
    const std::scoped_lock lock(mutex_);
    if (free_.empty()) {
      require(used_ < kSlots, "window", "This process has ", kSlots,
              " windows, which is its limit. Free some.");
      free_.push_back(used_++);
    }
    const size_t index = free_.back();
    if (slots_[index] == nullptr) {
      slots_[index] = new Slot;
    }
    free_.pop_back();
    Slot& slot = *slots_[index];
    slot.handle = std::move(handle);
    return slot.name = ++made_ * kSlots + index;
  }

  static const WindowHandle* find(plait_window_t window) {
    const Slot* const slot = slots_[window % kSlots];
    return slot != nullptr && window != 0 && slot->name == window ? &slot->handle : nullptr;
  }

  /// Empty if there is no such window.
  WindowHandle take(plait_window_t window) {
    const std::scoped_lock lock(mutex_);
    if (find(window) == nullptr) {
      return {};
    }
    free_.push_back(window % kSlots);
    Slot& slot = *slots_[window % kSlots];
    slot.name = 0;
    return std::exchange(slot.handle, {});
  }

 private:
  struct Slot {
    std::atomic<plait_window_t> name = 0;
    WindowHandle handle;
  };

  static inline std::array<std::atomic<Slot*>, kSlots> slots_ = {};
  std::mutex mutex_;
  std::vector<size_t> free_;
  size_t used_ = 0;
  uint64_t made_ = 0;
};

[[noreturn, gnu::cold]] void refuse_window(std::string_view operation, plait_window_t window) {
  fail<UsageError>(operation, "Window ", window, " was freed, or never opened.");
}

plait_window_t name_window(plait_comm& comm, std::shared_ptr<Window> window) {
  return WindowSlots::all().add({std::move(window), &comm, comm.life, comm.has_device});
}

[[gnu::noinline]] void start_access(const WindowHandle& handle, Access access,
                                    plait_request_t* request) {
  require(!handle.life.expired(), access.name(), "The window's communicator was destroyed.");
  access.on_device = access.keeps_turn = handle.has_device;
  if (request == nullptr && !handle.comm->has_stream()) {
    return handle.window->run(access);
  }
  Batch batch;
  batch.add(*handle.comm, *handle.window, access);
  std::move(batch).start(request);
}

[[gnu::noinline]] plait_status_t run_access(plait_window_t window, const Access& access,
                                            plait_request_t* request, int signal) noexcept {
  return status_of([&] {
    if (request != nullptr) {
      *request = nullptr;
    }
    if (OpenGroup::of_this_thread() != nullptr) {
      require_no_group(access.name());
    }
    if (signal < 0 || signal >= PLAIT_SIGNALS) {
      refuse_signal(access.kind == Access::Kind::kPut ? "put_signal" : access.name(), signal);
    }
    const WindowHandle* const handle = WindowSlots::find(window);
    if (handle == nullptr) {
      refuse_window(access.name(), window);
    }
    request == nullptr && !handle->has_device ? handle->window->run(access)
                                              : start_access(*handle, access, request);
  });
}

/// `describe` gives the access. `signal` is the one that the caller named, if any.
template <class Describe>
[[gnu::always_inline]] inline plait_status_t submit_access(plait_window_t window,
                                                           const Describe& describe,
                                                           plait_request_t* request,
                                                           int signal = 0) noexcept {
  const WindowHandle* const handle = WindowSlots::find(window);
  const bool is_plain = handle != nullptr && !handle->has_device && request == nullptr &&
                        signal >= 0 && signal < PLAIT_SIGNALS &&
                        OpenGroup::of_this_thread() == nullptr;
  return is_plain && handle->window->try_at_once(describe())
             ? PLAIT_SUCCESS
             : run_access(window, describe(), request, signal);
}

}  // namespace

const WindowHandle& window_of(plait_window_t window, std::string_view operation) {
  const WindowHandle* const handle = WindowSlots::find(window);
  if (handle == nullptr) {
    refuse_window(operation, window);
  }
  return *handle;
}

}  // namespace plait::comm::api

using namespace plait::comm::api;
using plait::comm::Access;

static_assert(PLAIT_ALL_PEERS == plait::comm::kAnyRank);
static_assert(PLAIT_SIGNALS == plait::comm::kUserSignals);

plait_status_t plait_window_alloc(plait_comm_t comm, size_t bytes, void** memory,
                                  plait_window_t* window) {
  return status_of([&] {
    plait_window_t& name = pointee(window, "window_alloc", "window") = 0;
    void*& data = cleared(memory, "window_alloc", "memory");
    require_no_group("window_alloc");
    plait::comm::Communicator& communicator = communicator_of(comm, "window_alloc");
    const auto opened = communicator.open_window(bytes, comm->has_device);
    name = name_window(*comm, opened);
    data = opened->data();
  });
}

plait_status_t plait_window_register(plait_comm_t comm, void* memory, size_t bytes,
                                     plait_window_t* window) {
  return status_of([&] {
    plait_window_t& name = pointee(window, "window_register", "window") = 0;
    require_no_group("window_register");
    plait::comm::Communicator& communicator = communicator_of(comm, "window_register");
    name = name_window(*comm, communicator.register_window(memory, bytes, comm->has_device));
  });
}

plait_status_t plait_window_free(plait_window_t window) {
  return status_of([&] {
    if (window != 0 && !WindowSlots::all().take(window).window) {
      refuse_window("window_free", window);
    }
  });
}

plait_status_t plait_window_peer(plait_window_t window, int peer, void** memory) {
  return status_of([&] {
    void*& data = cleared(memory, "window_peer", "memory");
    const plait::comm::Window& own = *window_of(window, "window_peer").window;
    own.check_peer("window_peer", peer);
    data = own.data_of(peer);
  });
}

plait_status_t plait_window_native(plait_window_t window, void** communicator, void** handle) {
  return status_of([&] {
    void*& own_communicator = cleared(communicator, "window_native", "communicator");
    void*& own_handle = cleared(handle, "window_native", "handle");
    if (const auto* const made = window_of(window, "window_native").window->in_library()) {
      own_communicator = made->communicator;
      own_handle = made->handle;
    }
  });
}

plait_status_t plait_put(const void* input, size_t bytes, plait_window_t window, int peer,
                         size_t offset, plait_request_t* request) {
  return submit_access(window, [=] { return Access::put(input, bytes, peer, offset); }, request);
}

plait_status_t plait_get(void* output, size_t bytes, plait_window_t window, int peer, size_t offset,
                         plait_request_t* request) {
  return submit_access(window, [=] { return Access::get(output, bytes, peer, offset); }, request);
}

plait_status_t plait_put_value(uint64_t value, plait_window_t window, int peer, size_t offset,
                               plait_request_t* request) {
  return submit_access(window, [=] { return Access::put_value(value, peer, offset); }, request);
}

plait_status_t plait_signal(plait_window_t window, int peer, int signal, plait_request_t* request) {
  return submit_access(window, [=] { return Access::signal(peer, signal); }, request, signal);
}

plait_status_t plait_put_signal(const void* input, size_t bytes, plait_window_t window, int peer,
                                size_t offset, int signal, plait_request_t* request) {
  return submit_access(
      window, [=] { return Access::put(input, bytes, peer, offset, signal); }, request, signal);
}

plait_status_t plait_wait_signal(plait_window_t window, int peer, int signal, uint64_t count,
                                 plait_request_t* request) {
  return submit_access(window, [=] { return Access::wait(peer, signal, count); }, request, signal);
}

plait_status_t plait_flush(plait_window_t window, int peer, plait_request_t* request) {
  return submit_access(window, [=] { return Access::flush(peer); }, request);
}
