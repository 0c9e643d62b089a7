#pragma once

#include <cstddef>
#include <vector>

#include "comm/measure/stopwatch.h"
#include "comm/tuning/search.h"
#include "comm/tuning/table.h"

namespace plait::comm {

struct TuningRange {
  /// Those that are not among kTunedCollectives are passed over.
  std::vector<Collective> collectives = {kTunedCollectives.begin(), kTunedCollectives.end()};
  /// Of a call's larger buffer. Every size class that such a call can be in is tuned.
  size_t least_bytes = 8;
  size_t most_bytes = size_t{128} << 20;
};

/// With no variants and no kernel. Both arguments must outlive it.
Track track_of(Communicator& communicator, const Stopwatch& stopwatch);

/// A collective, called with the same range while no work is under way. Times the methods of each
/// size class, and returns the same verdicts on every rank.
///
/// Rank 0 revises the table at its `table_path()`, if it has one, and the communicator goes on with
/// the revised choices. If that cannot be saved, every rank throws the same UsageError.
std::vector<Verdict> tune(Communicator& communicator, const TuningRange& range = {});

}  // namespace plait::comm
