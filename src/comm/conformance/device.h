#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/device/device.h"

namespace plait::comm {

/// Holds one device to the contract of plait/device_adaptor.h, but for what takes two processes.
/// Returns the names of the checks, of which those for entries that it lacks are left out. Throws
/// an Error that names the first to fail. `timeout` limits each wait.
std::vector<std::string> check_device(const std::shared_ptr<Device>& device, Duration timeout);

}  // namespace plait::comm
