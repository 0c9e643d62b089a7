#include "comm/net/path.h"

#include <algorithm>

namespace plait::comm {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kReceiptBits = 64;
constexpr uint64_t kMostReordering = 2;
constexpr int kMostDoublings = 10;
constexpr Clock::duration kLeastWaitForLoss = 5ms;
// A reliable rail mends losses itself, which takes TCP at least 0.2 s.
constexpr Clock::duration kLeastWaitForDeath = 1s;
constexpr Clock::duration kLongestWait = 4s;
// A longer one tells of a frozen peer rather than of the link.
constexpr Clock::duration kLongestRoundTrip = 1s;
constexpr size_t kMostExpired = 1 << 14;

}  // namespace

void Receipt::add(uint64_t number) {
  if (number > latest) {
    const uint64_t step = number - latest;
    earlier = step > kReceiptBits ? 0 : (earlier << 1U | 1U) << (step - 1);
    latest = number;
  } else if (number < latest && latest - number <= kReceiptBits) {
    earlier |= uint64_t{1} << (latest - number - 1);
  }
}

bool Receipt::has(uint64_t number) const {
  return number == latest || (number < latest && latest - number <= kReceiptBits &&
                              (earlier >> (latest - number - 1) & 1U) != 0);
}

bool Path::has_room() const {
  return !is_silent() && (is_reliable_ || static_cast<double>(flights_.size()) < window_);
}

Clock::time_point Path::deadline() const {
  if (flights_.empty()) {
    return kNever;
  }
  const auto wait = round_trip_.value_or(0s) +
                    std::max(is_reliable_ ? kLeastWaitForDeath : kLeastWaitForLoss, 4 * deviation_);
  return std::max(flights_.begin()->second.sent, acknowledged_) +
         std::min(wait * (1 << silences_), std::max(wait, kLongestWait));
}

void Path::add(const Cargo& cargo, Clock::time_point now) {
  flights_.emplace_hint(flights_.end(), ++sent_, Flight{cargo, now});
  bytes_in_flight_ += cargo.bytes;
}

void Path::acknowledge(const Receipt& receipt, Clock::time_point now, const Settle& settle) {
  for (; !expired_.empty() && expired_.begin()->first <= receipt.latest;
       expired_.erase(expired_.begin())) {
    if (const auto& [number, flight] = *expired_.begin(); is_reliable_ || receipt.has(number)) {
      arrive(number, flight, receipt, now);
      settle(flight.cargo, true);
    }
  }
  const bool fills_window = static_cast<double>(2 * flights_.size()) >= window_;
  for (auto entry = flights_.begin(); entry != flights_.end() && entry->first <= receipt.latest;) {
    const auto& [number, flight] = *entry;
    const bool has_arrived = is_reliable_ || receipt.has(number);
    if (has_arrived) {
      arrive(number, flight, receipt, now);
      window_ += !fills_window ? 0 : has_lost_ ? 1 / window_ : 1;
    } else if (receipt.latest - number > kMostReordering) {
      slow_down(number);
    } else {
      ++entry;
      continue;
    }
    bytes_in_flight_ -= flight.cargo.bytes;
    settle(flight.cargo, has_arrived);
    entry = flights_.erase(entry);
  }
}

void Path::expire(const Settle& settle) {
  if (!is_silent()) {
    slow_down(sent_);
  }
  for (const auto& [number, flight] : flights_) {
    settle(flight.cargo, false);
  }
  expired_.merge(flights_);
  while (expired_.size() > kMostExpired) {
    expired_.erase(expired_.begin());
  }
  bytes_in_flight_ = 0;
  silences_ = std::min(silences_ + 1, kMostDoublings);
}

void Path::arrive(uint64_t number, const Flight& flight, const Receipt& receipt,
                  Clock::time_point now) {
  acknowledged_ = now;
  silences_ = 0;
  if (number == receipt.latest) {
    time_round_trip(std::clamp<Clock::duration>(now - flight.sent, 0s, kLongestRoundTrip));
  }
}

void Path::time_round_trip(Clock::duration sample) {
  const Clock::duration before = round_trip_.value_or(sample);
  deviation_ += (std::chrono::abs(sample - before) - deviation_) / 4;
  round_trip_ = before + (sample - before) / 8;
}

// Once for all the losses of one round trip.
void Path::slow_down(uint64_t lost) {
  if (lost > slowed_at_) {
    window_ = std::max(kLeastWindow, window_ / 2);
    has_lost_ = true;
    slowed_at_ = sent_;
  }
}

}  // namespace plait::comm
