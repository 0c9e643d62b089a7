#include "backend/accelerator.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>

#include <map>
#include <mutex>

#include "base/error.h"
#include "base/settings.h"

namespace plait::backend {
namespace {

constexpr const char* kDeviceSetting = "PLAIT_DEVICE";

std::string adaptor_for(c10::DeviceType type) {
  if (const auto named = text_setting(kDeviceSetting); named && *named != "auto") {
    return *named;
  }
  static const std::map<std::string, std::string> adaptors = {
      {"cuda", at::globalContext().hasROCM() ? "hip" : "cuda"},
      {"npu", "ascend"},
      {"mlu", "cnrt"},
      {"musa", "musa"},
      {"gcu", "tops"}};
  const std::string name = c10::DeviceTypeName(type, /*lower_case=*/true);
  require(adaptors.contains(name), "device", "The plait backend knows no adaptor for ", name,
          " tensors. Set ", kDeviceSetting, " to its name or path.");
  return adaptors.at(name);
}

}  // namespace

comm::Equipment equipment_of_setting() {
  const auto setting = text_setting(kDeviceSetting);
  if (!setting) {
    return {};
  }
  const auto type = at::accelerator::getAccelerator(/*checked=*/false);
  require(type && at::accelerator::deviceCount() > 0, "device", kDeviceSetting, '=', *setting,
          ", but torch sees no accelerator. Unset it on this host.");
  return {comm::Device::open(adaptor_for(*type), at::accelerator::getDeviceIndex())};
}

void serve(comm::Communicator& communicator, c10::Device device) {
  if (const auto own = communicator.device(); own && own->index() == device.index()) {
    return;
  }
  communicator.adopt(comm::Device::open(adaptor_for(device.type()), device.index()));
  static std::once_flag told;
  std::call_once(told, [&] {
    notify("device", concat("The plait backend stages the tensors of ", device,
                            " through the host. To keep them on the devices of a node, set ",
                            kDeviceSetting, "=auto, and choose the device before making groups."));
  });
}

}  // namespace plait::backend
