#include "comm/plugins/shipped.h"

namespace plait::comm {

std::span<const Shipped> shipped_libraries() { return {}; }

}  // namespace plait::comm
