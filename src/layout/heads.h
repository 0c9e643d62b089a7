#pragma once

#include <vector>

#include "layout/box.h"

namespace plait::layout {

/// The attention heads of one rank under tensor parallelism.
///
/// 9 query heads in 3 groups, on 2 ranks: the first has queries 0-4 and keys 0-1, the second
/// queries 5-8 and keys 1-2. Both need key head 1, so neither can own it.
struct HeadShare {
  static HeadShare of(int64_t heads, int64_t key_heads, int ranks, int rank);

  Range queries;
  Range keys;
  /// Whether the ranks' key heads do not overlap. The same on every rank.
  bool owns_keys;
  /// For each query head, its key head among this rank's. Empty if they form equal groups.
  std::vector<int64_t> key_of_query;

  /// The key head at each index of this rank's cache. If the groups are unequal, that has a copy
  /// for each query head.
  std::vector<int64_t> cached_heads() const;
};

/// Heads that lie side by side in the caches of two ranks.
struct HeadRoute {
  int source;
  int64_t from;  ///< The first one's index in the source's cache,
  int64_t to;    ///< and in the target's.
  int64_t count;
};

/// How rank `target` of `targets` fills its cache from those of `sources` ranks, which may be more
/// or fewer. Of several that have a head it asks the one that has its own queries, so that targets
/// ask different ones.
std::vector<HeadRoute> route_cache(int64_t heads, int64_t key_heads, int sources, int targets,
                                   int target);

}  // namespace plait::layout
