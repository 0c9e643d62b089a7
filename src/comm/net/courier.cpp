#include "comm/net/courier.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.h"

namespace plait::comm {
namespace {

// By channel: what a receiver holds unread.
constexpr std::array<size_t, Courier::kChannels> kWindows = {size_t{4} << 20, size_t{4} << 20,
                                                             4 * Bulletin::kLongest};
// So that each packet is in four receipts, of which some may be lost.
constexpr int kPacketsForReceipt = 16;
constexpr int kReceiptsInTurn = 4;

}  // namespace

Courier::Courier(std::vector<std::unique_ptr<Rail>> rails)
    : in_{Inflow(kWindows[0]), Inflow(kWindows[1]), Inflow(kWindows[2])} {
  for (auto& rail : rails) {
    longest_segment_ = std::min(longest_segment_, rail->longest_packet() - sizeof(Head));
    const Path path(rail->is_reliable());
    tracks_.push_back({std::move(rail), path});
  }
  for (size_t channel = 0; channel < kChannels; ++channel) {
    out_[channel].limit = told_[channel] = kWindows[channel];
  }
}

size_t Courier::write(size_t channel, std::span<const iovec> pieces) {
  return out_[channel].write(pieces, longest_segment_, sizeof(Head));
}

// A reliable rail is emptied, since it may hold packets where poll cannot see them. The windows
// bound that.
bool Courier::receive(size_t rail, Clock::time_point now) {
  Track& track = tracks_[rail];
  for (int count = 1; !track.is_abandoned; ++count) {
    const auto packet = track.rail->receive();
    if (!packet) {
      track.is_abandoned = track.rail->failure().has_value();
      break;
    }
    take(track, *packet, now);
    if (count % kPacketsForReceipt == 0) {
      send_empty(track, 0, now);
    }
    if (count == kPacketsForReceipt * kReceiptsInTurn && !track.rail->is_reliable()) {
      return true;
    }
  }
  return false;
}

void Courier::take(Track& track, std::string_view packet, Clock::time_point now) {
  Head head;
  const bool is_whole = packet.copy(reinterpret_cast<char*>(&head), sizeof head) == sizeof head;
  if (!is_whole || head.receipt.latest >= track.path.next_number() || head.channel > kChannels ||
      (head.channel < kChannels &&
       !in_[head.channel].add(head.offset, packet.substr(sizeof head)))) {
    fail("receive", "A packet makes no sense.");
  }
  track.heard = now;
  if (head.number != 0) {
    track.receipt.add(head.number);
    track.owes_receipt = true;
  }
  track.path.acknowledge(head.receipt, now, std::bind_front(&Courier::settle, this));
  for (size_t channel = 0; channel < kChannels; ++channel) {
    Outflow& flow = out_[channel];
    flow.limit = std::clamp(head.limits[channel], flow.limit, flow.written + kWindows[channel]);
    flow.confirm(flow.limit - kWindows[channel], sizeof head);
  }
}

void Courier::settle(const Path::Cargo& cargo, bool has_arrived) {
  may_be_untold_ |= !has_arrived;
  if (cargo.channel < kChannels) {
    out_[cargo.channel].settle(cargo.offset, has_arrived);
  }
}

void Courier::expire(Clock::time_point now) {
  for (Track& track : tracks_) {
    if (track.is_abandoned || now >= track.path.deadline()) {
      track.path.expire(std::bind_front(&Courier::settle, this));
    }
  }
}

void Courier::probe(Clock::time_point now) {
  for (Track& track : tracks_) {
    if (!track.is_abandoned && track.path.bytes_in_flight() == 0) {
      send_probe(track, now);
    }
  }
}

void Courier::transmit(Clock::time_point now) {
  for (Track& track : tracks_) {
    track.is_full = track.is_abandoned;
    if (!track.is_abandoned && track.path.wants_probe()) {
      send_probe(track, now);
    }
  }
  for (size_t channel = kChannels; channel-- > 0;) {  // Control first.
    Outflow& flow = out_[channel];
    // A rank that leaves cannot wait for a paused peer to answer a probe.
    const bool is_urgent = channel == static_cast<size_t>(Channel::kControl) && flow.has_ended;
    for (Track* track = nullptr; !flow.due.empty() && (track = best_track(is_urgent)) != nullptr;) {
      const Head head = {
          .number = track->path.next_number(), .channel = channel, .offset = *flow.due.begin()};
      if (send(*track, head, flow.segments.at(head.offset), now)) {
        flow.due.erase(flow.due.begin());
      }
    }
  }
  for (Track* track = nullptr; has_news() && (track = best_track()) != nullptr;) {
    send_empty(*track, track->path.next_number(), now);
  }
  for (Track& track : tracks_) {
    if (track.owes_receipt && !track.is_full) {
      send_empty(track, 0, now);
    }
  }
}

Clock::time_point Courier::deadline() const {
  auto earliest = kNever;
  for (const Track& track : tracks_) {
    earliest = std::min(earliest, track.path.deadline());
  }
  return earliest;
}

Courier::Track* Courier::best_track(bool may_be_silent) {
  const auto cost = [](const Track& track) {
    return std::pair(track.path.is_silent(), track.path.bytes_in_flight());
  };
  Track* best = nullptr;
  for (Track& track : tracks_) {
    if (!track.is_full && (may_be_silent || track.path.has_room()) &&
        (best == nullptr || cost(track) < cost(*best))) {
      best = &track;
    }
  }
  return best;
}

bool Courier::send(Track& track, Head head, std::span<char> packet, Clock::time_point now) {
  head.receipt = track.receipt;
  std::ranges::transform(in_, head.limits.begin(), &Inflow::limit);
  std::memcpy(packet.data(), &head, sizeof head);
  track.is_full = !track.rail->send({packet.data(), packet.size()});
  if (track.is_full) {
    return false;
  }
  track.owes_receipt = false;
  if (head.number == 0) {
    return true;
  }
  if (!track.path.is_silent()) {  // A probe is likely to be lost.
    told_ = head.limits;
    may_be_untold_ = false;
  }
  track.path.add({head.channel, head.offset, packet.size()}, now);
  return true;
}

void Courier::send_empty(Track& track, uint64_t number, Clock::time_point now) {
  std::array<char, sizeof(Head)> packet = {};
  send(track, {.number = number}, packet, now);
}

// As long as a segment, so that a link which drops only large datagrams counts as dead.
void Courier::send_probe(Track& track, Clock::time_point now) {
  std::vector<char> packet(sizeof(Head) + (track.rail->is_reliable() ? 0 : longest_segment_));
  send(track, {.number = track.path.next_number()}, packet, now);
}

bool Courier::has_news() const {
  for (size_t channel = 0; channel < kChannels; ++channel) {
    if (in_[channel].has_outgrown(told_[channel])) {
      return true;
    }
  }
  return may_be_untold_;
}

}  // namespace plait::comm
