#include "compiler/loops/axes.h"

namespace plait::compiler {
namespace {

constexpr int64_t kLeastHint = 32;
constexpr int64_t kShortestLoop = 16;

/// Also drops axes of size 1.
template <class Key>
void sort_axes(Nest& nest, const Key& key) {
  Axes order;
  for (size_t axis = 0; axis < nest.sizes.size(); ++axis) {
    if (nest.sizes[axis] != 1) {
      order.push_back(axis);
    }
  }
  std::ranges::stable_sort(order, {}, key);
  reorder(nest, order);
}

void split_axis(Nest& nest, size_t axis, const Size& outer) {
  const Size inner = *nest.sizes[axis].divided_by(outer);
  if (inner == 1) {
    return;
  }
  nest.sizes[axis] = inner;
  nest.sizes.insert(nest.sizes.begin() + axis, outer);
  for (Access& access : nest.accesses()) {
    access.strides.insert(access.strides.begin() + axis, access.strides[axis] * inner);
  }
}

/// A reduction goes by what it reads, unless that repeats.
void order_by_memory(Nest& nest, llvm::ArrayRef<int64_t> hints) {
  sort_axes(nest, [](size_t axis) { return axis; });
  if (nest.reduces() && (nest.reads.empty() || llvm::is_contained(nest.reads[0].strides, 0))) {
    return;
  }
  const Sizes strides = (nest.reduces() ? nest.reads : nest.writes)[0].strides;
  sort_axes(nest, [&](size_t axis) { return -likely(strides[axis], hints); });
}

/// Makes the nest pass over a buffer in the order of another, whose strides in it are `walk`.
void follow(Nest& nest, const Access& own, const Sizes& walk, llvm::ArrayRef<int64_t> hints) {
  const auto repeats = std::ranges::find(own.strides, 0);
  if (std::any_of(repeats, own.strides.end(), [](const Size& stride) { return stride != 0; })) {
    return;
  }
  for (const Size& step : walk) {
    for (size_t axis = 0; axis < nest.sizes.size(); ++axis) {
      const auto inner = step.divided_by(own.strides[axis]);
      const auto outer = inner ? nest.sizes[axis].divided_by(*inner) : std::nullopt;
      if (outer && *outer != 1) {
        split_axis(nest, axis, *outer);
        break;
      }
    }
  }
  sort_axes(nest, [&](size_t axis) {
    const int64_t stride = likely(own.strides[axis], hints);
    size_t place = walk.size();
    for (int64_t best = 0; const auto [index, each] : llvm::enumerate(walk)) {
      if (const int64_t step = likely(each, hints); step > best && step <= stride) {
        best = step;
        place = index;
      }
    }
    return std::pair(place, -stride);
  });
}

/// The largest nest keeps its order, and passes it on through the buffers that connect nests.
void order_alike(std::vector<Nest>& nests, const llvm::DenseSet<mlir::Value>& written,
                 llvm::ArrayRef<int64_t> hints) {
  std::vector<Nest*> left;
  for (Nest& nest : nests) {
    order_by_memory(nest, hints);
    left.push_back(&nest);
  }
  std::ranges::stable_sort(left, {}, [&](Nest* x) { return -likely(product_of(x->sizes), hints); });
  llvm::DenseMap<mlir::Value, Sizes> walks;
  const auto link_of = [&](Nest* nest) -> const Access* {
    for (const Access& access : nest->accesses()) {
      if (walks.contains(access.buffer)) {
        return &access;
      }
    }
    return nullptr;
  };
  while (!left.empty()) {
    auto next = std::ranges::find_if(left, link_of);
    if (next == left.end()) {
      next = left.begin();
    } else {
      const Access* link = link_of(*next);
      follow(**next, *link, walks[link->buffer], hints);
    }
    for (const Access& access : (*next)->accesses()) {
      if (written.contains(access.buffer)) {
        walks.try_emplace(access.buffer, access.strides);
      }
    }
    left.erase(next);
  }
}

/// The size that every nest's axis `axis` can be split by, unless that would shorten the innermost
/// loops too much.
std::optional<Size> next_row_size(const std::vector<Nest>& nests, size_t axis,
                                  llvm::ArrayRef<int64_t> hints) {
  if (llvm::any_of(nests, [&](const Nest& nest) { return nest.sizes.size() == axis; })) {
    return std::nullopt;
  }
  Size size = nests[0].sizes[axis];
  for (const Nest& nest : nests) {
    if (size.divided_by(nest.sizes[axis])) {
      size = nest.sizes[axis];
    }
  }
  bool leaves_work = false;
  for (const Nest& nest : nests) {
    const auto rest = nest.sizes[axis].divided_by(size);
    if (!rest) {
      return std::nullopt;
    }
    leaves_work |= nest.sizes.size() > axis + 1 || likely(*rest, hints) >= kShortestLoop;
  }
  return leaves_work ? std::optional(size) : std::nullopt;
}

/// Takes a copy, which it splits.
Sizes find_rows(std::vector<Nest> nests, const llvm::DenseSet<mlir::Value>& passed_on,
                llvm::ArrayRef<int64_t> hints) {
  Sizes rows, best;
  while (const auto size = next_row_size(nests, rows.size(), hints)) {
    const size_t axis = rows.size();
    rows.push_back(*size);
    llvm::DenseMap<mlir::Value, const Access*> seen;
    for (Nest& nest : nests) {
      split_axis(nest, axis, *size);
      for (const Access& access : nest.accesses()) {
        const bool combines_some_rows = access.combiner != Combiner::kNone &&
                                        (access.strides[0] == 0) != (access.strides[axis] == 0);
        if (combines_some_rows ||
            (passed_on.contains(access.buffer) &&
             seen.try_emplace(access.buffer, &access).first->second->strides[axis] !=
                 access.strides[axis])) {
          return best;
        }
      }
    }
    // If the rows tile a buffer, an access that left its row would leave the buffer in the last.
    if (llvm::all_of(llvm::make_second_range(seen), [&](const Access* access) {
          const auto row = access->capacity.divided_by(product_of(rows));
          Layout tiling{rows, {access->strides.begin(), access->strides.begin() + axis + 1}, 0};
          tiling.sizes.push_back(row.value_or(0));
          tiling.strides.emplace_back(1);
          return row && tiling.is_dense();
        })) {
      best = rows;
    }
  }
  return best;
}

}  // namespace

Sizes picked(const Sizes& sizes, const Axes& axes) {
  Sizes result;
  for (const size_t axis : axes) {
    result.push_back(sizes[axis]);
  }
  return result;
}

void reorder(Nest& nest, const Axes& axes) {
  nest.sizes = picked(nest.sizes, axes);
  for (Access& access : nest.accesses()) {
    access.strides = picked(access.strides, axes);
  }
}

void join_axes(Nest& nest, size_t first) {
  for (size_t axis = nest.sizes.size(); axis-- > first + 1;) {
    if (llvm::all_of(nest.accesses(), [&](const Access& access) {
          return access.strides[axis - 1] == access.strides[axis] * nest.sizes[axis];
        })) {
      nest.sizes[axis] = nest.sizes[axis] * nest.sizes[axis - 1];
      nest.sizes.erase(nest.sizes.begin() + axis - 1);
      for (Access& access : nest.accesses()) {
        access.strides.erase(access.strides.begin() + axis - 1);
      }
    }
  }
}

int64_t likely(const Size& size, llvm::ArrayRef<int64_t> hints) {
  if (const auto constant = size.constant()) {
    return *constant;
  }
  llvm::SmallVector<int64_t> values(hints);
  for (int64_t& value : values) {
    value = std::max(value, kLeastHint);
  }
  return std::max<int64_t>(size.at(values), 1);  // A difference need not grow with its symbols.
}

void cut(Nest& nest, const Sizes& axes) {
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    split_axis(nest, axis, axes[axis]);
  }
}

std::optional<Sizes> common_axes(Sizes one, Sizes other) {
  Sizes axes;
  while (!one.empty() && !other.empty()) {
    if (!one[0].divided_by(other[0])) {
      std::swap(one, other);
    }
    const auto rest = one[0].divided_by(other[0]);
    if (!rest) {
      return std::nullopt;
    }
    axes.push_back(other[0]);
    other.erase(other.begin());
    if (one[0] = *rest; *rest == 1) {
      one.erase(one.begin());
    }
  }
  return one.empty() && other.empty() ? std::optional(axes) : std::nullopt;
}

Sizes align(std::vector<Nest>& nests, llvm::ArrayRef<int64_t> hints) {
  llvm::DenseSet<mlir::Value> written, passed_on;
  for (const Nest& nest : nests) {
    for (const Access& read : nest.reads) {
      if (written.contains(read.buffer)) {
        passed_on.insert(read.buffer);
      }
    }
    for (const Access& write : nest.writes) {
      written.insert(write.buffer);
    }
  }
  order_alike(nests, passed_on, hints);
  for (Nest& nest : nests) {
    join_axes(nest);
  }
  const Sizes rows = find_rows(nests, passed_on, hints);
  for (Nest& nest : nests) {
    cut(nest, rows);
  }
  return rows;
}

}  // namespace plait::compiler
