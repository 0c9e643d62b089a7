#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "comm/fabric.h"
#include "comm/net/remote_memory.h"

namespace plait::comm {

/// Null unless there are other hosts, and the network to them can read.
RemoteMemory* remote_memory_of(const Fabric& fabric);

/// Reads from peers' registered buffers that a call waits for.
class Fetch {
 public:
  explicit Fetch(const Fabric& fabric) : fabric_(fabric) {}

  /// Keep `into` until it is done or abandoned.
  void add(int peer, Location from, const Registration& into, std::byte* to, size_t bytes);
  /// Says whether more has landed. Throws a PeerLost if the rest cannot.
  bool advance(std::string_view operation);
  bool is_done() const { return reads_.empty(); }
  std::optional<int> awaited() const;
  void abandon() { reads_.clear(); }

 private:
  struct Read {
    int peer;
    std::shared_ptr<const Haul> haul;
    size_t left;
  };

  void mourn(const Read& read, std::string_view operation);

  const Fabric& fabric_;
  std::vector<Read> reads_;
  std::optional<Clock::time_point> failed_at_;
};

}  // namespace plait::comm
