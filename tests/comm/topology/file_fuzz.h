#pragma once

#include <string_view>

#include "base/error.h"
#include "comm/topology/file.h"
#include "comm/topology/nearest.h"

namespace plait::comm::hardware {

/// The hosts that `text` describes, or none if it is refused. Throws if they differ once printed
/// and read again, or if a rank on one of them could not take the NIC that it is given.
inline std::vector<Machine> accepted_machines(std::string_view text) {
  std::vector<Machine> machines;
  try {
    machines = parse_machines(text, "file");
  } catch (const UsageError&) {
    return {};
  }
  if (parse_machines(text_of(machines), "file") != machines) {
    fail("fuzz", "A host changes when it is printed and read.");
  }
  for (const Machine& machine : machines) {
    std::vector<Outlet> outlets;
    outlets.reserve(machine.nics.size());
    for (const Nic& nic : machine.nics) {
      outlets.push_back({nic.interface});
    }
    const Site site = {machine.devices.empty() ? "" : machine.devices.back().pci, 3, {1, 2}};
    if (const Nearest nearest = find_nearest(machine, site, outlets);
        !outlets.empty() && nearest.own >= nearest.interfaces.size()) {
      fail("fuzz", "A rank has no nearest NIC.");
    }
  }
  return machines;
}

}  // namespace plait::comm::hardware
