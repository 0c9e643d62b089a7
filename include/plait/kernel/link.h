// The steps from which plait/kernel.h builds its calls, each taken by one thread. Private.
#ifndef PLAIT_KERNEL_LINK_H_
#define PLAIT_KERNEL_LINK_H_

#include "plait/kernel/layout.h"
#include "plait/kernel/platform.h"
#ifdef PLAIT_KERNEL_NCCL
#include <plait/kernel/nccl.h>
#endif

namespace plait::kernel {  // NOLINT(modernize-concat-nested-namespaces): this is C++17.
inline namespace PLAIT_PLATFORM {

class Link {
 protected:
  using Call = layout::Call;
  using Fault = layout::Fault;
  using Order = layout::Order;

  PLAIT_IN_KERNEL explicit Link(const plait_kernel_handle_t& handle) : handle_(handle) {}

  PLAIT_IN_KERNEL layout::Desk& desk() const { return *static_cast<layout::Desk*>(handle_.desk); }
  PLAIT_IN_KERNEL const layout::Route& route(int peer) const {
    return static_cast<const layout::Route*>(handle_.routes)[peer];
  }

  PLAIT_IN_KERNEL char* data_of(int peer) const {
#ifdef PLAIT_KERNEL_NCCL
    if (char* const data = handle_.vendor ? vendor::data_of(handle_.vendor, peer) : nullptr) {
      return data;
    }
#endif
    return route(peer).data;
  }

  /// Keeps the first mistake for the host.
  PLAIT_IN_KERNEL plait_status_t refuse(Call call, Fault fault, int peer, uint64_t first = 0,
                                        uint64_t second = 0) const {
    if (platform::claim(&desk().mistake_state)) {
      desk().mistake = {call, fault, peer, first, second};
      platform::store(&desk().mistake_state, 2);
    }
    return PLAIT_ERROR_USAGE;
  }

  /// Whether this rank can make calls at all.
  PLAIT_IN_KERNEL plait_status_t check() const {
    return handle_.layout != PLAIT_KERNEL_LAYOUT
               ? PLAIT_ERROR_USAGE
               : static_cast<plait_status_t>(platform::peek(&desk().failure));
  }

  /// `number` is of a signal or a channel, and `fault` says which.
  PLAIT_IN_KERNEL plait_status_t check(Call call, int peer, int number = 0,
                                       Fault fault = Fault::kSignal) const {
    if (const plait_status_t status = check()) {
      return status;
    }
    if (peer < 0 || peer >= handle_.teams[0].size) {
      return refuse(call, Fault::kPeer, peer);
    }
    if (number < 0 || number >= (fault == Fault::kSignal ? kSignals : kChannels)) {
      return refuse(call, fault, peer, number);
    }
    return PLAIT_SUCCESS;
  }

  /// Whether the peer's window is there, and has these bytes.
  PLAIT_IN_KERNEL plait_status_t check_target(Call call, int peer, uint64_t bytes = 0,
                                              uint64_t offset = 0) const {
    if (offset > handle_.bytes || bytes > handle_.bytes - offset) {
      return refuse(call, Fault::kBounds, peer, bytes, offset);
    }
    return platform::peek(route(peer).is_open) == 0 ? refuse(call, Fault::kFreed, peer)
                                                    : PLAIT_SUCCESS;
  }

  PLAIT_IN_KERNEL plait_status_t check_memory(Call call, const void* memory, uint64_t bytes) const {
    return memory == nullptr && bytes > 0 ? refuse(call, Fault::kNull, 0, bytes) : PLAIT_SUCCESS;
  }

  PLAIT_IN_KERNEL plait_status_t submit(const Order& order) const {
    return submit(order, platform::add(&desk().tickets, 1));
  }

  /// Also waits until the proxy has served it.
  PLAIT_IN_KERNEL plait_status_t settle(const Order& order) const {
    const uint64_t ticket = platform::add(&desk().tickets, 1);
    plait_status_t status = submit(order, ticket);
    status = status ? status : await_served(ticket);
    const uint64_t refused = platform::peek(&desk().slots[ticket % layout::kSlots].refused);
    return !status && refused > ticket ? PLAIT_ERROR_USAGE : status;
  }

  PLAIT_IN_KERNEL plait_status_t raise(int peer, int counter, uint64_t amount = 1) const {
    uint64_t* const counters = route(peer).outgoing;
    if (counters == nullptr) {
      return submit({Call::kSignal, peer, counter, nullptr, 0, 0, amount});
    }
    platform::add(counters + counter, amount);
    return PLAIT_SUCCESS;
  }

  /// A kernel has no clock and cannot see a peer die, so a long wait is shown to the proxy.
  PLAIT_IN_KERNEL plait_status_t await(Call call, int peer, int counter, uint64_t count) const {
    const uint64_t* const word = route(peer).incoming + counter;
    layout::Watch* watch = nullptr;
    plait_status_t status = PLAIT_SUCCESS;
    bool is_freed = false;
    for (uint64_t tries = 0; !status && !is_freed && platform::peek(word) < count; ++tries) {
      if (tries >= handle_.spins + kUnwatchedTries) {
        status = check();
        is_freed = platform::load(route(peer).is_open) == 0;
        watch = watch != nullptr ? watch : show(peer, counter, count);
      }
      platform::pause(tries, handle_.spins);
    }
    if (watch != nullptr) {
      platform::store(&watch->state, 0);
    }
    // What a peer gave before it died or freed the window still counts.
    if (platform::load(word) >= count) {
      return PLAIT_SUCCESS;
    }
    return status ? status : refuse(call, Fault::kFreed, peer);
  }

  /// Waits until a channel's counter rises, and gives by how much more than 1.
  PLAIT_IN_KERNEL plait_status_t take(Call call, int peer, int counter, uint64_t& number) const {
    uint64_t* const word = route(peer).incoming + counter;
    const uint64_t least = platform::peek(word + 1) + 1;
    const plait_status_t status = await(call, peer, counter, least);
    if (!status) {
      number = platform::peek(word) - least;
      platform::store(word + 1, least + number);
    }
    return status;
  }

  plait_kernel_handle_t handle_;

 private:
  static constexpr uint64_t kUnwatchedTries = 64;

  // It writes inside the loop: where a GPU's threads go in step, those that leave a loop wait for
  // the rest, whose room may depend on this order.
  PLAIT_IN_KERNEL plait_status_t submit(const Order& order, uint64_t ticket) const {
    layout::Slot& slot = desk().slots[ticket % layout::kSlots];
    plait_status_t status = PLAIT_SUCCESS;
    bool is_over = false;
    for (uint64_t tries = 0; !is_over; ++tries) {
      if (ticket < platform::load(&desk().served) + layout::kSlots) {
        slot.order = order;
        platform::store(&slot.turn, ticket + 1);
        platform::wake(&desk().is_asleep);
        is_over = true;
      } else {
        platform::pause(tries, handle_.spins);
        status = check();
        is_over = status != PLAIT_SUCCESS;
      }
    }
    return status;
  }

  PLAIT_IN_KERNEL plait_status_t await_served(uint64_t ticket) const {
    for (uint64_t tries = 0;; ++tries) {
      // The proxy notes a failure before it counts the order that failed.
      const bool is_served = platform::load(&desk().served) > ticket;
      const uint64_t failure = platform::peek(&desk().failure);
      if (is_served || failure != 0) {
        return static_cast<plait_status_t>(failure);
      }
      platform::pause(tries, handle_.spins);
    }
  }

  /// Null if the watch that it tries is taken.
  PLAIT_IN_KERNEL layout::Watch* show(int peer, int counter, uint64_t count) const {
    const uint64_t number = platform::add(&desk().watched, 1);
    layout::Watch& watch = desk().watches[number % layout::kWatches];
    if (!platform::claim(&watch.state)) {
      return nullptr;
    }
    platform::store(&watch.peer, peer);
    platform::store(&watch.counter, counter);
    platform::store(&watch.count, count);
    platform::store(&watch.state, number + 2);
    return &watch;
  }
};

}  // namespace PLAIT_PLATFORM
}  // namespace plait::kernel

#endif  // PLAIT_KERNEL_LINK_H_
