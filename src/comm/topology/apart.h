#pragma once

#include <functional>
#include <string>
#include <vector>

#include "comm/bootstrap.h"

namespace plait::comm::hardware {

/// A line of `plait doctor`.
struct Finding {
  std::string subject;
  std::string text;
  bool is_problem = false;
};
using Findings = std::vector<Finding>;

/// Runs `check` in a forked child whose output is dropped. If that throws, crashes or outlasts
/// `patience`, the result is one problem with `subject`.
Findings check_apart(const std::string& subject, Duration patience,
                     const std::function<Findings()>& check);

}  // namespace plait::comm::hardware
