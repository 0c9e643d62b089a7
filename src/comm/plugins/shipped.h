#pragma once

#include <span>

#include "comm/plugins/registry.h"

namespace plait::comm {

std::span<const Shipped> shipped_devices();
std::span<const Shipped> shipped_libraries();
std::span<const Shipped> shipped_networks();

}  // namespace plait::comm
