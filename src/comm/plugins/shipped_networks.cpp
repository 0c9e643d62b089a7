#include <array>

#include "comm/net/socket_networks.h"
#include "comm/plugins/shipped.h"

namespace plait::comm {

std::span<const Shipped> shipped_networks() {
  static constexpr auto kAll = std::to_array<Shipped>({
      {.kind = PLAIT_NETWORK_ADAPTOR, .name = "tcp", .linked = tcp_adaptor},
      {.kind = PLAIT_NETWORK_ADAPTOR, .name = "udp", .linked = udp_adaptor},
      {PLAIT_NETWORK_ADAPTOR, "ucx", "ucx", "UCX 1.13 or newer (libucx-dev)"},
      {PLAIT_NETWORK_ADAPTOR, "verbs", "verbs", "rdma-core 35 or newer (libibverbs-dev)"},
      {PLAIT_NETWORK_ADAPTOR, "verbs-uc", "verbs", "rdma-core 35 or newer (libibverbs-dev)"},
  });
  return kAll;
}

}  // namespace plait::comm
