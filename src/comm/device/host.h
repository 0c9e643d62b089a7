#pragma once

#include "plait/adaptor.h"

namespace plait::comm {

/// The processor as a device, whose streams finish their work as they get it.
const plait_adaptor_t* host_adaptor();

}  // namespace plait::comm
