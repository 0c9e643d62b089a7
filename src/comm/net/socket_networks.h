// The networks that need nothing but the kernel.
#pragma once

#include "plait/network_adaptor.h"

namespace plait::comm {

const plait_adaptor_t* tcp_adaptor();
const plait_adaptor_t* udp_adaptor();

}  // namespace plait::comm
