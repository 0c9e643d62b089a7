#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "comm/net/socket.h"
#include "comm/net/wiring.h"
#include "comm/rendezvous.h"
#include "comm/transport.h"

namespace plait::comm {

/// The connections to one peer, indexed by Channel: the lanes, then control.
using Link = std::array<Socket, kLanes + 1>;

/// By rank, for each of `peers`, as many links as the one of the two with more interfaces has. The
/// i-th joins their i-th interfaces, counted in a circle. Those for a relay have only their first
/// and last connection. Every rank of the group calls it.
std::vector<std::vector<Link>> connect_links(Rendezvous& rendezvous, const std::vector<int>& peers,
                                             const Wiring& wiring);

}  // namespace plait::comm
