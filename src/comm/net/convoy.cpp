#include "comm/net/convoy.h"

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace plait::comm {
namespace {

using namespace std::chrono_literals;

// For a peer's last packets, which the end of its lifeline may overtake.
constexpr auto kLastWords = 20ms;
// How long a link stays silent, after another has answered, until it is called dead.
constexpr auto kDoubt = 1s;

std::vector<std::unique_ptr<Rail>> take_rails(std::vector<Route>& routes) {
  std::vector<std::unique_ptr<Rail>> rails(routes.size());
  std::ranges::transform(routes, rails.begin(), [](Route& route) { return std::move(route.rail); });
  return rails;
}

}  // namespace

Convoy::Convoy(std::vector<Route> routes, const std::string& peer) : courier_(take_rails(routes)) {
  for (Route& route : routes) {
    std::string name = concat("link from ", route.lifeline.endpoint().address, " to ", peer, " at ",
                              route.lifeline.peer().address);
    links_.push_back({std::move(route.lifeline), std::move(name)});
  }
  move_on();
}

Pipe::Moved Convoy::send(size_t channel, std::span<const iovec> pieces) {
  if (is_gone_ || courier_.outflow(channel).has_ended) {
    return {.has_ended = true, .error = EPIPE};
  }
  const size_t bytes = courier_.write(channel, pieces);
  if (bytes > 0) {
    move_on();
  }
  return {.bytes = bytes};
}

Pipe::Moved Convoy::receive(size_t channel, void* memory, size_t bytes) {
  const size_t read = courier_.inflow(channel).read(memory, bytes);
  if (read > 0) {
    move_on();
  }
  return {.bytes = read, .has_ended = read == 0 && has_ended(channel)};
}

pollfd Convoy::watch(size_t channel, short events) {
  Waiter& waiter = waiters_[channel];
  waiter.events = events;
  if (const bool ready = is_ready(channel); ready != std::exchange(waiter.is_rung, ready)) {
    ready ? waiter.wakeup.ring() : waiter.wakeup.clear();
  }
  return waiter.wakeup.watch();
}

Pipe::Delivery Convoy::delivery(size_t channel) const {
  using enum Pipe::Delivery;
  return courier_.outflow(channel).segments.empty() ? kAssured : is_gone_ ? kLost : kUnderWay;
}

void Convoy::shut_down(size_t channel, int directions) {
  waiters_[channel].has_stopped_reading |= directions == SHUT_RDWR;
  if (!is_gone_) {
    courier_.end(channel);
  }
  move_on();
}

void Convoy::watch_routes(std::vector<pollfd>& descriptors) const {
  constexpr pollfd kNone = {-1, 0, 0};
  for (size_t index = 0; index < links_.size(); ++index) {
    const bool is_used = !is_gone_ && !courier_.is_abandoned(index);
    descriptors.push_back(is_used ? courier_.rail(index).watch() : kNone);
    descriptors.push_back(is_gone_ ? kNone : links_[index].lifeline.watch(POLLIN));
  }
}

unsigned Convoy::held_up() const {
  unsigned rails = 0;
  for (size_t index = 0; index < links_.size() && !is_gone_; ++index) {
    if (!courier_.is_abandoned(index) && (courier_.rail(index).watch().events & POLLOUT) != 0) {
      rails |= 1U << index;
    }
  }
  return rails;
}

Clock::time_point Convoy::deadline() const {
  if (is_gone_) {
    return kNever;
  }
  for (size_t index = 0; index < links_.size(); ++index) {
    if (!courier_.is_abandoned(index) && courier_.rail(index).watch().revents != 0) {
      return {};
    }
  }
  return std::min(gone_at_, courier_.deadline());
}

void Convoy::serve(std::span<const pollfd> polled) {
  const auto now = Clock::now();
  if (is_gone_ || (now < deadline() && std::ranges::none_of(polled, &pollfd::revents))) {
    return;
  }
  bool has_rail = false;
  bool has_more = false;
  // Every rail, so that a thread which overslept takes no answer that is waiting for a loss.
  for (size_t index = 0; index < links_.size(); ++index) {
    const bool was_used = !courier_.is_abandoned(index);
    try {
      has_more |= courier_.receive(index, now);
    } catch (const Error& error) {
      notify("network", concat("On the ", links_[index].name, ": ", error.message()));
      is_gone_ = true;
    }
    const std::string failure = was_used ? courier_.rail(index).failure().value_or("") : "";
    const auto is_fault = [&] {
      return !failure.empty() && !links_[index].is_given_up && gone_at_ == kNever;
    };
    // A peer that leaves may fail its rail, and have closed the lifeline only since the poll.
    if (polled[2 * index + 1].revents != 0 || is_fault()) {
      check_lifeline(index, now);
    }
    if (is_fault()) {
      give_up(index, failure);
    }
    has_rail |= !courier_.is_abandoned(index);
  }
  is_gone_ = is_gone_ || !has_rail || (now >= gone_at_ && !has_more);
  courier_.expire(now);
  move_on();
  for (size_t index = 0; index < links_.size(); ++index) {
    if (is_gone_) {
      links_[index].lifeline = {};
    } else {
      judge(index, now);
    }
  }
}

void Convoy::probe() {
  if (!is_gone_) {
    courier_.probe(Clock::now());
    move_on();
  }
}

void Convoy::check_lifeline(size_t index, Clock::time_point now) {
  Link& link = links_[index];
  char ignored = 0;
  const Pipe::Moved moved = link.lifeline.receive(&ignored, 1);
  if (!moved.has_ended) {
    return;
  }
  link.lifeline = {};
  if (moved.error == 0) {
    gone_at_ = std::min(gone_at_, now + kLastWords);
    return;
  }
  give_up(index, std::generic_category().message(moved.error) + '.');
}

void Convoy::give_up(size_t index, const std::string& reason) {
  courier_.abandon(index);
  links_[index].is_dead = links_[index].is_given_up = true;
  notify("network", concat("The ", links_[index].name, " is given up: ", reason));
}

// A frozen peer is silent on all links, so only answers on others tell against one: a first, and
// another some time later.
void Convoy::judge(size_t index, Clock::time_point now) {
  Link& link = links_[index];
  if (!courier_.is_silent(index)) {
    if (std::exchange(link.is_dead, false)) {
      notify("network", concat("The ", link.name, " works again."));
    }
    link.silent_since = link.doubted_until = kNever;
    return;
  }
  link.silent_since = std::min(link.silent_since, now);
  for (size_t other = 0; other < links_.size(); ++other) {
    const auto heard = other == index ? Clock::time_point() : courier_.heard(other);
    if (heard > link.silent_since) {
      link.doubted_until = std::min(link.doubted_until, now + kDoubt);
    }
    if (heard > link.doubted_until && !std::exchange(link.is_dead, true)) {
      notify("network", concat("The ", link.name, " has died. The job goes on over the others."));
    }
  }
}

std::optional<std::string> Convoy::unproven_link() const {
  for (size_t index = 0; index < links_.size(); ++index) {
    if (courier_.heard(index) == Clock::time_point()) {
      return "the " + links_[index].name;
    }
  }
  return std::nullopt;
}

bool Convoy::has_ended(size_t channel) {
  return is_gone_ || waiters_[channel].has_stopped_reading || courier_.inflow(channel).has_ended();
}

bool Convoy::is_ready(size_t channel) {
  const Outflow& outflow = courier_.outflow(channel);
  const bool can_read = has_ended(channel) || courier_.inflow(channel).is_readable();
  const bool can_write = is_gone_ || outflow.has_ended || outflow.has_room();
  const int ready = (can_read ? POLLIN : 0) | (can_write ? POLLOUT : 0) |
                    (delivery(channel) != Pipe::Delivery::kUnderWay ? Pipe::kSettled : 0);
  return (ready & waiters_[channel].events) != 0;
}

void Convoy::move_on() {
  if (!is_gone_) {
    courier_.transmit(Clock::now());
  }
  for (size_t channel = 0; channel < waiters_.size(); ++channel) {
    if (Waiter& waiter = waiters_[channel]; !waiter.is_rung && is_ready(channel)) {
      waiter.is_rung = true;
      waiter.wakeup.ring();
    }
  }
}

}  // namespace plait::comm
