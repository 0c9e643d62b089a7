#include "comm/topology/discovery.h"

#include <sys/utsname.h>

#include "base/error.h"
#include "comm/plugins/registry.h"

namespace plait::comm::hardware {

std::string host_name() {
  utsname system{};
  uname(&system);
  return system.nodename;
}

const Machine& found_machine() {
  static Machine machine{host_name()};
  static const std::string failure = [] {
    try {
      decltype(&plait_discover) discover = nullptr;
      load_module("hwloc", "hwloc 2 (libhwloc-dev)").bind(discover, "plait_discover");
      discover(machine);
      return std::string();
    } catch (const Error& error) {
      return std::string(error.message());
    }
  }();
  require(failure.empty(), "topology", failure);
  return machine;
}

}  // namespace plait::comm::hardware
