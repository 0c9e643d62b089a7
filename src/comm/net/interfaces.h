// Chooses addresses from the host's interfaces. What its name resolves to is often loopback, and
// plays no part.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "comm/net/address.h"

namespace plait::comm {

inline constexpr const char* kInterfaceSetting = "PLAIT_INTERFACE";
/// That a rank listens on.
inline constexpr size_t kMostOffers = 8;

/// One address of a network interface.
struct Interface {
  std::string name;
  Address address;
  int prefix = 0;     ///< The subnet's leading bits.
  bool is_up = true;  ///< And has a carrier.
  bool is_loopback = false;
  bool has_default_route = false;

  /// Whether its name is that of a bridge to containers or virtual machines.
  bool is_bridge() const;
};

enum class Scope : uint8_t { kLoopback, kNetwork, kNetworkOrLoopback };

/// Those of the calling thread's network namespace.
std::vector<Interface> list_interfaces();

/// The names or addresses that commas part in `setting`. Throws a UsageError if they are too many.
std::vector<std::string> names_in(const std::string& setting);

/// Where to listen, best first. `setting`, a name or an address, overrides `scope`, and a list of
/// them gives one address for each. Throws a UsageError rather than return none.
std::vector<Interface> choose_interfaces(const std::vector<Interface>& all, Scope scope,
                                         const std::optional<std::string>& setting);

/// Which interfaces a rank wants.
struct InterfaceWish {
  static InterfaceWish of_setting();
  /// Of a rank whose device has that PCI address, which may be empty.
  static InterfaceWish near(const std::string& pci);

  std::optional<std::string> named;  ///< As PLAIT_INTERFACE lists them.
};

std::vector<Interface> choose_interfaces(const std::vector<Interface>& all, Scope scope,
                                         const InterfaceWish& wish);

/// Where a rank listens.
struct OfferedEndpoint {
  Endpoint endpoint;
  bool is_bridge = false;

  bool operator==(const OfferedEndpoint&) const = default;
};

/// The order in which a host with the interfaces `own` tries another's `offers`.
std::vector<Endpoint> order_offers(std::vector<OfferedEndpoint> offers,
                                   const std::vector<Interface>& own);

}  // namespace plait::comm
