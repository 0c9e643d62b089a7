#pragma once

#include <cstddef>

#include "comm/bootstrap.h"
#include "plait/kernel/layout.h"

namespace plait::comm {

/// Throws the UsageError for what a kernel did wrong in a window of `bytes`.
[[noreturn]] void refuse_mistake(const kernel::layout::Mistake& mistake, const Group& group,
                                 size_t bytes);

}  // namespace plait::comm
