#include "comm/net/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <net/route.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <iterator>
#include <memory>
#include <set>
#include <sstream>
#include <tuple>

#include "base/error.h"
#include "base/text.h"
#include "comm/net/descriptor.h"
#include "comm/net/socket.h"

namespace plait::comm {
namespace {

// Where a routing table in /proc keeps each field.
struct RouteColumns {
  const char* path;
  size_t name, mask, flags;
};
constexpr RouteColumns kRoutes4 = {"/proc/thread-self/net/route", 0, 7, 3};
constexpr RouteColumns kRoutes6 = {"/proc/thread-self/net/ipv6_route", 9, 1, 8};

std::set<std::string> names_with_default_route(const RouteColumns& columns) {
  std::set<std::string> names;
  std::ifstream table(columns.path);
  for (std::string line; std::getline(table, line);) {
    std::istringstream words(line);
    const std::vector<std::string> fields(std::istream_iterator<std::string>(words), {});
    if (fields.size() >= 10 && fields[columns.mask].find_first_not_of('0') == std::string::npos &&
        (std::strtoul(fields[columns.flags].c_str(), nullptr, 16) & RTF_REJECT) == 0) {
      names.insert(fields[columns.name]);
    }
  }
  return names;
}

std::string describe(const std::vector<Interface>& all) {
  const std::string text = listed(all, [](const Interface& interface) {
    return concat(interface.name, " (", interface.address, interface.is_up ? "" : ", down",
                  interface.address.is_link_local() ? ", link-local)" : ")");
  });
  return text.empty() ? "no interface with an address" : text;
}

}  // namespace

bool Interface::is_bridge() const {
  constexpr std::array kPrefixes = {"docker",  "br-",  "virbr",  "lxcbr", "lxdbr", "podman", "cni",
                                    "flannel", "cali", "cilium", "kube-", "vmnet", "vboxnet"};
  return std::ranges::any_of(kPrefixes, [&](const char* start) { return name.starts_with(start); });
}

std::vector<Interface> list_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) {
    fail_system_call("list the network interfaces");
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  const auto routed4 = names_with_default_route(kRoutes4);
  const auto routed6 = names_with_default_route(kRoutes6);
  std::vector<Interface> all;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const auto address = Address::from(entry->ifa_addr);
    if (!address) {
      continue;
    }
    const Address mask = Address::from(entry->ifa_netmask).value_or(Address{});
    int prefix = 0;
    for (const uint8_t byte : mask.bytes) {
      prefix += std::popcount(byte);
    }
    all.push_back(
        {.name = entry->ifa_name,
         .address = *address,
         .prefix = prefix,
         .is_up = (entry->ifa_flags & IFF_UP) != 0 && (entry->ifa_flags & IFF_RUNNING) != 0,
         .is_loopback = (entry->ifa_flags & IFF_LOOPBACK) != 0,
         .has_default_route =
             (address->family == AF_INET ? routed4 : routed6).contains(entry->ifa_name)});
  }
  return all;
}

std::vector<std::string> names_in(const std::string& setting) {
  std::vector<std::string> names = split_at_commas(setting);
  require(!names.empty() && names.size() <= kMostOffers, "connect", kInterfaceSetting, '=', setting,
          " names ", names.size(), " interfaces. Name 1 to ", kMostOffers, '.');
  return names;
}

std::vector<Interface> choose_interfaces(const std::vector<Interface>& all, Scope scope,
                                         const std::optional<std::string>& setting) {
  std::vector<Interface> chosen;
  const auto take = [&](const auto& is_wanted) {
    std::ranges::copy_if(all, std::back_inserter(chosen), [&](const Interface& interface) {
      // A link-local IPv6 address means nothing without the interface at the other end.
      return interface.is_up && is_wanted(interface) &&
             (interface.address.family == AF_INET || !interface.address.is_link_local());
    });
    std::ranges::stable_sort(chosen, {}, [](const Interface& interface) {
      return std::tuple(interface.is_bridge(), !interface.has_default_route,
                        interface.address.family != AF_INET);
    });
  };
  if (setting && setting != kAllNearest) {
    const std::vector<std::string> names = names_in(*setting);
    std::vector<Interface> firsts;
    for (const std::string& name : names) {
      chosen.clear();
      take([&](const Interface& interface) {
        return interface.name == name || interface.address == Address::parse(name);
      });
      require(!chosen.empty(), "connect", kInterfaceSetting, '=', *setting,
              names.size() > 1 ? concat(": \"", name, '"') : "",
              " is not a usable interface or address of this host, which has ", describe(all),
              ". Name one that is up, or unset it.");
      firsts.push_back(chosen.front());
    }
    return names.size() > 1 ? firsts : chosen;
  }
  if (scope != Scope::kLoopback) {
    take([](const Interface& interface) { return interface.may_reach_others(); });
  }
  if (scope != Scope::kNetwork && chosen.empty()) {
    // Routers keep public addresses on the loopback interface too.
    take([](const Interface& interface) {
      return interface.address == Address::parse("127.0.0.1") ||
             interface.address == Address::parse("::1");
    });
    chosen.resize(std::min<size_t>(chosen.size(), 1));
  }
  require(!chosen.empty(), "connect", "Found no ",
          scope == Scope::kLoopback ? "loopback interface" : "interface that reaches other hosts",
          ". This host has ", describe(all), ". Bring one up, or set ", kInterfaceSetting,
          " to the name or address to use.");
  return chosen;
}

void prefer_alike(std::vector<Endpoint>& endpoints, const std::optional<Address>& model) {
  for (int bits = 128; model && bits >= 0; --bits) {
    const auto found = std::ranges::find_if(
        endpoints, [&](const Endpoint& each) { return each.address.shares_prefix(*model, bits); });
    if (found != endpoints.end()) {
      std::rotate(endpoints.begin(), found, found + 1);
      return;
    }
  }
}

std::vector<Endpoint> order_offers(std::vector<OfferedEndpoint> offers,
                                   const std::vector<Interface>& own) {
  std::ranges::stable_sort(offers, {}, [&](const OfferedEndpoint& offer) {
    const Address& address = offer.endpoint.address;
    bool is_own = false;  // Every host with Docker has 172.17.0.1.
    bool shares_subnet = false;
    bool shares_family = false;
    for (const Interface& interface : own) {
      is_own |= interface.address == address;
      if (interface.may_reach_others()) {
        shares_subnet |= interface.address.shares_prefix(address, interface.prefix);
        shares_family |= interface.address.family == address.family;
      }
    }
    return std::tuple(is_own, offer.is_bridge, !shares_subnet, !shares_family);
  });
  std::vector<Endpoint> endpoints;
  std::ranges::transform(offers, std::back_inserter(endpoints), &OfferedEndpoint::endpoint);
  return endpoints;
}

}  // namespace plait::comm
