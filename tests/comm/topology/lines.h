#pragma once

#include <string>

#include "comm/job.h"
#include "comm/topology/apart.h"

namespace plait::comm::hardware {

/// A problem starts with "!".
inline std::string lines_of(const Findings& findings) {
  std::string text;
  for (const Finding& each : findings) {
    text += concat(each.is_problem ? "! " : "", each.subject, ": ", each.text, '\n');
  }
  return text;
}

}  // namespace plait::comm::hardware
