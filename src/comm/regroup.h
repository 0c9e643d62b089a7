// How some of a group's ranks agree to form a new one. They meet again through a unique id.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "comm/engine.h"
#include "comm/fabric.h"

namespace plait::comm {

/// A collective. Returns what `action` returned on each rank. If it throws
/// an Error on any rank, all throw a UsageError with its text.
std::vector<std::string> gather_answers(Engine& engine, const Group& group,
                                        std::string_view operation,
                                        const std::function<std::string()>& action);

struct Meeting {
  std::string id;
  Group group;
};

/// See Communicator::split and Communicator::shrink.
std::optional<Meeting> agree_on_split(Engine& engine, const Fabric& fabric, int colour, int key);
Meeting agree_on_survivors(const Fabric& fabric, const std::vector<int>& excluded,
                           Duration timeout);

}  // namespace plait::comm
