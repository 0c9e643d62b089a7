#include "comm/topology/machine.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>

#include "base/error.h"

namespace plait::comm::hardware {
namespace {

// Takes numbers and marks off the front of a text.
struct Scanner {
  std::string_view rest;

  bool take(char mark) {
    skip_spaces();
    const bool is_there = rest.starts_with(mark);
    rest.remove_prefix(is_there ? 1 : 0);
    return is_there;
  }

  bool take(unsigned& number, int base) {
    skip_spaces();
    const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), number, base);
    rest.remove_prefix(end - rest.data());
    return error == std::errc();
  }

  bool is_done() {
    skip_spaces();
    return rest.empty();
  }

  void skip_spaces() { rest.remove_prefix(std::min(rest.size(), rest.find_first_not_of(' '))); }
};

template <class Item, class Key, class Member>
const Item* find_by(const std::vector<Item>& items, const Key& key, Member member) {
  const auto found = std::ranges::find(items, key, member);
  return found == items.end() ? nullptr : &*found;
}

}  // namespace

Cores cores_of(int pid) {
  Cores cores;
  std::array<cpu_set_t, Cores().size() / CPU_SETSIZE> allowed = {};
  sched_getaffinity(pid, sizeof allowed, allowed.data());
  for (size_t core = 0; core < cores.size(); ++core) {
    cores[core] = CPU_ISSET_S(core, sizeof allowed, allowed.data());
  }
  return cores;
}

std::string text_of(const Cores& cores) {
  std::string text;
  for (size_t core = 0; core < cores.size(); ++core) {
    const bool goes_on = core + 1 < cores.size() && cores[core + 1];
    if (cores[core] && (core == 0 || !cores[core - 1])) {
      text += concat(text.empty() ? "" : ",", core);
    } else if (cores[core] && !goes_on) {
      text += concat('-', core);
    }
  }
  return text;
}

std::optional<Cores> parse_cores(std::string_view text) {
  Cores cores;
  for (Scanner scanner{text}; !scanner.is_done();) {
    unsigned first = 0;
    if ((cores.any() && !scanner.take(',')) || !scanner.take(first, 10)) {
      return std::nullopt;
    }
    unsigned last = first;
    if ((scanner.take('-') && !scanner.take(last, 10)) || last < first || last >= cores.size()) {
      return std::nullopt;
    }
    cores |= ~Cores() >> (cores.size() - 1 - (last - first)) << first;
  }
  return cores;
}

std::string canonical_pci(const std::string& text) {
  Scanner scanner{text};
  unsigned domain = 0;
  unsigned bus = 0;
  unsigned device = 0;
  unsigned function = 0;
  const bool is_whole =
      (std::ranges::count(text, ':') == 1 || (scanner.take(domain, 16) && scanner.take(':'))) &&
      scanner.take(bus, 16) && scanner.take(':') && scanner.take(device, 16) && scanner.take('.') &&
      scanner.take(function, 16) && scanner.is_done();
  return is_whole && bus < 256 && device < 32 && function < 8
             ? pci_address(domain, bus, device, function)
             : "";
}

std::string pci_address(unsigned domain, unsigned bus, unsigned device, unsigned function) {
  std::array<char, 40> text = {};
  std::snprintf(text.data(), text.size(), "%04x:%02x:%02x.%x", domain, bus, device, function);
  return text.data();
}

const NumaNode* Machine::find_node(std::optional<int> node) const {
  return node ? find_by(numa, *node, &NumaNode::node) : nullptr;
}

const Accelerator* Machine::find_device(const std::string& pci) const {
  return find_by(devices, canonical_pci(pci), &Accelerator::pci);
}

const Nic* Machine::find_nic(const std::string& interface) const {
  return find_by(nics, interface, &Nic::interface);
}

}  // namespace plait::comm::hardware
