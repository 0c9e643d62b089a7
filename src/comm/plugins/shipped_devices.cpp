#include <array>

#include "comm/device/host.h"
#include "comm/plugins/shipped.h"

namespace plait::comm {

std::span<const Shipped> shipped_devices() {
  static constexpr auto kAll = std::to_array<Shipped>({
      {.kind = PLAIT_DEVICE_ADAPTOR, .name = "host", .linked = host_adaptor},
      {PLAIT_DEVICE_ADAPTOR, "opencl", "opencl", "OpenCL's headers and loader"},
      {PLAIT_DEVICE_ADAPTOR, "cuda", "accelerators"},
      {PLAIT_DEVICE_ADAPTOR, "hip", "accelerators"},
      {PLAIT_DEVICE_ADAPTOR, "musa", "accelerators"},
      {PLAIT_DEVICE_ADAPTOR, "maca", "accelerators"},
      {PLAIT_DEVICE_ADAPTOR, "tops", "accelerators"},
      {PLAIT_DEVICE_ADAPTOR, "tx", "accelerators"},
      {PLAIT_DEVICE_ADAPTOR, "cnrt", "accelerators"},
      {PLAIT_DEVICE_ADAPTOR, "ascend", "accelerators"},
  });
  return kAll;
}

}  // namespace plait::comm
