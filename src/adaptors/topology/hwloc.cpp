#include <hwloc.h>

#include <algorithm>
#include <memory>

#include "base/error.h"
#include "comm/topology/discovery.h"

namespace plait::comm::hardware {
namespace {

using Tree = std::unique_ptr<hwloc_topology, void (*)(hwloc_topology_t)>;

Tree load_tree() {
  const auto check = [](int status) {
    require(status == 0, "topology", "hwloc cannot examine this host: ", system_error_text(),
            ". Check the HWLOC_* variables, or describe the host in PLAIT_TOPOLOGY.");
  };
  hwloc_topology_t made = nullptr;
  check(hwloc_topology_init(&made));
  Tree tree(made, hwloc_topology_destroy);
  // Linux's own files say all that is needed. These would start a GPU's runtime, open displays,
  // read a list of all vendors, or move this thread to each core in turn. Not all exist everywhere.
  for (const char* name : {"cuda", "nvml", "rsmi", "levelzero", "opencl", "gl", "pci", "x86"}) {
    hwloc_topology_set_components(made, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, name);
  }
  // A NIC has its NUMA node also where a container may not use that node.
  check(hwloc_topology_set_flags(made, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED));
  check(hwloc_topology_set_io_types_filter(made, HWLOC_TYPE_FILTER_KEEP_IMPORTANT));
  check(hwloc_topology_load(made));
  return tree;
}

std::vector<hwloc_obj_t> all_of(const Tree& tree, hwloc_obj_type_t type) {
  std::vector<hwloc_obj_t> objects;
  for (hwloc_obj_t each = nullptr; (each = hwloc_get_next_obj_by_type(tree.get(), type, each));) {
    objects.push_back(each);
  }
  return objects;
}

Cores cores_in(hwloc_const_cpuset_t set) {
  Cores cores;
  for (unsigned core = 0; core < cores.size(); ++core) {
    cores[core] = hwloc_bitmap_isset(set, core) != 0;
  }
  return cores;
}

std::string address_of(const hwloc_obj_attr_u::hwloc_pcidev_attr_s& pci) {
  return pci_address(pci.domain, pci.bus, pci.dev, pci.func);
}

// hwloc gives further memory, such as HBM or CXL, the cores of the nodes that it is near.
void add_nodes(const Tree& tree, Machine& machine) {
  std::vector<hwloc_obj_t> nodes = all_of(tree, HWLOC_OBJ_NUMANODE);
  std::ranges::sort(nodes, {}, &hwloc_obj::os_index);
  Cores taken;
  for (hwloc_obj_t each : nodes) {
    NumaNode node{.node = static_cast<int>(each->os_index),
                  .cores = cores_in(each->cpuset) & ~taken};
    const hwloc_obj* package = hwloc_get_ancestor_obj_by_type(tree.get(), HWLOC_OBJ_PACKAGE, each);
    if (package != nullptr) {
      node.socket = static_cast<int>(package->logical_index);
    }
    if (node.cores.any()) {
      taken |= node.cores;
      machine.numa.push_back(node);
    }
  }
}

Place place_of(const Tree& tree, hwloc_obj_t object, const Machine& machine) {
  Place place;
  const Cores near = cores_in(hwloc_get_non_io_ancestor_obj(tree.get(), object)->cpuset);
  for (const NumaNode& node : machine.numa) {
    if (near.any() && (near & ~node.cores).none()) {
      place.numa = node.node;
    }
  }
  std::vector<const hwloc_obj_attr_u::hwloc_bridge_attr_s*> bridges;
  for (const hwloc_obj* above = object->parent; above != nullptr; above = above->parent) {
    if (above->type == HWLOC_OBJ_BRIDGE) {
      bridges.insert(bridges.begin(), &above->attr->bridge);
    }
  }
  // The host bridge and its root port, then each switch's upstream and downstream port.
  for (size_t level = 0; level < bridges.size(); level += 2) {
    const auto& below = bridges[level]->downstream.pci;
    const std::string bus = pci_address(below.domain, below.secondary_bus, 0, 0);
    place.under.push_back(level == 0 ? bus.substr(0, bus.rfind(':'))
                                     : address_of(bridges[level]->upstream.pci));
  }
  return place;
}

// A display controller other than a server's console, a co-processor or a processing accelerator.
bool is_accelerator(const hwloc_obj_attr_u::hwloc_pcidev_attr_s& pci) {
  constexpr unsigned kAspeed = 0x1a03;
  constexpr unsigned kMatrox = 0x102b;
  const unsigned kind = pci.class_id >> 8;
  return (kind == 0x03 && pci.vendor_id != kAspeed && pci.vendor_id != kMatrox) ||
         pci.class_id == 0x0b40 || kind == 0x12;
}

bool is_a(const hwloc_obj* object, hwloc_obj_osdev_type_t type) {
  return object->type == HWLOC_OBJ_OS_DEVICE && object->attr->osdev.type == type;
}

// The name of that kind of OS device on the same PCI function, if there is one.
std::string name_beside(const hwloc_obj* object, hwloc_obj_osdev_type_t type) {
  if (object->parent->type == HWLOC_OBJ_PCI_DEVICE) {
    for (const hwloc_obj* each = object->parent->io_first_child; each; each = each->next_sibling) {
      if (is_a(each, type) && each->name != nullptr) {
        return each->name;
      }
    }
  }
  return "";
}

}  // namespace

void plait_discover(Machine& machine) {
  const Tree tree = load_tree();
  add_nodes(tree, machine);
  for (hwloc_obj_t each : all_of(tree, HWLOC_OBJ_PCI_DEVICE)) {
    if (is_accelerator(each->attr->pcidev)) {
      machine.devices.push_back({address_of(each->attr->pcidev), place_of(tree, each, machine)});
    }
  }
  for (hwloc_obj_t each : all_of(tree, HWLOC_OBJ_OS_DEVICE)) {
    if (each->name != nullptr && is_a(each, HWLOC_OBJ_OSDEV_NETWORK)) {
      machine.nics.push_back({each->name, name_beside(each, HWLOC_OBJ_OSDEV_OPENFABRICS),
                              place_of(tree, each, machine)});
    } else if (each->name != nullptr && is_a(each, HWLOC_OBJ_OSDEV_OPENFABRICS) &&
               name_beside(each, HWLOC_OBJ_OSDEV_NETWORK).empty()) {
      machine.nics.push_back({"", each->name, place_of(tree, each, machine)});
    }
  }
}

}  // namespace plait::comm::hardware
