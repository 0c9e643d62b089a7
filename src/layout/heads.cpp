#include "layout/heads.h"

#include <algorithm>

#include "base/error.h"

namespace plait::layout {

HeadShare HeadShare::of(int64_t heads, int64_t key_heads, int ranks, int rank) {
  require(ranks <= heads, "parallel", "parallel.tensor=", ranks, " is more than the model's ",
          heads, " attention heads. Use parallel.tensor=", heads, " or less.");
  const int64_t group = heads / key_heads;
  const Range queries = even_range(heads, ranks, rank);
  const int64_t first = queries.offset / group;
  HeadShare share{.queries = queries,
                  .keys = {first, (queries.end() - 1) / group - first + 1},
                  .owns_keys = key_heads % ranks == 0,
                  .key_of_query = {}};
  const int64_t local_group = queries.size / share.keys.size;
  bool is_regular = queries.size % share.keys.size == 0;
  for (int64_t query = 0; query < queries.size; ++query) {
    share.key_of_query.push_back((queries.offset + query) / group - first);
    is_regular = is_regular && share.key_of_query.back() == query / local_group;
  }
  if (is_regular) {
    share.key_of_query.clear();
  }
  return share;
}

std::vector<int64_t> HeadShare::cached_heads() const {
  std::vector<int64_t> cached(key_of_query.empty() ? keys.size : key_of_query.size());
  for (size_t index = 0; index < cached.size(); ++index) {
    cached[index] = keys.offset + (key_of_query.empty() ? index : key_of_query[index]);
  }
  return cached;
}

std::vector<HeadRoute> route_cache(int64_t heads, int64_t key_heads, int sources, int targets,
                                   int target) {
  const HeadShare own = HeadShare::of(heads, key_heads, targets, target);
  const auto count = std::ssize(own.cached_heads());
  std::vector<HeadRoute> routes;
  int source = 0;
  HeadShare theirs = HeadShare::of(heads, key_heads, sources, source);
  for (int64_t to = 0; to < count; ++to) {
    const int64_t query = own.queries.offset + to * (own.queries.size / count);
    while (query >= theirs.queries.end()) {
      theirs = HeadShare::of(heads, key_heads, sources, ++source);
    }
    const int64_t from =
        (query - theirs.queries.offset) / (theirs.queries.size / std::ssize(theirs.cached_heads()));
    if (!routes.empty() && routes.back().source == source &&
        routes.back().from + routes.back().count == from) {
      ++routes.back().count;
    } else {
      routes.push_back({source, from, to, 1});
    }
  }
  return routes;
}

}  // namespace plait::layout
