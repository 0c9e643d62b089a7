// How some of a group's ranks agree to form a new one. They meet again through a unique id.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "comm/engine.h"
#include "comm/fabric.h"

namespace plait::comm {

/// Its errors name `operation`. All three must outlive it.
Gather gather_through(Engine& engine, const Group& group, std::string_view operation);

struct Meeting {
  std::string id;
  Group group;
};

/// See Communicator::split and Communicator::shrink.
std::optional<Meeting> agree_on_split(Engine& engine, const Fabric& fabric, int colour, int key);
Meeting agree_on_survivors(const Fabric& fabric, const std::vector<int>& excluded,
                           Duration timeout);

}  // namespace plait::comm
