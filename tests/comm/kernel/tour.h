// A user's kernel that makes every call of plait/kernel.h, for CPU threads, CUDA and HIP.
#pragma once

#include "plait/kernel.h"

namespace plait::tour {

// The window starts with the line of a check that failed, or 0. Each block then has its own cells:
// a source, a scratch and one for each rank.
inline constexpr size_t kHead = 64;
inline constexpr size_t kCell = 3008;
inline constexpr size_t kBytes = 3001;  // Of a cell, that are used.

constexpr size_t window_bytes(int blocks, int ranks) {
  return kHead + kCell * blocks * (2 + ranks);
}

#define TOUR_CHECK(holds) check(holds, __LINE__)
#define TOUR_DO(call) TOUR_CHECK(window_.call == PLAIT_SUCCESS)

class Tourist {
 public:
  PLAIT_IN_KERNEL explicit Tourist(const plait_kernel_handle_t& handle) : window_(handle) {}

  PLAIT_IN_KERNEL void put_and_get(const kernel::Team& team) {
    begin();
    for (int member = 0; member < team.size(); ++member) {
      TOUR_DO(put(block_, source(), kBytes, team.peer(member), cell(rank_)));
    }
    TOUR_DO(barrier(block_, team, own_));
    for (int member = 0; member < team.size(); ++member) {
      TOUR_CHECK(has(cell(team.peer(member)), team.peer(member)));
    }
    // What a third rank put there has landed too.
    const int next = team.peer((team.rank() + 1) % team.size());
    const int third = team.peer((team.rank() + 2) % team.size());
    TOUR_DO(get(block_, window_.local(cell(-1)), kBytes, next, cell(third)));
    TOUR_DO(flush(block_, next));
    TOUR_CHECK(has(cell(-1), third));
  }

  PLAIT_IN_KERNEL void signal() {
    begin();
    for (int peer = 0; peer < ranks_; ++peer) {
      TOUR_DO(put_signal(block_, source(), kBytes, peer, cell(rank_), own_));
    }
    ++signals_;
    for (int peer = 0; peer < ranks_; ++peer) {
      TOUR_DO(wait_signal(block_, peer, own_, signals_));
      TOUR_CHECK(has(cell(peer), peer) && window_.signal_count(peer, own_) == signals_);
    }
    TOUR_DO(flush(block_));
  }

  /// Each thread serves its own peers.
  PLAIT_IN_KERNEL void put_values() {
    begin();
    const kernel::Thread thread;
    for (int peer = block_.rank(); peer < ranks_; peer += block_.size()) {
      TOUR_DO(put_value(thread, value_of(rank_), peer, cell(rank_)));
      TOUR_DO(signal(thread, peer, own_));
    }
    ++signals_;
    for (int peer = block_.rank(); peer < ranks_; peer += block_.size()) {
      TOUR_DO(wait_signal(thread, peer, own_, signals_));
      TOUR_CHECK(*window_.local<uint64_t>(cell(peer)) == value_of(peer));
    }
  }

  PLAIT_IN_KERNEL void store_through_pointers() {
    begin();
    const kernel::Team node = window_.node();
    for (int member = 0; member < node.size(); ++member) {
      fill(window_.pointer<unsigned char>(node.peer(member), cell(rank_)));
    }
    TOUR_DO(barrier(block_, node, own_));
    for (int member = 0; member < node.size(); ++member) {
      TOUR_CHECK(has(cell(node.peer(member)), node.peer(member)));
    }
  }

  PLAIT_IN_KERNEL void send_round() {
    const int next = (rank_ + 1) % ranks_;
    const int before = (rank_ + ranks_ - 1) % ranks_;
    begin();
    TOUR_DO(send_recv(block_, source(), kBytes, next, cell(rank_), kBytes, before, own_));
    TOUR_CHECK(has(cell(rank_), before));
    for (int turn = 0; ranks_ > 1 && turn < 2; ++turn) {
      if ((turn == 0) == (rank_ == 0)) {
        TOUR_DO(send(block_, source(), kBytes, next, own_));
      } else {
        TOUR_DO(recv(block_, cell(-1), kBytes, before, own_));
        TOUR_CHECK(has(cell(-1), before));
      }
    }
  }

  PLAIT_IN_KERNEL void begin() {
    TOUR_DO(barrier(block_, window_.world(), own_));
    ++step_;
    fill(source());
  }

 private:
  PLAIT_IN_KERNEL size_t cell(int rank) const {
    return kHead + kCell * (own_ * (2 + ranks_) + 2 + rank);
  }
  PLAIT_IN_KERNEL unsigned char* source() const { return window_.local<unsigned char>(cell(-2)); }
  PLAIT_IN_KERNEL uint64_t value_of(int rank) const {
    return uint64_t{0x0101010101010101} * (step_ * 16 + own_ * 5 + rank);
  }
  PLAIT_IN_KERNEL unsigned char byte_of(int rank, size_t index) const {
    return static_cast<unsigned char>(value_of(rank) + index % 251);
  }

  PLAIT_IN_KERNEL void fill(unsigned char* bytes) const {
    for (size_t index = block_.rank(); index < kBytes; index += block_.size()) {
      bytes[index] = byte_of(rank_, index);
    }
  }
  /// Each thread reads other bytes than it wrote or copied.
  PLAIT_IN_KERNEL bool has(size_t offset, int author) const {
    const auto* const bytes = window_.local<unsigned char>(offset);
    bool is_right = bytes != nullptr && bytes[kBytes] == 0;
    for (size_t index = (block_.rank() + 1) % block_.size(); is_right && index < kBytes;
         index += block_.size()) {
      is_right = bytes[index] == byte_of(author, index);
    }
    return is_right;
  }
  PLAIT_IN_KERNEL void check(bool holds, int line) const {
    if (!holds) {
      window_.put_value(kernel::Thread(), line, rank_, 0);
    }
  }

  const kernel::Window window_;
  const kernel::Block block_ = {};
  const int rank_ = window_.rank();
  const int ranks_ = window_.ranks();
  const int own_ = block_.index();  // Numbers its barrier, signal and channel.
  uint64_t signals_ = window_.signal_count(rank_, own_);
  int step_ = 0;
};

#undef TOUR_DO
#undef TOUR_CHECK

static PLAIT_KERNEL void make_every_call(plait_kernel_handle_t handle) {
  const kernel::Window window(handle);
  Tourist tourist(handle);
  tourist.put_and_get(window.world());
  tourist.put_and_get(window.node());
  tourist.put_and_get(window.across());
  tourist.signal();
  tourist.put_values();
  tourist.store_through_pointers();
  tourist.send_round();
  tourist.begin();
}

}  // namespace plait::tour
