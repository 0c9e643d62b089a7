// Where a host's cores, devices and NICs sit. docs/topology.md explains the terms.
#pragma once

#include <bitset>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace plait::comm::hardware {

/// By the numbers that the kernel gives them. Linux has no more.
using Cores = std::bitset<8192>;

/// Those on which a process may run; 0 is the calling thread. None if it has ended.
Cores cores_of(int pid);
/// "0-3,8"
std::string text_of(const Cores& cores);
std::optional<Cores> parse_cores(std::string_view text);

/// "0000:3b:00.0", also from "3B:00.0" or "00000000:3B:00.0". Empty if `text` is no PCI address.
std::string canonical_pci(const std::string& text);
std::string pci_address(unsigned domain, unsigned bus, unsigned device, unsigned function);

struct NumaNode {
  int node = 0;
  std::optional<int> socket = {};
  Cores cores = {};

  bool operator==(const NumaNode&) const = default;
};

struct Place {
  std::optional<int> numa = {};
  /// Labels of the host bridge, and then of each PCI switch on the way down.
  std::vector<std::string> under = {};

  bool operator==(const Place&) const = default;
};

struct Accelerator {
  std::string pci;
  Place place = {};

  bool operator==(const Accelerator&) const = default;
};

/// It has an interface, an RDMA device or both.
struct Nic {
  std::string interface;
  std::string rdma = {};
  Place place = {};

  bool operator==(const Nic&) const = default;
};

struct Machine {
  std::string name;  ///< In a file, a pattern for names.
  std::vector<NumaNode> numa = {};
  std::vector<Accelerator> devices = {};
  std::vector<Nic> nics = {};
  std::string file = {};  ///< That describes it. Empty if hwloc found it.

  /// Null if there is none.
  const NumaNode* find_node(std::optional<int> node) const;
  const Accelerator* find_device(const std::string& pci) const;
  const Nic* find_nic(const std::string& interface) const;

  bool operator==(const Machine&) const = default;
};

}  // namespace plait::comm::hardware
