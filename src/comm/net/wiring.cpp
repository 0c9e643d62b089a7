#include "comm/net/wiring.h"

#include <sstream>
#include <utility>

#include "base/settings.h"
#include "comm/net/network.h"
#include "comm/plugins/shipped.h"

namespace plait::comm {
namespace {

constexpr std::string_view kBesideMemory = "shm+";

// PLAIT_NET.
struct NetSetting {
  std::string network = "tcp";
  bool shares_memory = true;
  bool is_one_host = false;

  static NetSetting own() {
    const std::string text = text_setting("PLAIT_NET").value_or("auto");
    if (text == "auto" || text == "shm") {
      return {.is_one_host = text == "shm"};
    }
    const bool shares_memory = text.starts_with(kBesideMemory);
    const std::string network = text.substr(shares_memory ? kBesideMemory.size() : 0);
    bool is_known = network.find('/') != std::string::npos;
    std::string names;
    for (const Shipped& each : shipped_networks()) {
      is_known |= each.name == network;
      names += concat(each.name, ", ");
    }
    require(is_known, "settings", "PLAIT_NET=", text, " is not possible here. Use one of auto, ",
            "shm, ", names, "or the path of a plugin, or unset it. Put shm+ before a network to ",
            "use it only between hosts.");
    return {network, shares_memory};
  }
};

}  // namespace

Wiring Wiring::agree(Rendezvous& rendezvous, std::shared_ptr<Device> device) {
  Wiring wiring{.device = std::move(device)};
  const auto describe = [&] {
    wiring.wish = InterfaceWish::near(wiring.device ? wiring.device->info().pci : "", &rendezvous);
    const auto [network, shares_memory, is_one_host] = NetSetting::own();
    wiring.network = network;
    const NetworkAdaptor table = load_network_adaptor(network);
    return concat(table.head.name, table.read != nullptr ? " 1 " : " 0 ",
                  network == "tcp" || network == "udp", ' ', shares_memory, ' ', is_one_host, ' ',
                  wiring.wish.named ? names_in(*wiring.wish.named).size() : 1);
  };
  bool is_first_built_in = false;
  bool can_first_read = false;
  for (int rank = 0; const std::string& text : rendezvous.step("wiring", describe)) {
    std::string name;
    bool can_read = false;
    bool is_built_in = false;
    bool shares_memory = false;
    bool is_one_host = false;
    std::istringstream(text) >> name >> can_read >> is_built_in >> shares_memory >> is_one_host >>
        wiring.interfaces.emplace_back(1);
    wiring.shares_memory.push_back(shares_memory);
    wiring.is_one_host |= is_one_host;
    if (rank == 0) {
      wiring.network_name = name;
      is_first_built_in = is_built_in;
      can_first_read = can_read;
    }
    if (is_built_in != is_first_built_in || (!is_built_in && name != wiring.network_name)) {
      rendezvous.refuse<UsageError>(
          concat("The ranks ask for different networks: ", wiring.network_name, " and, on ",
                 rendezvous.group().name(rank), ", ", name, ". Give all the same PLAIT_NET."));
    }
    if (can_read != can_first_read) {
      rendezvous.refuse<UsageError>(concat("The ", name, " adaptor can read memory on some ranks ",
                                           "only. Give all the same build of the plugin."));
    }
    if (is_built_in && name == "udp") {
      wiring.network = wiring.network_name = name;
    }
    ++rank;
  }
  return wiring;
}

std::string Wiring::description() const {
  return needs_relay() ? concat(network_name, " on ", std::ranges::max(interfaces), " interfaces")
                       : "";
}

}  // namespace plait::comm
