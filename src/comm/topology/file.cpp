#include "comm/topology/file.h"

#include <fnmatch.h>

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/settings.h"
#include "base/text.h"

namespace plait::comm::hardware {
namespace {

constexpr int kFileVersion = 1;
constexpr size_t kMostFileBytes = size_t{1} << 20;

JsonFile topology_file(const std::string& name) { return {"topology", name}; }

NumaNode read_node(const JsonValue& entry, const Machine& machine) {
  entry.expect_keys({"node", "socket", "cores"});
  NumaNode node{entry["node"].whole_number()};
  entry["node"].expect(machine.find_node(node.node) == nullptr, "List each node once.");
  node.socket = entry.has("socket") ? std::optional(entry["socket"].whole_number()) : std::nullopt;
  const JsonValue cores = entry["cores"];
  const auto parsed = parse_cores(cores.text());
  cores.expect(parsed.has_value(), "Write numbers below ", Cores().size(), " as in \"0-3,8\".");
  node.cores = *parsed;
  for (const NumaNode& other : machine.numa) {
    cores.expect((other.cores & node.cores).none(), "Node ", other.node,
                 " has some of them too. Give each core to one node.");
  }
  return node;
}

Place read_place(const JsonValue& entry, const Machine& machine) {
  Place place;
  if (entry.has("numa")) {
    place.numa = entry["numa"].whole_number();
    entry["numa"].expect(machine.find_node(place.numa) != nullptr,
                         "Give a node from the host's \"numa\", or leave it out.");
  }
  for (const JsonValue& label : entry.items_if_any("under")) {
    place.under.push_back(label.word());
  }
  return place;
}

Machine read_machine(const JsonValue& host) {
  host.expect_keys({"name", "numa", "devices", "nics"});
  Machine machine{.name = host["name"].word(), .file = host.file.name};
  for (const JsonValue& entry : host.items_if_any("numa")) {
    machine.numa.push_back(read_node(entry, machine));
  }
  for (const JsonValue& entry : host.items_if_any("devices")) {
    entry.expect_keys({"pci", "numa", "under"});
    const std::string pci = canonical_pci(entry["pci"].text());
    entry["pci"].expect(!pci.empty(), "Write a PCI address, as in \"0000:3b:00.0\".");
    entry["pci"].expect(machine.find_device(pci) == nullptr, "List each device once.");
    machine.devices.push_back({pci, read_place(entry, machine)});
  }
  for (const JsonValue& entry : host.items_if_any("nics")) {
    entry.expect_keys({"interface", "rdma", "numa", "under"});
    Nic nic{"", entry.has("rdma") ? entry["rdma"].word() : "", read_place(entry, machine)};
    if (entry.has("interface") || nic.rdma.empty()) {
      nic.interface = entry["interface"].word();
      entry["interface"].expect(machine.find_nic(nic.interface) == nullptr,
                                "List each interface once.");
    }
    machine.nics.push_back(std::move(nic));
  }
  return machine;
}

// Leaves out the parts that are empty.
std::string joined(std::vector<std::string> parts) {
  std::erase(parts, "");
  return listed(parts);
}

std::string field(const char* key, const std::string& word) {
  return word.empty() ? "" : concat('"', key, "\": ", json_text(word));
}

std::string field(const char* key, std::optional<int> number) {
  return number ? concat('"', key, "\": ", *number) : "";
}

std::string fields(const Place& place) {
  const std::string under = listed(place.under, json_text);
  return joined({field("numa", place.numa), under.empty() ? "" : "\"under\": [" + under + ']'});
}

std::string fields(const NumaNode& node) {
  return joined({field("node", node.node), field("socket", node.socket),
                 "\"cores\": " + json_text(text_of(node.cores))});
}

std::string fields(const Accelerator& device) {
  return joined({field("pci", device.pci), fields(device.place)});
}

std::string fields(const Nic& nic) {
  return joined({field("interface", nic.interface), field("rdma", nic.rdma), fields(nic.place)});
}

// An item on each line.
template <class Item>
std::string list_field(const char* key, const std::vector<Item>& items) {
  const std::string lines =
      listed(items, [](const Item& item) { return "\n        {" + fields(item) + '}'; }, ",");
  return concat(",\n      \"", key, "\": [", lines, lines.empty() ? "]" : "\n      ]");
}

}  // namespace

std::vector<Machine> parse_machines(std::string_view text, const std::string& file) {
  if (text.size() > kMostFileBytes) {
    topology_file(file).refuse(" has more than ", kMostFileBytes,
                               " bytes. Describe equal hosts once, with a name such as \"gpu*\".");
  }
  const JsonFile source = topology_file(file);
  const nlohmann::json json = source.parse(text);
  const JsonValue root{json, source};
  root.expect(json.is_object(), "Write an object, as `plait doctor --topology` does.");
  root.expect_version(kFileVersion);
  root.expect_keys({"version", "hosts"});
  std::vector<Machine> machines;
  for (const JsonValue& host : root.items_if_any("hosts")) {
    Machine machine = read_machine(host);
    host["name"].expect(std::ranges::count(machines, machine.name, &Machine::name) == 0,
                        "List each host once.");
    machines.push_back(std::move(machine));
  }
  root.expect(!machines.empty(), "Describe at least one host in \"hosts\".");
  return machines;
}

std::string text_of(const std::vector<Machine>& machines) {
  const auto host = [](const Machine& machine) {
    return concat("\n    {\n      ", field("name", machine.name), list_field("numa", machine.numa),
                  list_field("devices", machine.devices), list_field("nics", machine.nics),
                  "\n    }");
  };
  return concat("{\n  \"version\": ", kFileVersion, ",\n  \"hosts\": [",
                listed(machines, host, ","), "\n  ]\n}\n");
}

std::optional<Machine> written_machine(const std::string& host) {
  const auto file = text_setting(kTopologySetting);
  if (!file) {
    return std::nullopt;
  }
  const std::string text = topology_file(*file).contents(
      kMostFileBytes, concat("Put it on every host, or unset ", kTopologySetting, '.'));
  for (Machine& machine : parse_machines(text, *file)) {
    for (const std::string& name : {host, host.substr(0, host.find('.'))}) {
      if (fnmatch(machine.name.c_str(), name.c_str(), FNM_CASEFOLD) == 0) {
        return std::move(machine);
      }
    }
  }
  topology_file(*file).refuse(" has no host whose name matches ", host,
                              ". Add one, or name one \"*\", which matches any.");
}

}  // namespace plait::comm::hardware
