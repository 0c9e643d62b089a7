#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include "base/origin.h"
#include "comm/device/device.h"
#include "comm/request.h"
#include "comm/schedule/schedule.h"
#include "comm/window/effect.h"

namespace plait::comm {

class Porter;
struct LibraryWindow;

/// What opening a window gives a rank.
struct WindowParts {
  /// Null for a peer that only messages reach. If one rank maps another, that one maps it too.
  struct Mapping {
    std::shared_ptr<std::byte> data;
    std::shared_ptr<Board> board;
  };

  uint32_t number = 0;  ///< The same on every rank.
  size_t bytes = 0;
  Group group = {};
  Topology topology = {};
  std::shared_ptr<Device> device = {};  ///< Null for host memory.
  std::vector<Mapping> mappings = {};   ///< By rank, with this one's own.
  std::shared_ptr<const LibraryWindow> made = {};
};

/// One buffer on each rank, which all ranks read and write: see plait/window.h. Any thread may call
/// any function. It may outlive its communicator, and then refuses every call.
class Window {
 public:
  /// Uses the window from a thread of its own, and is told to `leave` before that is freed.
  class Tenant {
   public:
    virtual ~Tenant() = default;
    virtual void leave() = 0;
    /// How many orders it has been given so far, and whether it has started the calls of that many
    /// or never will. It starts each before it counts it. Both run under the porter's lock.
    virtual uint64_t orders() const = 0;
    virtual bool has_started(uint64_t orders) const = 0;
  };

  /// A place in the queue of a tenant. They are numbered from 1.
  struct Mark {
    uint64_t tenant = 0;
    uint64_t orders = 0;
  };

  Window(WindowParts parts, std::shared_ptr<Porter> porter);
  /// Waits until its started calls have finished or failed. Then no peer reaches the memory.
  ~Window();
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;

  uint32_t number() const { return parts_.number; }
  size_t bytes() const { return parts_.bytes; }
  const Group& group() const { return parts_.group; }
  int rank() const { return group().rank; }
  int ranks() const { return group().ranks; }
  const Topology& topology() const { return parts_.topology; }
  const std::shared_ptr<Device>& device() const { return parts_.device; }
  bool on_device() const { return device() != nullptr; }
  /// Null unless the cluster's library made it.
  const LibraryWindow* in_library() const { return parts_.made.get(); }

  std::byte* data() const { return data_of(rank()); }
  /// These three are null unless `peer` is mapped. The last keeps the addresses valid.
  std::byte* data_of(int peer) const { return memory_of(peer).get(); }
  Board* board_of(int peer) const { return parts_.mappings[peer].board.get(); }
  const std::shared_ptr<std::byte>& memory_of(int peer) const { return parts_.mappings[peer].data; }
  const WindowParts::Mapping& mapping_of(int peer) const { return parts_.mappings[peer]; }
  /// How often `peer` has given `signal`.
  uint64_t count(int peer, int signal) const {
    return board_of(rank())->counter(peer, signal).load(std::memory_order_acquire);
  }

  /// Throws a UsageError, which leaves the communicator usable, or the communicator's failure.
  void run(const Access& access);
  /// Does what `run` would if that takes only loads and stores and succeeds. Otherwise it says so.
  bool try_at_once(const Access& access) const;
  /// A call that is not ready takes its place in the order once it is, unless it keeps its turn.
  /// The hooks must not use any window. The communicator waits for the request.
  std::shared_ptr<Request> start(const Access& access, RequestOptions options = {});
  /// For whoever has watched a counter for as long as `waited`. Throws as `run` would if that wait
  /// can never end or has timed out.
  void check_wait(int peer, int signal, uint64_t count, Duration waited);
  /// How often such a watcher should look before it gives its core away.
  int spins() const;
  /// False if it has a tenant already.
  bool admit(const std::shared_ptr<Tenant>& tenant);
  /// A tenant calls this once its thread has ended.
  void dismiss(const Tenant& tenant);
  bool has_tenant() const { return resident_ != nullptr; }
  /// The end of the tenant's queue, and whether a call that starts now comes after that.
  Mark mark() const;
  bool has_passed(const Mark& mark) const;
  /// Throws a UsageError unless `peer` is a rank.
  void check_peer(std::string_view operation, int peer) const;

  /// The usage error of a call that meets a window which its peer has freed.
  std::exception_ptr refusal_of(const Access& access) const;

 private:
  enum class Fault : uint8_t { kNone, kPeer, kBounds, kSignal, kAlignment, kNull, kDevice };

  Fault fault_of(const Access& access) const;
  void check(const Access& access) const;
  void spin_for(const Access& wait) const;

  const WindowParts parts_;
  const std::shared_ptr<Porter> porter_;
  const std::atomic<bool>& alarm_;  // The porter's.
  const bool maps_all_;
  const Origin origin_{"window"};
  mutable std::mutex admission_;
  std::weak_ptr<Tenant> tenant_;
  // The same, for the porter, which must not become its last owner and wait for its thread.
  std::atomic<const Tenant*> resident_ = nullptr;
  uint64_t tenants_ = 0;
};

// These two are inlined so that a small call's arguments stay in registers, which halves its time.

[[gnu::always_inline]] inline Window::Fault Window::fault_of(const Access& access) const {
  using enum Access::Kind;
  if ((access.peer < 0 || access.peer >= ranks()) &&
      (access.kind != kFlush || access.peer != kAnyRank)) {
    return Fault::kPeer;
  }
  if (access.offset > bytes() || access.bytes > bytes() - access.offset) {
    return Fault::kBounds;
  }
  const int lowest = access.kind == kSignal || access.kind == kWait ? 0 : kNoSignal;
  if (access.counter < lowest || access.counter >= kSignals) {
    return Fault::kSignal;
  }
  if (access.kind == kPutValue) {
    return access.offset % sizeof access.value == 0 ? Fault::kNone : Fault::kAlignment;
  }
  if (access.bytes > 0 && access.input == nullptr && access.output == nullptr) {
    return Fault::kNull;
  }
  return access.on_device && !on_device() ? Fault::kDevice : Fault::kNone;
}

[[gnu::always_inline]] inline bool Window::try_at_once(const Access& access) const {
  if (fault_of(access) != Fault::kNone || alarm_.load(std::memory_order_relaxed) ||
      !origin_.is_here()) {
    return false;
  }
  if (access.kind == Access::Kind::kWait) {
    return count(access.peer, access.counter) >= access.value;
  }
  if (on_device() || access.keeps_turn) {
    return false;
  }
  if (access.kind == Access::Kind::kFlush) {
    fence_memory();
    return maps_all_;
  }
  Board* const board = board_of(access.peer);
  return board != nullptr && apply_if_open(access, data_of(access.peer), *board, rank(), nullptr);
}

}  // namespace plait::comm
