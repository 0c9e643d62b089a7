#include "layout/placements.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "base/text.h"

namespace plait::layout {

Placements normalised(Placements placements) {
  const Placements given = placements;
  for (size_t axis = 0; axis < given.size(); ++axis) {
    int& order = placements[axis].order = 0;
    for (size_t other = 0; other < given.size() && given[axis].is_shard(); ++other) {
      if (given[other].is_shard() && given[other].dim == given[axis].dim &&
          std::pair(given[other].order, other) < std::pair(given[axis].order, axis)) {
        ++order;
      }
    }
  }
  return placements;
}

Placements checked(Placements placements, int dims, size_t axes, std::string_view operation) {
  require(placements.size() == axes, operation, "There are ", placements.size(),
          " placements for a mesh of ", axes, " axes. Give one for each axis.");
  const auto first = std::ranges::find_if(placements, &Placement::is_partial);
  for (Placement& placement : placements) {
    if (placement.is_shard()) {
      require(-dims <= placement.dim && placement.dim < dims, operation, "Shard(", placement.dim,
              ") does not fit a tensor of ", dims, " dims.");
      placement.dim += placement.dim < 0 ? dims : 0;
    } else if (placement.is_partial() && placement.reduction != first->reduction &&
               !(is_linear(placement.reduction) && is_linear(first->reduction))) {
      fail<UsageError>(operation, "The reductions of ", describe(placements),
                       " do not commute. Reduce one of them first.");
    }
  }
  return normalised(std::move(placements));
}

int cuts_of(const Placements& placements, int dim) {
  return static_cast<int>(std::ranges::count_if(
      placements, [dim](const Placement& each) { return each.is_shard() && each.dim == dim; }));
}

Box local_box(const Shape& shape, const Placements& placements, const PerAxis& sizes,
              const PerAxis& coordinates) {
  Box box = whole_box(shape);
  for (int order = 0; std::cmp_less(order, placements.size()); ++order) {
    for (size_t axis = 0; axis < placements.size(); ++axis) {
      if (placements[axis].is_shard() && placements[axis].order == order) {
        Range& range = box[placements[axis].dim];
        const Range share = shard_range(range.size, sizes[axis], coordinates[axis]);
        range = {range.offset + share.offset, share.size};
      }
    }
  }
  return box;
}

Placements without_partials(Placements placements) {
  std::ranges::replace_if(placements, &Placement::is_partial, Replicate());
  return placements;
}

Placements abridged(const Placements& placements) {
  Placements plain = placements;
  for (Placement& placement : plain) {
    placement.order = 0;
  }
  return normalised(plain) == normalised(placements) ? plain : placements;
}

std::string describe(const Placements& placements) {
  constexpr std::array kNames = {"sum", "avg", "max", "min"};
  const auto name = [&](const Placement& placement) {
    const auto& [kind, reduction, dim, order] = placement;
    if (placement.is_shard()) {
      return concat("Shard(", dim, order > 0 ? concat(", order=", order) : "", ')');
    }
    return placement.is_replicate()
               ? "Replicate()"
               : concat("Partial(", kNames.at(static_cast<size_t>(reduction)), ')');
  };
  return '(' + listed(abridged(placements), name) + ')';
}

}  // namespace plait::layout
