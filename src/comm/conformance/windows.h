#pragma once

#include <cstddef>

#include "comm/communicator.h"

namespace plait::comm {

/// A collective. Makes every one-sided call between every two ranks, on an allocated and on a
/// registered window, which are on the communicator's device if it has one. Returns how many of
/// this rank's checks failed.
size_t count_window_faults(Communicator& communicator);

}  // namespace plait::comm
