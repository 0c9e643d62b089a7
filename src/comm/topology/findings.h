// What `plait doctor` says of this host's hardware, and of the adaptors that reach it. Other
// people's libraries are loaded only in forked children.
#pragma once

#include <span>

#include "comm/plugins/registry.h"
#include "comm/topology/apart.h"

namespace plait::comm::hardware {

/// The host, each NUMA node and device with its nearest NICs, and each NIC.
Findings examine_topology(Duration patience);

/// Throws an Error unless the adaptor could serve a job. Returns " (2)" for two devices, or "".
std::string try_adaptor(const Shipped& adaptor);
using Trial = std::function<std::string(const Shipped&)>;

/// For each kind those that are usable, then the others, together where they have the same cause.
/// Only one that crashes or hangs is a problem.
Findings examine_adaptors(std::span<const Shipped> adaptors, Duration patience,
                          const Trial& trial = try_adaptor);

}  // namespace plait::comm::hardware
