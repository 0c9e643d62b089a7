#include "compiler/ascend/plan.h"

#include "base/arithmetic.h"
#include "compiler/ascend/core.h"
#include "compiler/ascend/tile.h"
#include "compiler/loops/axes.h"

namespace plait::compiler::ascend {
namespace {

/// Fewer elements do not repay starting a copy, or a core.
constexpr int64_t kLeastElements = 1024;

}  // namespace

Plan::Plan(const RowLoops& loops, llvm::ArrayRef<int64_t> hints, int64_t elements, bool may_share)
    : rows(loops.rows.size()) {
  const Nest& first = loops.nests.front();
  const bool is_lone = loops.nests.size() == 1;
  if (is_lone) {
    rows = std::max<size_t>(first.sizes.size(), 1) - 1;
  }
  const auto size_of = [&](size_t axis) {
    return std::max<int64_t>(likely(first.sizes[axis], hints), 1);
  };

  int64_t longest = 1;
  for (const Nest& nest : loops.nests) {
    if (across(nest)) {
      longest = std::max(longest, likely(nest.sizes.back(), hints));
    }
  }
  width = round_up(ceil_div(longest, ceil_div(longest, elements)), kBlockBytes);

  int64_t all_rows = 1;
  for (size_t axis = 0; axis < rows; ++axis) {
    all_rows *= size_of(axis);
    down = down && size_of(*down) > size_of(axis) ? *down : axis;
  }
  if (down) {
    const int64_t fair = std::max(ceil_div(all_rows, kMostCores), kLeastElements / width);
    height = std::min({elements / width, fair, size_of(*down)});
  }
  if (height == 1) {
    down.reset();
  }

  // The axes of a lone nest that it sums are dealt only if the others leave most cores idle.
  std::vector<size_t> kept;
  int64_t tasks = 1, kept_tasks = 1;
  for (size_t axis = 0; axis < (is_lone ? first.sizes.size() : rows); ++axis) {
    if (first.sizes[axis] == 1) {
      continue;
    }
    const int64_t steps = ceil_div(size_of(axis), step(first, axis));
    dealt.push_back(axis);
    tasks *= steps;
    if (llvm::none_of(first.writes,
                      [&](const Access& write) { return write.strides[axis] == 0; })) {
      kept.push_back(axis);
      kept_tasks *= steps;
    }
  }
  if (is_lone && (!may_share || 2 * kept_tasks >= std::min(tasks, kMostCores))) {
    dealt = std::move(kept);
  }
}

std::optional<size_t> Plan::across(const Nest& nest) const {
  return nest.sizes.size() > rows && nest.sizes.back() != 1 ? std::optional(nest.sizes.size() - 1)
                                                            : std::nullopt;
}

int64_t Plan::step(const Nest& nest, size_t axis) const {
  return axis == down ? height : axis == across(nest) ? width : 1;
}

bool Plan::is_partial(const Access& write) const {
  return write.combiner != Combiner::kNone && !is_temporary(write.buffer) &&
         llvm::any_of(dealt, [&](size_t axis) { return write.strides[axis] == 0; });
}

}  // namespace plait::compiler::ascend
