#include "comm/plugins/shipped.h"

namespace plait::comm {

std::span<const Shipped> shipped_networks() { return {}; }

}  // namespace plait::comm
