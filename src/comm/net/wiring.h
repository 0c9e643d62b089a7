#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "comm/device/device.h"
#include "comm/net/interfaces.h"
#include "comm/rendezvous.h"

namespace plait::comm {

/// What the group's settings ask of the network. The same on every rank, but for the last three.
struct Wiring {
  /// Every rank of the group calls it. `device` may be null.
  static Wiring agree(Rendezvous& rendezvous, std::shared_ptr<Device> device);

  std::string network_name = "tcp";
  /// How many interfaces each rank has named, and at least 1. It may be empty if none has more.
  std::vector<int> interfaces = {};
  std::vector<bool> shares_memory = {};  ///< By rank: whether it may, with the others of its host.
  bool is_one_host = false;              ///< Whether some rank insists on that.
  std::string network = "tcp";           ///< Its adaptor's name or path.
  InterfaceWish wish = InterfaceWish::of_setting();
  std::shared_ptr<Device> device = {};

  int interfaces_of(int rank) const { return interfaces.empty() ? 1 : interfaces.at(rank); }
  bool needs_relay() const {
    return network != "tcp" || std::ranges::any_of(interfaces, [](int count) { return count > 1; });
  }
  /// For the signature: "udp on 2 interfaces", or nothing for one plain TCP link.
  std::string description() const;
};

}  // namespace plait::comm
