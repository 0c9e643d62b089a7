#pragma once

#include <string>

#include "comm/topology/machine.h"

namespace plait::comm::hardware {

std::string host_name();

/// This host as hwloc finds it, which it is asked once in a process. Throws a UsageError that says
/// why it cannot be.
const Machine& found_machine();

/// The entry of the hwloc plugin, which only the library that it was built with loads. Adds all but
/// the name, or throws an Error.
extern "C" [[gnu::visibility("default")]] void plait_discover(Machine& machine);

}  // namespace plait::comm::hardware
