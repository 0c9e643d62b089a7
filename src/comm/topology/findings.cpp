#include "comm/topology/findings.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "comm/device/device.h"
#include "comm/net/interfaces.h"
#include "comm/net/network.h"
#include "comm/topology/discovery.h"
#include "comm/topology/file.h"
#include "plait/library_adaptor.h"

namespace plait::comm::hardware {
namespace {

void add_to(std::string& list, const std::string& item) {
  list += (list.empty() || item.empty() ? "" : ", ") + item;
}

std::string describe(const Place& place) {
  return concat("NUMA node ", place.numa ? concat(*place.numa) : "unknown",
                place.under.empty() ? "" : ", under ", listed(place.under, {}, " > "));
}

std::string describe(const Nearest& nearest) {
  const std::string names = listed(nearest.interfaces);
  return names.empty() ? "" : concat("; nearest ", names, " (", nearest.distance, ')');
}

Findings describe(const Machine& machine) {
  std::vector<Interface> all = list_interfaces();
  std::ranges::stable_partition(all, &Interface::has_default_route);
  const std::vector<Outlet> outlets = outlets_of(machine, all);
  Findings findings = {{"host", machine.file.empty() ? machine.name + ", as hwloc finds it"
                                                     : concat(host_name(), ", as \"", machine.name,
                                                              "\" in ", machine.file)}};
  for (const NumaNode& node : machine.numa) {
    findings.push_back(
        {concat("NUMA node ", node.node),
         concat(node.socket ? concat("socket ", *node.socket, ", ") : "",
                node.cores.any() ? "cores " + text_of(node.cores) +
                                       describe(find_nearest(machine, {"", node.cores}, outlets))
                                 : "no cores")});
  }
  for (const Accelerator& device : machine.devices) {
    findings.push_back(
        {device.pci, concat("device; ", describe(device.place),
                            describe(find_nearest(machine, {device.pci}, outlets)))});
  }
  for (const Nic& nic : machine.nics) {
    std::string text = "NIC";
    add_to(text, nic.rdma.empty() ? "" : "RDMA device " + nic.rdma);
    if (const auto outlet = std::ranges::find(outlets, nic.interface, &Outlet::interface);
        outlet == outlets.end()) {
      add_to(text, nic.interface.empty() ? "no interface" : "down or without an address");
    } else if (outlet->megabits > 0) {
      add_to(text, concat(static_cast<double>(outlet->megabits) / 1000, " Gbit/s"));
    }
    findings.push_back({nic.interface.empty() ? nic.rdma : nic.interface,
                        concat(text, "; ", describe(nic.place))});
  }
  return findings;
}

// Loopback comes first in the list, and the last failure says most.
void open_any_port(const std::string& name) {
  Network network(name);
  std::vector<Interface> all = list_interfaces();
  std::erase_if(all, [](const Interface& each) {
    return !each.may_reach_others() && !(each.is_up && each.is_loopback);
  });
  for (const Interface& each : all) {
    try {
      network.port_at(each.address);
      return;
    } catch (const Error&) {
      if (&each == &all.back()) {
        throw;
      }
    }
  }
  fail(name, "No interface is up.");
}

constexpr const char* kUsable = "usable";
constexpr const char* kLacksLibrary = "library missing";
constexpr const char* kNotBuilt = "not built";

// Its subject is one of the three above, or else the adaptor's name. A failure crosses a C table as
// text, so the words of load_module and SharedObject tell the causes apart.
Finding probe(const Shipped& adaptor, const Trial& trial) {
  const std::string name(adaptor.name);
  try {
    return {kUsable, name + trial(adaptor)};
  } catch (const Error& error) {
    std::string cause(error.message());
    if (const std::string own = concat("In the ", name, " adaptor: "); cause.starts_with(own)) {
      cause.erase(0, own.size());
    }
    if (cause.starts_with("This build of Plait has no") && !adaptor.needs.empty()) {
      return {kNotBuilt, std::string(adaptor.needs)};
    }
    constexpr std::string_view kLoading = "Cannot load ";
    if (const size_t found = cause.find(kLoading); found != std::string::npos) {
      const size_t start = found + kLoading.size();
      const std::string file = cause.substr(start, cause.find(" (", start) - start);
      if (file.find('/') == std::string::npos) {
        return {kLacksLibrary, concat(name, " (", file, ')')};
      }
    }
    return {name, cause};
  }
}

}  // namespace

std::string try_adaptor(const Shipped& adaptor) {
  const std::string name(adaptor.name);
  if (adaptor.kind == PLAIT_DEVICE_ADAPTOR) {
    const int devices = count_devices(load_device_adaptor(name));
    require(devices > 0, name, "Its runtime finds no device.");
    return concat(" (", devices, ')');
  }
  if (adaptor.kind == PLAIT_LIBRARY_ADAPTOR) {
    const Adaptor<plait_library_adaptor_t> library(adaptor.kind, name);
    succeed(library.head, library.load(library.self));
  } else {
    open_any_port(name);
  }
  return "";
}

Findings examine_topology(Duration patience) {
  return check_apart("topology", patience, []() -> Findings {
    if (const auto machine = written_machine(host_name())) {
      return describe(*machine);
    }
    try {
      found_machine();
    } catch (const UsageError& error) {
      return {{"unknown", std::string(error.message())}};
    }
    return describe(found_machine());
  });
}

Findings examine_adaptors(std::span<const Shipped> adaptors, Duration patience,
                          const Trial& trial) {
  std::map<plait_adaptor_kind_t, std::string> usable;
  std::map<std::string, std::string> unbuilt;  // By what they need.
  std::string lacking;
  Findings others;
  for (const Shipped& adaptor : adaptors) {
    const std::string name(adaptor.name);
    const Finding found =
        check_apart(name, patience, [&] { return Findings{probe(adaptor, trial)}; }).at(0);
    if (found.subject == kUsable) {
      add_to(usable[adaptor.kind], found.text);
    } else if (found.subject == kNotBuilt) {
      add_to(unbuilt[found.text], name);
    } else if (found.subject == kLacksLibrary) {
      add_to(lacking, found.text);
    } else if (!others.empty() && others.back().text == found.text && !found.is_problem) {
      add_to(others.back().subject, name);
    } else {
      others.push_back(found);
    }
  }
  Findings findings;
  for (const auto& [kind, names] : usable) {
    findings.push_back({concat(name_of_kind(kind), " adaptors"), names});
  }
  for (const auto& [needs, names] : unbuilt) {
    findings.push_back({kNotBuilt, concat(names, ". Install ", needs, ", and rebuild Plait.")});
  }
  if (!lacking.empty()) {
    findings.push_back({kLacksLibrary, lacking});
  }
  findings.insert(findings.end(), others.begin(), others.end());
  return findings;
}

}  // namespace plait::comm::hardware
