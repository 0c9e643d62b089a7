#pragma once

#include <map>
#include <memory>
#include <vector>

#include "comm/net/links.h"
#include "comm/net/network.h"

namespace plait::comm {

/// All that joins one interface of this rank's to one of a peer's.
struct Junction {
  std::unique_ptr<NetworkLink> packets;
  std::unique_ptr<NetworkLink> memory;  ///< If the network can read.
  Socket lifeline;
};

/// By peer. Opens the ports of `network` that lead to `peers`, and connects their links. Every rank
/// of the group calls it.
std::map<int, std::vector<Junction>> connect_junctions(Rendezvous& rendezvous,
                                                       const std::vector<int>& peers,
                                                       const Wiring& wiring, Network& network);

}  // namespace plait::comm
