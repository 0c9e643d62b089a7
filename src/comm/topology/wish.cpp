// The part of net/interfaces.h that prefers a rank's nearest NICs.
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <atomic>
#include <iterator>
#include <mutex>
#include <set>

#include "base/error.h"
#include "base/settings.h"
#include "base/text.h"
#include "comm/net/descriptor.h"
#include "comm/net/interfaces.h"
#include "comm/rendezvous.h"
#include "comm/topology/discovery.h"
#include "comm/topology/file.h"

namespace plait::comm {
namespace {

// Asks the driver, since /sys may show another network namespace. 0 if it does not say.
int64_t megabits_of(const std::string& name) {
  const Descriptor any([] { return socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0); });
  ethtool_cmd settings = {};
  settings.cmd = ETHTOOL_GSET;
  ifreq request = {};
  name.copy(request.ifr_name, IFNAMSIZ - 1);
  request.ifr_data = reinterpret_cast<char*>(&settings);
  return ioctl(any.number(), SIOCETHTOOL, &request) == 0
             ? std::max(0, static_cast<int32_t>(ethtool_cmd_speed(&settings)))
             : 0;
}

// A group within a job may have one rank of each host, so a process remembers the ranks that it has
// met in larger ones.
std::vector<hardware::Cores> cores_of_earlier_ranks(const Rendezvous& rendezvous) {
  static std::mutex mutex;
  static std::set<int> pids;
  const std::scoped_lock lock(mutex);
  const Group& group = rendezvous.group();
  for (int rank = 0; rank < group.ranks; ++rank) {
    const Process& other = rendezvous.processes()[rank];
    if (group.job_rank(rank) < group.job_rank(group.rank) &&
        other.shares_host_with(rendezvous.processes()[group.rank])) {
      pids.insert(other.pid);
    }
  }
  std::vector<hardware::Cores> cores;
  std::ranges::transform(pids, std::back_inserter(cores), hardware::cores_of);
  return cores;
}

// hwloc is asked only if there is a choice. Unless it `is_needed`, a host may be without it.
hardware::Nearest nearest_among(const std::vector<Interface>& usable, const hardware::Site& site,
                                bool is_needed) {
  auto machine = hardware::written_machine(hardware::host_name());
  std::set<std::string> names;
  for (const Interface& interface : usable) {
    if (interface.may_reach_others() && !interface.is_bridge()) {
      names.insert(interface.name);
    }
  }
  if (!machine && names.size() < 2) {
    return {{names.begin(), names.end()}};
  }
  try {
    machine = machine ? machine : hardware::found_machine();
  } catch (const UsageError& error) {
    const std::string text = concat("Cannot tell which NIC is nearest. ", error.message(),
                                    " Or name interfaces in ", kInterfaceSetting, '.');
    require(!is_needed, "topology", text);
    if (static std::atomic_flag has_said; site.earlier.empty() && !has_said.test_and_set()) {
      notify("topology", text);
    }
    return {};
  }
  return hardware::find_nearest(*machine, site, outlets_of(*machine, usable));
}

// In the order of their names, so that equal hosts pair them alike. One alone needs no naming, and
// so keeps the others behind it.
std::optional<std::string> name_all_nearest(const hardware::Site& site) {
  const auto usable = choose_interfaces(list_interfaces(), Scope::kNetwork, std::nullopt);
  std::vector<std::string> names = nearest_among(usable, site, true).interfaces;
  require(!names.empty(), "topology", kInterfaceSetting, '=', kAllNearest,
          " needs to know where this host's fastest interfaces are. Describe them in ",
          hardware::kTopologySetting, ", or name them instead.");
  std::ranges::sort(names);
  names.resize(std::min(names.size(), kMostOffers));
  return names.size() > 1 ? std::optional(listed(names, {}, ",")) : std::nullopt;
}

}  // namespace

InterfaceWish InterfaceWish::of_setting() {
  const auto setting = text_setting(kInterfaceSetting);
  return {setting == kAllNearest ? std::nullopt : setting};
}

InterfaceWish InterfaceWish::near(const std::string& pci, const Rendezvous* rendezvous) {
  hardware::written_machine(hardware::host_name());  // A bad file is an error in any job.
  InterfaceWish wish = of_setting();
  const auto is_here = [&](const Process& other) {
    return other.shares_host_with(rendezvous->processes().front());
  };
  if (wish.named || (rendezvous && std::ranges::all_of(rendezvous->processes(), is_here))) {
    return wish;
  }
  wish.site = {pci, hardware::cores_of(0)};
  if (rendezvous != nullptr) {
    wish.site->earlier = cores_of_earlier_ranks(*rendezvous);
  }
  if (text_setting(kInterfaceSetting) == kAllNearest) {
    wish.named = name_all_nearest(*wish.site);
  }
  return wish;
}

std::vector<Interface> choose_interfaces(const std::vector<Interface>& all, Scope scope,
                                         const InterfaceWish& wish) {
  std::vector<Interface> chosen = choose_interfaces(all, scope, wish.named);
  if (wish.named || !wish.site || scope == Scope::kLoopback) {
    return chosen;
  }
  // Only one address moves up, so the usual first stays among the offers, and is the next to be
  // tried if this one is silent.
  if (const auto nearest = nearest_among(chosen, *wish.site, false); !nearest.interfaces.empty()) {
    const auto own = std::ranges::find(chosen, nearest.interfaces[nearest.own], &Interface::name);
    std::rotate(chosen.begin(), own, own + 1);
  }
  return chosen;
}

std::vector<hardware::Outlet> outlets_of(const hardware::Machine& machine,
                                         const std::vector<Interface>& all) {
  for (const hardware::Nic& nic : machine.nics) {
    require(
        machine.file.empty() || nic.interface.empty() || if_nametoindex(nic.interface.c_str()) != 0,
        "topology", "The file ", machine.file, " gives the host \"", machine.name,
        "\" the interface ", nic.interface, ", but ", hardware::host_name(),
        " has none of that name. Correct it, or describe this host apart.");
  }
  std::vector<hardware::Outlet> outlets;
  for (const Interface& each : all) {
    if (each.may_reach_others() && (!each.is_bridge() || machine.find_nic(each.name)) &&
        std::ranges::count(outlets, each.name, &hardware::Outlet::interface) == 0) {
      outlets.push_back({each.name, megabits_of(each.name)});
    }
  }
  return outlets;
}

}  // namespace plait::comm
