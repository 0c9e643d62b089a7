// Communication from inside a kernel, for C++17 on CPU threads, CUDA and HIP. The host makes a
// handle to a window (plait/kernel/handle.h), and passes it on:
//
//   PLAIT_KERNEL void pass_on(plait_kernel_handle_t handle, const float* values, size_t bytes) {
//     const plait::kernel::Window window(handle);
//     const plait::kernel::Block block;
//     const int next = (window.rank() + 1) % window.ranks();
//     window.put(block, values, bytes, next, 0);
//     window.barrier(block, window.world(), 0);
//   }
//
// PLAIT_KERNEL marks a kernel, PLAIT_IN_KERNEL a function that it calls. PLAIT_ON_GPU is 0 or 1.
#ifndef PLAIT_KERNEL_H_
#define PLAIT_KERNEL_H_

#include "plait/kernel/handle.h"

#ifdef __cplusplus
#include "plait/kernel/link.h"

namespace plait::kernel {  // NOLINT(modernize-concat-nested-namespaces): this is C++17.
inline namespace PLAIT_PLATFORM {

/// A group of threads makes a call together: all with the same arguments, and all get the same
/// status. The call comes after what any of them did before, and before what any does next.
///
/// The other group is Block, the caller's thread block, which is number `index()` of `blocks()`.
class Thread {
 public:
  PLAIT_IN_KERNEL int rank() const { return 0; }
  PLAIT_IN_KERNEL int size() const { return 1; }
  PLAIT_IN_KERNEL void sync() const {}
  /// Syncs, and returns the largest of the threads' values.
  PLAIT_IN_KERNEL uint64_t max(uint64_t value) const { return value; }
};

/// For flags in a window's memory. A thread that loads what another stored, on any rank, then sees
/// all that the other did before. A loop around the load has no deadline.
PLAIT_IN_KERNEL uint64_t load_acquire(const uint64_t* word) { return platform::load(word); }
PLAIT_IN_KERNEL void store_release(uint64_t* word, uint64_t value) { platform::store(word, value); }

/// Some of a window's ranks, in their order. The caller is among them.
class Team {
 public:
  PLAIT_IN_KERNEL int size() const { return team_.size; }
  PLAIT_IN_KERNEL int rank() const { return team_.rank; }
  /// The peer that is its member `rank`. If there is none, a number that every call refuses.
  PLAIT_IN_KERNEL int peer(int rank) const {
    return rank >= 0 && rank < size() ? team_.members[rank] : -2;
  }

 private:
  friend class Window;
  PLAIT_IN_KERNEL explicit Team(const plait_kernel_team_t& team) : team_(team) {}

  plait_kernel_team_t team_;
};

/// The calls are those of plait/window.h, on the same memory and signals, and one rank's calls for
/// one peer take effect in their order. But a put or a get may only have begun when it returns: its
/// buffer belongs to it until a flush, or a barrier with that peer. On a GPU it is global memory.
/// It may not partly overlap the bytes that it names. Until a flush, the host's calls may overtake.
///
/// A usage error does nothing. After any other, all calls fail. plait_kernel_error has the text.
class Window : private Link {
 public:
  PLAIT_IN_KERNEL explicit Window(const plait_kernel_handle_t& handle) : Link(handle) {}

  PLAIT_IN_KERNEL int rank() const { return world().rank(); }
  PLAIT_IN_KERNEL int ranks() const { return world().size(); }
  PLAIT_IN_KERNEL size_t bytes() const { return handle_.bytes; }

  PLAIT_IN_KERNEL Team world() const { return Team(handle_.teams[0]); }
  PLAIT_IN_KERNEL Team node() const { return Team(handle_.teams[1]); }
  /// From each node that has one, the rank with the caller's place in its node.
  PLAIT_IN_KERNEL Team across() const { return Team(handle_.teams[2]); }

  // --- Pointers ---

  /// Null if only the proxy reaches `peer`, and after an error.
  template <class T = void>
  PLAIT_IN_KERNEL T* pointer(int peer, size_t offset = 0) const {
    if (check(Call::kPointer, peer) || check_target(Call::kPointer, peer, 0, offset)) {
      return nullptr;
    }
    char* const data = data_of(peer);
    return data == nullptr ? nullptr : reinterpret_cast<T*>(data + offset);
  }
  template <class T = void>
  PLAIT_IN_KERNEL T* local(size_t offset = 0) const {
    return pointer<T>(rank(), offset);
  }

  // --- One-sided calls ---

  template <class Group>
  PLAIT_IN_KERNEL plait_status_t put(const Group& group, const void* input, size_t bytes, int peer,
                                     size_t offset) const {
    return transfer(group, {Call::kPut, peer, 0, input, bytes, offset, 0});
  }

  template <class Group>
  PLAIT_IN_KERNEL plait_status_t put_signal(const Group& group, const void* input, size_t bytes,
                                            int peer, size_t offset, int signal) const {
    return transfer(group, {Call::kPutSignal, peer, signal, input, bytes, offset, 0});
  }

  template <class Group>
  PLAIT_IN_KERNEL plait_status_t get(const Group& group, void* output, size_t bytes, int peer,
                                     size_t offset) const {
    return transfer(group, {Call::kGet, peer, 0, output, bytes, offset, 0});
  }

  /// At a multiple of 8.
  template <class Group>
  PLAIT_IN_KERNEL plait_status_t put_value(const Group& group, uint64_t value, int peer,
                                           size_t offset) const {
    group.sync();
    return by_one(group, [&] { return store(value, peer, offset); });
  }

  /// It also comes after the group's stores through pointers.
  template <class Group>
  PLAIT_IN_KERNEL plait_status_t signal(const Group& group, int peer, int signal) const {
    group.sync();
    return by_one(group, [&] {
      plait_status_t status = check(Call::kSignal, peer, signal);
      status = status ? status : check_target(Call::kSignal, peer);
      return status ? status : raise(peer, signal);
    });
  }

  /// Returns when `peer` has given `signal` at least `count` times in all.
  template <class Group>
  PLAIT_IN_KERNEL plait_status_t wait_signal(const Group& group, int peer, int signal,
                                             uint64_t count) const {
    return by_one(group, [&] {
      const plait_status_t status = check(Call::kWaitSignal, peer, signal);
      return status ? status : await(Call::kWaitSignal, peer, signal, count);
    });
  }

  /// How often it has so far, or 0 after an error. The calling thread sees what came before those
  /// signals. A loop around this has no deadline.
  PLAIT_IN_KERNEL uint64_t signal_count(int peer, int signal) const {
    return check(Call::kSignalCount, peer, signal) ? 0
                                                   : platform::load(route(peer).incoming + signal);
  }

  /// Returns when this rank's earlier calls for `peer` have taken effect.
  template <class Group>
  PLAIT_IN_KERNEL plait_status_t flush(const Group& group, int peer = kAllPeers) const {
    platform::fence();
    group.sync();
    return by_one(group, [&] {
      const bool is_all = peer == kAllPeers;
      const plait_status_t status = is_all ? check() : check(Call::kFlush, peer);
      if (status || (is_all ? !handle_.teams[0].needs_proxy : route(peer).data != nullptr)) {
        return status;
      }
      return settle({Call::kFlush, peer, 0, nullptr, 0, 0, 0});
    });
  }

  // --- Barriers ---

  /// Returns when one group on each rank of `team` has called it with this `barrier`, and their
  /// earlier stores, puts and gets within the team have taken effect. Each team has kBarriers.
  template <class Group>
  PLAIT_IN_KERNEL plait_status_t barrier(const Group& group, const Team& team, int barrier) const {
    plait_status_t status = check();
    if (!status && (barrier < 0 || barrier >= kBarriers)) {
      status = refuse(Call::kBarrier, Fault::kBarrier, 0, barrier);
    }
    const int counter =
        status ? 0 : layout::kFirstBarrier + team.team_.number * kBarriers + barrier;
    const uint64_t count = status ? 0 : platform::peek(route(rank()).incoming + counter) + 1;
    status = agree(group, status);
    if (!status && team.team_.needs_proxy) {
      status = by_one(
          group, [&] { return settle({Call::kBarrier, team.team_.number, 0, nullptr, 0, 0, 0}); });
    }
    for (int member = group.rank(); !status && member < team.size(); member += group.size()) {
      status = check_target(Call::kBarrier, team.peer(member));
      status = status ? status : raise(team.peer(member), counter);
    }
#ifdef PLAIT_KERNEL_NCCL
    if (handle_.vendor != nullptr && team.team_.number == node().team_.number) {
      status = agree(group, status);
      if (status || vendor::meet(handle_.vendor, group, barrier)) {
        return status;
      }
    }
#endif
    for (int member = group.rank(); !status && member < team.size(); member += group.size()) {
      status = await(Call::kBarrier, team.peer(member), counter, count);
    }
    return agree(group, status);
  }

  // --- Sends and receives ---
  //
  // A send waits for the next receive of its peer and channel, which must be of the same size, and
  // returns when `input` may be changed. For each peer, a channel takes one send and one receive
  // at a time. There are kChannels.

  template <class Group>
  PLAIT_IN_KERNEL plait_status_t send(const Group& group, const void* input, size_t bytes, int peer,
                                      int channel = 0) const {
    uint64_t offset = 0;
    const plait_status_t status =
        by_one(group, [&] { return accept(input, bytes, peer, channel, offset); });
    if (status) {
      return status;
    }
    const int verdict = counter_of(channel, layout::kVerdict);
    return transfer(group, {Call::kSend, peer, verdict, input, bytes, group.max(offset), 0});
  }

  /// Into this rank's window.
  template <class Group>
  PLAIT_IN_KERNEL plait_status_t recv(const Group& group, size_t offset, size_t bytes, int peer,
                                      int channel = 0) const {
    group.sync();
    return by_one(group, [&] {
      const plait_status_t status = invite(offset, bytes, peer, channel);
      return status ? status : collect(bytes, peer, channel);
    });
  }

  /// Both at once, so that ranks that send to each other cannot block.
  template <class Group>
  PLAIT_IN_KERNEL plait_status_t send_recv(const Group& group, const void* input,
                                           size_t input_bytes, int to, size_t offset,
                                           size_t output_bytes, int from, int channel = 0) const {
    group.sync();
    const plait_status_t invited = by_one(group, [&] {
      const plait_status_t status = check_send(input, input_bytes, to, channel);
      return status ? status : invite(offset, output_bytes, from, channel);
    });
    if (invited) {
      return invited;
    }
    const plait_status_t sent = send(group, input, input_bytes, to, channel);
    const plait_status_t got = by_one(group, [&] { return collect(output_bytes, from, channel); });
    return sent > got ? sent : got;
  }

 private:
  template <class Group>
  PLAIT_IN_KERNEL static plait_status_t agree(const Group& group, plait_status_t status) {
    return static_cast<plait_status_t>(group.max(status));
  }

  template <class Group, class Step>
  PLAIT_IN_KERNEL static plait_status_t by_one(const Group& group, const Step& step) {
    return agree(group, group.rank() == 0 ? step() : PLAIT_SUCCESS);
  }

  PLAIT_IN_KERNEL static int counter_of(int channel, layout::ChannelCounter which) {
    return layout::kFirstChannel + channel * layout::kChannelCounters + which;
  }

  template <class Group>
  PLAIT_IN_KERNEL plait_status_t transfer(const Group& group, const Order& order) const {
    const bool is_send = order.call == Call::kSend;
    const plait_status_t checked = by_one(group, [&] {
      plait_status_t status = check(order.call, order.peer, is_send ? 0 : order.counter);
      status = status ? status : check_memory(order.call, order.memory, order.bytes);
      return status ? status : check_target(order.call, order.peer, order.bytes, order.offset);
    });
    if (checked) {
      return checked;
    }
    char* const data = data_of(order.peer);
    if (data == nullptr) {
      return by_one(group, [&] { return is_send ? settle(order) : submit(order); });
    }
    char* const near = static_cast<char*>(const_cast<void*>(order.memory));
    char* const far = data + order.offset;
    const bool is_get = order.call == Call::kGet;
    if (near != far) {
      platform::copy(is_get ? near : far, is_get ? far : near, order.bytes, group.rank(),
                     group.size());
    }
    group.sync();
    return is_send || order.call == Call::kPutSignal
               ? by_one(group, [&] { return raise(order.peer, order.counter); })
               : PLAIT_SUCCESS;
  }

  PLAIT_IN_KERNEL plait_status_t store(uint64_t value, int peer, size_t offset) const {
    plait_status_t status = check(Call::kPutValue, peer);
    status = status ? status : check_target(Call::kPutValue, peer, sizeof value, offset);
    if (status || offset % sizeof value != 0) {
      return status ? status : refuse(Call::kPutValue, Fault::kAlignment, peer, offset);
    }
    char* const data = data_of(peer);
    if (data == nullptr) {
      return submit({Call::kPutValue, peer, 0, nullptr, 0, offset, value});
    }
    if (reinterpret_cast<uintptr_t>(data) % sizeof value == 0) {
      platform::store(reinterpret_cast<uint64_t*>(data + offset), value);
    } else {
      platform::copy(data + offset, reinterpret_cast<const char*>(&value), sizeof value, 0, 1);
    }
    return PLAIT_SUCCESS;
  }

  PLAIT_IN_KERNEL plait_status_t check_send(const void* input, size_t bytes, int peer,
                                            int channel) const {
    plait_status_t status = check(Call::kSend, peer, channel, Fault::kChannel);
    status = status ? status : check_memory(Call::kSend, input, bytes);
    return status ? status : check_target(Call::kSend, peer, bytes);
  }

  /// Tells the sender where its bytes go.
  PLAIT_IN_KERNEL plait_status_t invite(size_t offset, size_t bytes, int peer, int channel) const {
    plait_status_t status = check(Call::kRecv, peer, channel, Fault::kChannel);
    status = status ? status : check_target(Call::kRecv, peer, bytes, offset);
    status = status ? status : raise(peer, counter_of(channel, layout::kPlace), offset);
    return status ? status : raise(peer, counter_of(channel, layout::kSize), bytes + 1);
  }

  PLAIT_IN_KERNEL plait_status_t accept(const void* input, size_t bytes, int peer, int channel,
                                        uint64_t& offset) const {
    uint64_t wanted = 0;
    plait_status_t status = check_send(input, bytes, peer, channel);
    status = status ? status : take(Call::kSend, peer, counter_of(channel, layout::kSize), wanted);
    if (status) {
      return status;
    }
    uint64_t* const place = route(peer).incoming + counter_of(channel, layout::kPlace);
    offset = platform::peek(place);
    platform::store(place, 0);
    if (wanted == bytes) {
      return PLAIT_SUCCESS;
    }
    status = raise(peer, counter_of(channel, layout::kVerdict), bytes + 2);
    return status ? status : refuse(Call::kSend, Fault::kSizes, peer, bytes, wanted);
  }

  PLAIT_IN_KERNEL plait_status_t collect(size_t bytes, int peer, int channel) const {
    uint64_t verdict = 0;
    const plait_status_t status =
        take(Call::kRecv, peer, counter_of(channel, layout::kVerdict), verdict);
    return status || verdict == 0 ? status
                                  : refuse(Call::kRecv, Fault::kSizes, peer, bytes, verdict - 1);
  }
};

}  // namespace PLAIT_PLATFORM
}  // namespace plait::kernel

#endif
#endif  // PLAIT_KERNEL_H_
