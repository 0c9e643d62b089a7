// Which NICs are nearest to a rank.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "comm/topology/machine.h"

namespace plait::comm::hardware {

/// Where on its host a rank works.
struct Site {
  std::string pci = {};  ///< Of its device, if it has one.
  Cores cores = {};
  std::vector<Cores> earlier = {};  ///< Those of each rank before it on the host.
};

/// An interface on which a rank can listen.
struct Outlet {
  std::string interface;
  int64_t megabits = 0;  ///< In a second; 0 if that is not known.
};

struct Nearest {
  std::vector<std::string> interfaces = {};  ///< All equally near, in the order of the outlets.
  /// The one that this rank takes. Devices that have the same ones take turns, as do ranks.
  size_t own = 0;
  std::string_view distance = {};  ///< "same switch"
};

/// `outlets` are in the usual order. None if `machine` places none that is fast enough, or if hwloc
/// does not place the first and the nearest are no faster. Throws a UsageError if a file lists
/// devices but not the site's.
Nearest find_nearest(const Machine& machine, const Site& site, std::vector<Outlet> outlets);

}  // namespace plait::comm::hardware
