#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <vector>

#include "compiler/program.h"

namespace plait::executor {

using Values = std::vector<c10::IValue>;

/// Replaces a step's operands by its results, with lists flattened.
using Call = std::function<void(Values&)>;

/// A call of one of torch's operators. Its constant arguments are converted here, once.
Call operator_call(const compiler::Step& step);

}  // namespace plait::executor
