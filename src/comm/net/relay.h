#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "comm/net/convoy.h"
#include "comm/net/junction.h"
#include "comm/net/remote_memory.h"

namespace plait::comm {

/// Makes pipes to each peer out of a network's links. Its thread acknowledges and retransmits
/// while the rank is busy.
class Relay {
 public:
  /// Every rank of the group calls it. Returns once each link has carried a packet.
  Relay(Rendezvous& rendezvous, const std::vector<int>& peers, const Wiring& wiring);
  ~Relay();
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;

  /// It must not be used once the relay is destroyed.
  std::unique_ptr<Pipe> pipe(int peer, Channel channel);
  /// Null unless the network can read.
  RemoteMemory* remote_memory() { return memory_ ? &*memory_ : nullptr; }

 private:
  class End;

  void add(int peer, std::vector<Junction> junctions, const std::string& name);
  void serve();
  void stop();
  void await_links(const Group& group, Clock::time_point deadline);

  const std::shared_ptr<Network> network_;
  std::mutex& mutex_;
  std::map<int, Convoy> convoys_;
  Clock::time_point wakes_at_ = Clock::time_point::min();
  bool is_stopping_ = false;
  Wakeup work_;
  std::map<int, Hauler> haulers_;
  std::optional<RemoteMemory> memory_;
  std::thread thread_;
};

}  // namespace plait::comm
