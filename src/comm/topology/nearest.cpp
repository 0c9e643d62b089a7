#include "comm/topology/nearest.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace plait::comm::hardware {
namespace {

// Each further switch in common is nearer still.
enum Nearness : uint8_t { kAcross, kSameSocket, kSameNode, kSameBridge, kSameSwitch };
constexpr std::array kDistances = {"across", "same socket", "same NUMA node", "same host bridge",
                                   "same switch"};

size_t nearness(const Machine& machine, const Place& one, const Place& other) {
  if (const size_t shared = std::ranges::mismatch(one.under, other.under).in1 - one.under.begin()) {
    return kSameNode + shared;
  }
  const NumaNode* first = machine.find_node(one.numa);
  const NumaNode* second = machine.find_node(other.numa);
  if (first == nullptr || second == nullptr) {
    return kAcross;
  }
  if (first == second) {
    return kSameNode;
  }
  return first->socket && first->socket == second->socket ? kSameSocket : kAcross;
}

std::vector<Place> places_of(const Machine& machine, const Cores& cores) {
  std::vector<Place> places;
  for (const NumaNode& node : machine.numa) {
    if ((node.cores & cores).any()) {
      places.push_back({node.node});
    }
  }
  return places;
}

Nearest nearest_to(const Machine& machine, const std::vector<Place>& places,
                   const std::vector<Outlet>& outlets) {
  Nearest nearest;
  size_t best = kAcross;
  for (const Outlet& outlet : outlets) {
    size_t own = kAcross;
    for (const Place& place : places) {
      own = std::max(own, nearness(machine, place, machine.find_nic(outlet.interface)->place));
    }
    if (own > best) {
      best = own;
      nearest.interfaces.clear();
    }
    if (own == best) {
      nearest.interfaces.push_back(outlet.interface);
    }
  }
  nearest.distance = kDistances[std::min<size_t>(best, kSameSwitch)];
  return nearest;
}

// A management port must not win by being near. Whoever writes a file has ruled out the interfaces
// that it leaves out, whereas hwloc does not know a bond, however fast it is.
void keep_candidates(const Machine& machine, std::vector<Outlet>& outlets) {
  const auto is_unplaced = [&](const Outlet& each) { return !machine.find_nic(each.interface); };
  int64_t fastest = 0;
  for (const Outlet& each : outlets) {
    fastest = std::max(fastest, machine.file.empty() || !is_unplaced(each) ? each.megabits : 0);
  }
  std::erase_if(outlets, [&](const Outlet& each) {
    return is_unplaced(each) || (fastest > 0 && 2 * each.megabits <= fastest);
  });
}

}  // namespace

Nearest find_nearest(const Machine& machine, const Site& site, std::vector<Outlet> outlets) {
  const Accelerator* device = machine.find_device(site.pci);
  require(device != nullptr || site.pci.empty() || machine.file.empty() || machine.devices.empty(),
          "topology", "The file ", machine.file, " lacks this rank's device ", site.pci,
          " in the host \"", machine.name, R"(". Add it to "devices".)");
  const Outlet usual = outlets.empty() ? Outlet() : outlets.front();
  keep_candidates(machine, outlets);
  std::vector<std::vector<Place>> before;
  if (device != nullptr) {
    for (const Accelerator* other = machine.devices.data(); other != device; ++other) {
      before.push_back({other->place});
    }
  } else {
    for (const Cores& cores : site.earlier) {
      before.push_back(places_of(machine, cores));
    }
  }
  Nearest nearest = nearest_to(
      machine, device ? std::vector{device->place} : places_of(machine, site.cores), outlets);
  const auto beats_usual = [&](const Outlet& each) {
    return each.megabits > usual.megabits &&
           std::ranges::count(nearest.interfaces, each.interface) > 0;
  };
  // A bond or a VLAN may be as near, for all that hwloc knows.
  if (machine.file.empty() && !machine.find_nic(usual.interface) &&
      std::ranges::none_of(outlets, beats_usual)) {
    return {};
  }
  for (const auto& places : before) {
    if (!outlets.empty() && nearest_to(machine, places, outlets).interfaces == nearest.interfaces) {
      nearest.own = (nearest.own + 1) % nearest.interfaces.size();
    }
  }
  return nearest;
}

}  // namespace plait::comm::hardware
