#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "comm/net/convoy.h"
#include "comm/net/junction.h"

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

 private:
  class End;

  void serve();
  void stop();
  void await_links(const Group& group, Clock::time_point deadline);

  std::mutex mutex_;
  Network network_;
  std::map<int, Convoy> convoys_;
  Clock::time_point wakes_at_ = Clock::time_point::min();
  bool is_stopping_ = false;
  Wakeup work_;
  std::thread thread_;
};

}  // namespace plait::comm
