#pragma once

#include <array>
#include <memory>
#include <vector>

#include "comm/net/flow.h"
#include "comm/net/path.h"
#include "comm/net/rail.h"
#include "comm/net/wire.h"

namespace plait::comm {

/// Turns any rails to one peer into a reliable stream for each channel. A segment takes the rail
/// with the fewest bytes under way, and if it is lost there, takes the best rail again. So one rule
/// retransmits, stripes and survives a dead link.
///
/// It has no thread and reads no clock. After any other call, `transmit` must follow.
class Courier {
 public:
  static constexpr size_t kChannels = kLanes + 1;

  explicit Courier(std::vector<std::unique_ptr<Rail>> rails);

  size_t write(size_t channel, std::span<const iovec> pieces);
  void end(size_t channel) { out_[channel].end(sizeof(Head)); }
  const Outflow& outflow(size_t channel) const { return out_[channel]; }
  Inflow& inflow(size_t channel) { return in_[channel]; }

  /// Says whether more may be waiting. Throws an Error if the peer talks nonsense.
  bool receive(size_t rail, Clock::time_point now);
  /// Gives up on overdue packets, so receive first.
  void expire(Clock::time_point now);
  /// Puts a packet on each idle rail, so that one which has died falls silent.
  void probe(Clock::time_point now);
  void transmit(Clock::time_point now);
  /// When `expire` is next due, if nothing arrives.
  Clock::time_point deadline() const;

  size_t rails() const { return tracks_.size(); }
  const Rail& rail(size_t index) const { return *tracks_[index].rail; }
  void abandon(size_t rail) { tracks_[rail].is_abandoned = true; }
  bool is_abandoned(size_t rail) const { return tracks_[rail].is_abandoned; }
  bool is_silent(size_t rail) const { return is_abandoned(rail) || tracks_[rail].path.is_silent(); }
  /// When a packet last arrived there.
  Clock::time_point heard(size_t rail) const { return tracks_[rail].heard; }

 private:
  /// Starts every packet, as it lies in memory. The rest is the segment.
  struct Head {
    uint64_t number = 0;  // On its rail. A packet numbered 0 needs no receipt.
    Receipt receipt = {};
    std::array<uint64_t, kChannels> limits = {};
    uint64_t channel = kChannels;  // This says that there is no segment.
    uint64_t offset = 0;
  };

  struct Track {
    std::unique_ptr<Rail> rail;
    Path path;
    Receipt receipt = {};
    Clock::time_point heard = {};
    bool owes_receipt = false;
    bool is_full = false;
    bool is_abandoned = false;
  };

  void take(Track& track, std::string_view packet, Clock::time_point now);
  void settle(const Path::Cargo& cargo, bool has_arrived);
  Track* best_track(bool may_be_silent = false);
  bool send(Track& track, Head head, std::span<char> packet, Clock::time_point now);
  void send_empty(Track& track, uint64_t number, Clock::time_point now);
  void send_probe(Track& track, Clock::time_point now);
  bool has_news() const;

  std::vector<Track> tracks_;
  size_t longest_segment_ = kLongestPacket;
  std::array<Outflow, kChannels> out_;
  std::array<Inflow, kChannels> in_;
  std::array<uint64_t, kChannels> told_ = {};  // The limits in the last numbered packet.
  bool may_be_untold_ = false;
};

}  // namespace plait::comm
