#include "comm/net/pool.h"

#include <algorithm>
#include <array>

#include "base/arithmetic.h"
#include "comm/bootstrap.h"
#include "comm/reduce.h"

namespace plait::comm {

void Streaming::probe(std::byte* one, std::byte* other) {
  static constexpr std::array<std::byte, kProbeBytes> kZeros = {};
  constexpr int kMostVotes = 2;
  const auto time = [&](const Target& target) {
    const auto start = Clock::now();
    copy_bytes(kZeros.data(), target, kProbeBytes);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return Clock::now() - start;
  };
  const auto cached = time({.data = one});
  const auto streamed = time({.data = other, .streamed = true});
  votes_ = std::clamp(votes_ + (2 * cached > 3 * streamed ? 1 : -1), 1 - kMostVotes, kMostVotes);
  unprobed_ = 0;
}

std::byte* Pool::find_room(size_t bytes) {
  constexpr size_t kHalf = Streaming::kProbeBytes;
  if (std::byte* const room = streaming_.is_probe_due(bytes) ? fit(2 * kHalf) : nullptr) {
    streaming_.probe(room, room + kHalf);
  }
  streams_ = streaming_.is_better_for(bytes);
  return fit(round_up(bytes, kLine));
}

std::byte* Pool::fit(size_t bytes) {
  while (true) {
    if (loans_.empty()) {
      return start_ + (head_ + bytes <= capacity_ ? head_ : 0);
    }
    const size_t oldest = loans_.front().offset;
    if (head_ + bytes <= (head_ > oldest ? capacity_ : oldest)) {
      return start_ + head_;
    }
    if (head_ > oldest && bytes <= oldest) {
      return start_;
    }
    if (!take_back()) {
      return nullptr;
    }
  }
}

void Pool::lend(const std::byte* room, size_t bytes, const std::atomic<uint64_t>& released,
                uint64_t number) {
  const size_t offset = room - start_;
  head_ = offset + round_up(bytes, kLine);
  streaming_.count(bytes);
  loans_.push_back({offset, &released, number});
}

bool Pool::take_back() {
  const size_t before = loans_.size();
  uint64_t count = 0;
  for (const std::atomic<uint64_t>* counter = nullptr; !loans_.empty(); loans_.pop_front()) {
    const Loan& loan = loans_.front();
    if (loan.released != counter) {
      counter = loan.released;
      count = counter->load(std::memory_order_acquire);
    }
    if (count < loan.number) {
      break;
    }
  }
  return loans_.size() < before;
}

void Pool::anticipate(size_t bytes) const {
  for (size_t at = head_; bytes <= Streaming::kSmall && at < std::min(head_ + bytes, capacity_);
       at += kLine) {
    prefetch_to_write(start_ + at);
  }
}

}  // namespace plait::comm
