#include "comm/net/wiring.h"

#include <sstream>
#include <utility>

#include "base/settings.h"

namespace plait::comm {

Wiring Wiring::agree(Rendezvous& rendezvous, std::shared_ptr<Device> device) {
  Wiring wiring{.device = std::move(device)};
  const auto describe = [&] {
    wiring.wish = InterfaceWish::near(wiring.device ? wiring.device->info().pci : "");
    return concat(
        choice_setting("PLAIT_NET", {"auto", "shm", "tcp", "udp", "shm+udp"}).value_or("auto"), ' ',
        wiring.wish.named ? names_in(*wiring.wish.named).size() : 1);
  };
  for (const std::string& text : rendezvous.step("wiring", describe)) {
    std::string net;
    std::istringstream(text) >> net >> wiring.interfaces.emplace_back(1);
    wiring.is_udp |= net.ends_with("udp");
    wiring.shares_memory.push_back(net != "tcp" && net != "udp");
    wiring.is_one_host |= net == "shm";
  }
  return wiring;
}

std::string Wiring::description() const {
  return needs_relay()
             ? concat(is_udp ? "udp" : "tcp", " on ", std::ranges::max(interfaces), " interfaces")
             : "";
}

}  // namespace plait::comm
