// Plait's faster kernels for some of ATen's operators, which compiled graphs call in their place.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace plait::executor {

/// The operator itself if it has none.
c10::OperatorHandle override_of(const c10::OperatorHandle& stock);

}  // namespace plait::executor
