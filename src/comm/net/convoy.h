#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "comm/net/courier.h"
#include "comm/net/socket.h"

namespace plait::comm {

/// A rail, with an idle connection beside it. The kernel closes that when the peer's process ends
/// and fails it when the link does, but keeps it while the process is only frozen.
struct Route {
  std::unique_ptr<Rail> rail;
  Socket lifeline;
};

/// All traffic with one peer: its courier, whether it is gone, and which of its links have died.
/// For one thread at a time.
class Convoy {
 public:
  /// `peer` is what notices call it.
  Convoy(std::vector<Route> routes, const std::string& peer);

  // These five are Pipe's, for a channel.
  Pipe::Moved send(size_t channel, std::span<const iovec> pieces);
  Pipe::Moved receive(size_t channel, void* memory, size_t bytes);
  pollfd watch(size_t channel, short events);
  Pipe::Delivery delivery(size_t channel) const;
  void shut_down(size_t channel, int directions);

  /// Adds `descriptors()` of them.
  void watch_routes(std::vector<pollfd>& descriptors) const;
  size_t descriptors() const { return 2 * links_.size(); }
  /// A bit for each rail that waits for room.
  unsigned held_up() const;
  Clock::time_point deadline() const;
  /// Follows a poll of what `watch_routes` added.
  void serve(std::span<const pollfd> polled);
  /// Finds out whether idle links still work.
  void probe();

  bool is_gone() const { return is_gone_; }
  bool is_dead(size_t link) const { return is_gone_ || links_[link].is_dead; }
  /// Whether it is dead for good.
  bool is_lost(size_t link) const { return is_gone_ || links_[link].is_given_up; }
  const std::string& name_of_link(size_t link) const { return links_[link].name; }
  /// "the link from 10.0.0.1 to rank 1 at 10.0.0.2", if one has never answered.
  std::optional<std::string> unproven_link() const;

 private:
  struct Link {
    Socket lifeline;
    std::string name;
    Clock::time_point silent_since = kNever;
    Clock::time_point doubted_until = kNever;
    bool is_dead = false;
    bool is_given_up = false;
  };
  struct Waiter {
    Wakeup wakeup;
    short events = 0;
    bool is_rung = false;
    bool has_stopped_reading = false;
  };

  void check_lifeline(size_t index, Clock::time_point now);
  void give_up(size_t index, const std::string& reason);
  void judge(size_t index, Clock::time_point now);
  bool has_ended(size_t channel);
  bool is_ready(size_t channel);
  void move_on();

  Courier courier_;
  std::vector<Link> links_;  // Closed first, so that the peer takes no rail's end for a fault.
  std::array<Waiter, Courier::kChannels> waiters_;
  Clock::time_point gone_at_ = kNever;
  bool is_gone_ = false;
};

}  // namespace plait::comm
