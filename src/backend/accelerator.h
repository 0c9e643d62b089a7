// Between torch's accelerators and the communicator's devices.
#pragma once

#include <c10/core/Device.h>

#include "comm/communicator.h"

namespace plait::backend {

/// For a new group: torch's current accelerator if PLAIT_DEVICE is set, and else no device.
/// Unasked, a group cannot tell whether it will ever see such tensors, and must not take their
/// memory.
comm::Equipment equipment_of_setting();

/// Makes `device` the communicator's if that has none. Throws a UsageError if it has another.
void serve(comm::Communicator& communicator, c10::Device device);

}  // namespace plait::backend
