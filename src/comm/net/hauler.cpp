#include "comm/net/hauler.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "comm/plugins/network_table.h"

namespace plait::comm {
namespace {

constexpr size_t kShortestPiece = size_t{128} << 10;
constexpr size_t kLongestPiece = size_t{2} << 20;
// Only packets tell a dead link from a slow one, and reads need none.
constexpr auto kBetweenProbes = std::chrono::milliseconds(250);

}  // namespace

Hauler::Hauler(std::vector<std::unique_ptr<NetworkLink>> links, Convoy& convoy) : convoy_(convoy) {
  for (auto& link : links) {
    lines_.push_back({std::move(link)});
  }
}

void Hauler::start(const std::shared_ptr<Haul>& haul) {
  const size_t bytes = haul->left;
  const size_t piece = std::clamp(round_up(bytes / (PLAIT_MOST_READS * lines_.size()), 4096),
                                  kShortestPiece, kLongestPiece);
  for (size_t offset = 0; offset < bytes; offset += piece) {
    due_.push_back({haul, offset, std::min(piece, bytes - offset)});
  }
  if (lines_.size() > 1) {
    probe_at_ = std::min(probe_at_, Clock::now() + kBetweenProbes);
  }
  issue();
}

void Hauler::close() {
  for (Line& line : lines_) {
    line = {};
  }
  due_.clear();
}

void Hauler::watch(std::vector<pollfd>& descriptors) const {
  for (const Line& line : lines_) {
    descriptors.push_back(line.link ? line.link->watch() : pollfd{-1, 0, 0});
  }
}

Clock::time_point Hauler::deadline() const {
  const auto is_ready = [](const Line& line) {
    return line.link && line.link->watch().revents != 0;
  };
  return std::ranges::any_of(lines_, is_ready) ? Clock::time_point() : probe_at_;
}

bool Hauler::serve(std::span<const pollfd> polled) {
  bool has_ended = false;
  for (size_t index = 0; index < lines_.size(); ++index) {
    auto& [link, pieces] = lines_[index];
    if (!link) {
      continue;
    }
    const bool has_work = polled[index].revents != 0 || link->watch().revents != 0;
    for (size_t count = has_work ? link->test() : 0; count > 0 && !pieces.empty(); --count) {
      has_ended |= (pieces.front().haul->left -= pieces.front().bytes) == 0;
      pieces.pop_front();
    }
    // A line never opens again, so the last one waits for its link to come back.
    const auto is_open = [](const Line& line) { return line.link != nullptr; };
    if (link->failure() || convoy_.is_lost(index) ||
        (convoy_.is_dead(index) && std::ranges::count_if(lines_, is_open) > 1)) {
      drop(index, link->failure().value_or(""));
    }
  }
  if (const auto now = Clock::now(); now >= probe_at_) {
    const bool is_idle =
        std::ranges::all_of(lines_, [](const Line& line) { return line.pieces.empty(); });
    probe_at_ = is_idle && due_.empty() ? kNever : now + kBetweenProbes;
    convoy_.probe();
  }
  return !issue() || has_ended;
}

// The link is closed first, so that a piece lands only once.
void Hauler::drop(size_t index, const std::string& cause) {
  Line& line = lines_[index];
  line.link.reset();
  failure_ = concat("Reads on the ", convoy_.name_of_link(index), " have ended",
                    cause.empty() ? "." : ": ", cause);
  if (!cause.empty() && !line.pieces.empty() && !convoy_.is_dead(index)) {
    notify("network", failure_);
  }
  due_.insert(due_.begin(), line.pieces.begin(), line.pieces.end());
  line.pieces.clear();
}

// False if it has failed hauls, for want of a link.
bool Hauler::issue() {
  const auto load = [](const Line& line) { return line.link ? line.pieces.size() : SIZE_MAX; };
  bool has_link = true;
  for (; !due_.empty(); due_.pop_front()) {
    const auto& [haul, offset, bytes] = due_.front();
    Line& line = *std::ranges::min_element(lines_, {}, load);
    has_link = line.link && line.link->peers_port() < haul->shelf->keys.size();
    if (line.link && line.pieces.size() == PLAIT_MOST_READS) {
      break;
    }
    if (has_link) {
      line.link->read({haul->to + offset, haul->registrations[line.link->port()],
                       haul->from + offset, bytes_in(haul->shelf->keys[line.link->peers_port()]),
                       bytes});
      line.pieces.push_back(due_.front());
    } else if (!haul->has_failed) {
      haul->failure = failure_;
      haul->has_failed = true;
    }
  }
  return has_link;
}

}  // namespace plait::comm
