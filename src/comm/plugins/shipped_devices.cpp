#include <array>

#include "comm/device/host.h"
#include "comm/plugins/shipped.h"

namespace plait::comm {

std::span<const Shipped> shipped_devices() {
  static constexpr auto kAll = std::to_array<Shipped>({
      {.kind = PLAIT_DEVICE_ADAPTOR, .name = "host", .linked = host_adaptor},
  });
  return kAll;
}

}  // namespace plait::comm
