// Chooses addresses from the host's interfaces. What its name resolves to is often loopback, and
// plays no part.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "comm/net/address.h"
#include "comm/topology/nearest.h"

namespace plait::comm {

class Rendezvous;

inline constexpr const char* kInterfaceSetting = "PLAIT_INTERFACE";
/// Its value that names no interface, but asks for all the NICs that are equally nearest.
inline constexpr const char* kAllNearest = "nearest";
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
  bool may_reach_others() const { return is_up && !is_loopback && !address.is_link_local(); }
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
  /// Of a rank whose device has that PCI address, which may be empty. Without its `rendezvous` it
  /// takes itself for the first rank of its host, in a job that has others. Throws a UsageError.
  static InterfaceWish near(const std::string& pci, const Rendezvous* rendezvous = nullptr);

  std::optional<std::string> named;  ///< As PLAIT_INTERFACE lists them.
  std::optional<hardware::Site> site = {};
};

/// If the wish names none, the NIC that is nearest to its site comes first, and the others stay.
std::vector<Interface> choose_interfaces(const std::vector<Interface>& all, Scope scope,
                                         const InterfaceWish& wish);

/// Those of `all` that may be a rank's nearest. Throws a UsageError if a file gives `machine` an
/// interface that this host lacks.
std::vector<hardware::Outlet> outlets_of(const hardware::Machine& machine,
                                         const std::vector<Interface>& all);

/// Where a rank listens.
struct OfferedEndpoint {
  Endpoint endpoint;
  bool is_bridge = false;

  bool operator==(const OfferedEndpoint&) const = default;
};

/// The order in which a host with the interfaces `own` tries another's `offers`.
std::vector<Endpoint> order_offers(std::vector<OfferedEndpoint> offers,
                                   const std::vector<Interface>& own);
/// Moves to the front the first of those that share most leading bits with `model`, if there is
/// one.
void prefer_alike(std::vector<Endpoint>& endpoints, const std::optional<Address>& model);

}  // namespace plait::comm
