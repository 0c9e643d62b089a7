#pragma once

#include <string>
#include <vector>

#include "comm/communicator.h"

namespace plait::comm {

/// A collective. Runs all eleven calls, on the communicator's device if it has one: every type and
/// reduction, every root and algorithm, in place and not, from no element to several slices. Then
/// it does the same for windows.
///
/// Returns a line for each call. If any rank finds a wrong element, all throw an Error that names
/// the call and that rank.
std::vector<std::string> conform(Communicator& communicator);

}  // namespace plait::comm
