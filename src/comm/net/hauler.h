#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "comm/net/convoy.h"
#include "comm/net/network.h"

namespace plait::comm {

/// A rank's registered buffer, as its peers know it.
struct Shelf {
  uint64_t address = 0;
  uint64_t bytes = 0;
  std::vector<std::string> keys = {};  ///< By that rank's port.
};

/// One read of any length. Whoever started it keeps `registrations` until it has ended.
struct Haul {
  std::shared_ptr<const Shelf> shelf;
  uint64_t from = 0;
  std::byte* to = nullptr;
  void* const* registrations = nullptr;  ///< That hold `to`, by port.
  std::atomic<size_t> left = 0;
  std::atomic<bool> has_failed = false;
  std::string failure = {};  ///< Set before that.
};

/// Reads one peer's memory in pieces, over the twins of a convoy's links. A piece takes the link
/// with the fewest under way, and another if that one dies. For one thread at a time.
class Hauler {
 public:
  Hauler(std::vector<std::unique_ptr<NetworkLink>> links, Convoy& convoy);

  void start(const std::shared_ptr<Haul>& haul);
  /// Ends all reads, this rank's and the peer's.
  void close();

  /// Adds `descriptors()` of them.
  void watch(std::vector<pollfd>& descriptors) const;
  size_t descriptors() const { return lines_.size(); }
  Clock::time_point deadline() const;
  /// Follows a poll of what `watch` added, and the convoy's turn. Says whether a haul has ended.
  bool serve(std::span<const pollfd> polled);

 private:
  struct Piece {
    std::shared_ptr<Haul> haul;
    size_t offset;
    size_t bytes;
  };
  struct Line {
    std::unique_ptr<NetworkLink> link;  // Null once it is closed.
    std::deque<Piece> pieces = {};
  };

  void drop(size_t index, const std::string& cause);
  bool issue();

  Convoy& convoy_;
  std::vector<Line> lines_;
  std::deque<Piece> due_;
  std::string failure_ = "Its links are closed.";
  Clock::time_point probe_at_ = kNever;
};

}  // namespace plait::comm
