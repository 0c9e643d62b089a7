#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "comm/measure/race.h"
#include "comm/method.h"

namespace plait::comm {

/// What the search asks of a group of ranks.
struct Track {
  Topology topology;
  std::function<Method(const Call&)> modelled;
  /// Races the methods on one call, in place or not.
  std::function<std::vector<Laps>(const Call&, bool in_place, const std::vector<Method>&, Effort)>
      race;
  std::vector<int> variants = {};  ///< Of a library that can take whole calls.
  bool has_kernel = false;         ///< For all-reduces.
};

/// The call on which a size class is tuned, which is its largest.
Call largest_call(Collective collective, int size_class);

/// The winner of short heats among the schedules, or among the ways of the kernel.
Method fastest_method(const Track& track, const Call& call, bool kernel);

/// The fastest method for a size class, if that is not the cost model's. Among many candidates one
/// wins by luck, so the winner must beat the model's again, clearly, in a race of two. And as it
/// will serve the whole class, it must not lose in place, on a half type or at the class's low end.
std::optional<Method> find_better_method(const Track& track, Collective collective, int size_class);

}  // namespace plait::comm
