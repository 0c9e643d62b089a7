#include "memory/surroundings.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/autocast_mode.h>

#include <algorithm>
#include <mutex>

namespace plait::memory {

std::vector<at::Device> devices_around(at::TensorList tensors) {
  std::vector<at::Device> devices = {at::kCPU};
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined() && !tensor.is_meta() &&
        std::ranges::count(devices, tensor.device()) == 0) {
      devices.push_back(tensor.device());
    }
  }
  // Once fake tensors were used, a CUDA build of torch counts a GPU where there is none.
  const auto kind = at::getAccelerator();
  if (kind && devices.size() == 1 && (kind != at::kCUDA || at::hasCUDA())) {
    const auto& hooks = at::globalContext().getAcceleratorHooksInterface(kind);
    for (c10::DeviceIndex index = 0; index < at::accelerator::deviceCount(); ++index) {
      if (hooks.hasPrimaryContext(index)) {
        devices.emplace_back(*kind, index);
      }
    }
  }
  return devices;
}

RandomState::RandomState(const std::vector<at::Device>& devices) {
  for (const at::Device device : devices) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::scoped_lock lock(generator.mutex());
    states_.emplace_back(generator, generator.get_state());
  }
}

void RandomState::restore() const {
  for (auto [generator, state] : states_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state);
  }
}

AutocastState::AutocastState(const std::vector<at::Device>& devices)
    : caches_(at::autocast::is_autocast_cache_enabled()) {
  for (const at::Device device : devices) {
    if (const c10::DeviceType type = device.type(); at::autocast::is_autocast_available(type)) {
      devices_.push_back(
          {type, at::autocast::is_autocast_enabled(type), at::autocast::get_autocast_dtype(type)});
    }
  }
}

AutocastState AutocastState::without_cache() const {
  AutocastState state = *this;
  state.caches_ = false;
  return state;
}

void AutocastState::restore() const {
  for (const auto& [device, is_on, dtype] : devices_) {
    at::autocast::set_autocast_enabled(device, is_on);
    at::autocast::set_autocast_dtype(device, dtype);
  }
  at::autocast::set_autocast_cache_enabled(caches_);
}

}  // namespace plait::memory
