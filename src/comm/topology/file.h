// The file that describes hosts in the place of hwloc. docs/topology.md gives its format.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/topology/machine.h"

namespace plait::comm::hardware {

inline constexpr const char* kTopologySetting = "PLAIT_TOPOLOGY";

/// Throws a UsageError that names `file`, the place in it and the remedy.
std::vector<Machine> parse_machines(std::string_view text, const std::string& file);
std::string text_of(const std::vector<Machine>& machines);

/// What the file in PLAIT_TOPOLOGY says of `host`; nothing if that is not set. Throws a UsageError.
std::optional<Machine> written_machine(const std::string& host);

}  // namespace plait::comm::hardware
