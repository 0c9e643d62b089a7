#include "compiler/cuda/plan.h"

#include <algorithm>
#include <bit>
#include <map>

#include "compiler/loops/axes.h"
#include "compiler/loops/rows.h"

namespace plait::compiler::cuda {
namespace {

constexpr int64_t kLeastBlock = 256, kLargestBlock = 512;
constexpr int64_t kElementsPerThread = 2 * kUnroll;
constexpr int64_t kThreadsThatFillAGpu = 1 << 17;
/// So few rows, this long, leave most of a GPU idle.
constexpr int64_t kFewRows = 32, kLongRow = 1 << 14;
/// A launch's parameters must fit in 4 KiB.
constexpr size_t kMostArguments = 256;

int64_t hinted(const Size& size, mlir::Operation* kernel) {
  constexpr int64_t kUnknown = 1024;
  std::vector<int64_t> symbols = hints_of(kernel).vec();
  std::ranges::replace(symbols, -1, kUnknown);
  symbols.push_back(kUnknown);  // The copies.
  return size.at(symbols);
}

/// A dynamic size may grow far beyond its hint, and too few threads cost more than too many.
int64_t generous(const Size& size, mlir::Operation* kernel) {
  return size.constant().value_or(std::max(hinted(size, kernel), kWarp * kElementsPerThread));
}

Axes axes_between(size_t first, size_t end) {
  Axes axes;
  for (size_t axis = first; axis < end; ++axis) {
    axes.push_back(axis);
  }
  return axes;
}

Axes joined(Axes left, const Axes& right) {
  llvm::append_range(left, right);
  return left;
}

Axes without(Axes axes, const Axes& others) {
  std::erase_if(axes, [&](size_t axis) { return llvm::is_contained(others, axis); });
  return axes;
}

Axes ending_in(const Axes& axes, size_t last) {
  return llvm::is_contained(axes, last) ? joined(without(axes, {last}), {last}) : axes;
}

void prepend_axis(Nest& nest, const Size& size) {
  nest.sizes.insert(nest.sizes.begin(), size);
  for (Access& access : nest.accesses()) {
    access.strides.insert(access.strides.begin(), 0);
  }
}

/// A nest for each set of axes from `first` on that writes combine.
std::vector<Nest> by_combined_axes(const Nest& nest, size_t first, mlir::Location location) {
  std::map<Axes, Axes> groups;
  for (size_t write = 0; write < nest.writes.size(); ++write) {
    groups[combined_axes(nest, nest.writes[write], first)].push_back(write);
  }
  if (groups.size() > 1 && groups.contains({})) {
    llvm::append_range(groups.rbegin()->second, groups[{}]);
    groups.erase(Axes());
  }
  std::vector<Nest> parts;
  for (const Axes& writes : llvm::make_second_range(groups)) {
    Nest& part = parts.emplace_back(Nest{nest.sizes, nest.reads, {}, {}});
    for (const size_t write : writes) {
      part.writes.push_back(nest.writes[write]);
    }
    part.set_body(location, [&](mlir::ImplicitLocOpBuilder& builder, mlir::ValueRange read) {
      const auto values = nest.compute(builder, read);
      return llvm::to_vector_of<mlir::Value>(
          llvm::map_range(writes, [&](size_t write) { return values[write]; }));
    });
  }
  return parts;
}

Axes combined_axes_of(const Nest& nest, size_t first) {
  Axes axes;
  for (const Access& write : nest.writes) {
    axes = std::max(axes, combined_axes(nest, write, first));
  }
  return axes;
}

class Planner {
 public:
  Planner(Plan& plan, mlir::func::FuncOp kernel) : plan_(plan), kernel_(kernel) {}

  void add(RowLoops loops) {
    Size rows = product_of(loops.rows);
    const bool has_long_rows = llvm::any_of(loops.nests, [&](const Nest& nest) {
      const Size length = product_of(std::span(nest.sizes).subspan(loops.rows.size()));
      return hinted(length, kernel_) >= kLongRow || (rows.constant() && !length.constant());
    });
    if (loops.nests.size() > 1 && kernel_.getNumArguments() <= kMostArguments &&
        (!has_long_rows || hinted(rows, kernel_) > kFewRows)) {
      add_rows(loops);
      return;
    }
    for (Nest& nest : loops.nests) {
      widen_temporaries(nest, loops.rows);
      for (const Nest& part : by_combined_axes(nest, 0, kernel_.getLoc())) {
        add_nest(part, true);
      }
    }
  }

 private:
  /// Gives them room for all rows again.
  void widen_temporaries(Nest& nest, const Sizes& rows) {
    for (const Access& write : nest.writes) {
      if (is_temporary(write.buffer)) {
        plan_.passed[write.buffer] = write.capacity * product_of(rows);
        row_capacities_[write.buffer] = write.capacity;
      }
    }
    const Sizes strides = Layout::contiguous(rows).strides;
    for (Access& access : nest.accesses()) {
      for (size_t axis = 0; axis < rows.size() && is_temporary(access.buffer); ++axis) {
        access.strides[axis] = strides[axis] * row_capacities_.lookup(access.buffer);
      }
    }
  }

  /// The bytes of device memory that are contiguous along the axis.
  int64_t weight(const Nest& nest, size_t axis) const {
    int64_t total = 0;
    for (const Access& access : nest.accesses()) {
      if (nest.sizes[axis] == 1 || access.strides[axis] != 1 ||
          (is_temporary(access.buffer) && !plan_.passed.contains(access.buffer))) {
        continue;
      }
      Size bytes = element_of(access.buffer).getIntOrFloatBitWidth() / 8;
      for (size_t other = 0; other < nest.sizes.size(); ++other) {
        bytes = access.strides[other] == 0 ? bytes : bytes * nest.sizes[other];
      }
      total += hinted(bytes, kernel_);
    }
    return total;
  }

  /// The axis from `first` on that neighbouring threads should share. The last wins a tie.
  size_t fastest_axis(const Nest& nest, size_t first) const {
    size_t best = first;
    for (size_t axis = first; axis < nest.sizes.size(); ++axis) {
      best = weight(nest, axis) >= weight(nest, best) ? axis : best;
    }
    return best;
  }

  void size_teams(Launch& launch, const Size& rows, const Size& length) const {
    const int64_t side_by_side = launch.is_interleaved ? threads_for(rows, 1, kWarp, kernel_) : 1;
    launch.team =
        std::max(threads_for(length, kElementsPerThread, kLargestBlock / side_by_side, kernel_),
                 threads_for(length, 1, kWarp / side_by_side, kernel_));
    launch.teams = std::max(side_by_side, kLeastBlock / launch.team);
  }

  Access temporary(const Access& like, const Sizes& sizes) {
    mlir::ImplicitLocOpBuilder builder(kernel_.getLoc(), kernel_.getBody());
    const auto type = mlir::MemRefType::get({mlir::ShapedType::kDynamic}, element_of(like.buffer));
    return {TemporaryOp::create(builder, type), product_of(sizes), 0,
            Layout::contiguous(sizes).strides};
  }

  Nest copying(const Sizes& sizes, std::vector<Access> reads, std::vector<Access> writes) {
    Nest nest{sizes, std::move(reads), std::move(writes), {}};
    nest.set_body(kernel_.getLoc(), [](mlir::ImplicitLocOpBuilder&, mlir::ValueRange read) {
      return llvm::to_vector_of<mlir::Value>(read);
    });
    return nest;
  }

  /// Where each copy puts its part of the write, which keeps `axes`, the first of them the copies.
  Access parts_of(const Nest& nest, Access write, const Axes& axes) {
    const Sizes sizes = picked(nest.sizes, axes);
    Access parts = temporary(write, sizes);
    plan_.passed[parts.buffer] = parts.capacity;
    write.strides = picked(write.strides, axes);
    auto alike = std::ranges::find(combining_, sizes, &Nest::sizes);
    if (alike == combining_.end()) {
      alike = combining_.insert(alike, Nest{sizes, {}, {}, {}});
    }
    alike->reads.push_back(parts);
    alike->writes.push_back(write);
    return parts;
  }

  void finish(Launch launch) {
    plan_.launches.push_back(std::move(launch));
    for (const Nest& nest : std::exchange(combining_, {})) {
      add_nest(copying(nest.sizes, nest.reads, nest.writes), false);
    }
  }

  /// A launch for one nest, whose rows are the axes that it keeps.
  void add_nest(Nest nest, bool may_cut) {
    const size_t fastest = fastest_axis(nest, 0);
    const Axes all = ending_in(axes_between(0, nest.sizes.size()), fastest);
    Axes kept = without(all, combined_axes_of(nest, 0));
    const bool reduces = kept.size() < all.size();
    kept.resize(reduces ? kept.size() : 0);

    Launch launch;
    launch.rows = picked(nest.sizes, kept);
    launch.work = product_of(picked(nest.sizes, without(all, kept)));
    launch.is_interleaved = llvm::is_contained(kept, fastest);
    reorder(nest, joined(kept, without(all, kept)));
    join_axes(nest, kept.size());
    if (reduces) {
      const Size rows = product_of(launch.rows);
      size_teams(launch, rows, launch.work);
      const int64_t grain = launch.team * kElementsPerThread;
      launch.is_cut = may_cut && hinted(rows, kernel_) * launch.team < kThreadsThatFillAGpu &&
                      (!launch.work.constant() || *launch.work.constant() > 4 * grain);
      launch.grain = launch.is_cut ? grain : 0;
    } else {
      launch.team = kLeastBlock;
      launch.is_cut = true;
      launch.grain = kLeastBlock * kUnroll;
    }
    if (launch.is_cut) {
      launch.rows.insert(launch.rows.begin(), plan_.copies);
      prepend_axis(nest, plan_.copies);
      for (Access& write : nest.writes) {
        if (!combined_axes(nest, write, launch.rows.size()).empty()) {
          Access parts = parts_of(nest, write, axes_between(0, launch.rows.size()));
          parts.strides.resize(nest.sizes.size());
          parts.combiner = write.combiner;
          write = parts;
        }
      }
    }
    launch.nests = {nest};
    finish(std::move(launch));
  }

  /// Has each team gather its part of a write that combines rows in a buffer of its own.
  void gather(Launch& launch, const Nest& nest, Access& write) {
    const Axes rows = axes_between(0, launch.rows.size());
    Axes kept = axes_between(rows.size(), nest.sizes.size());
    std::erase_if(kept, [&](size_t axis) { return write.strides[axis] == 0; });
    const Axes axes = joined(rows, kept);
    const Sizes sizes = picked(nest.sizes, axes);

    Access own = temporary(write, picked(nest.sizes, kept));
    own.strides.insert(own.strides.begin(), rows.size(), 0);
    const auto identity = identity_of(write.combiner, element_of(write.buffer));
    launch.before.push_back({sizes, {}, {own}, {}});
    launch.before.back().set_body(
        kernel_.getLoc(), [&](mlir::ImplicitLocOpBuilder& builder, mlir::ValueRange) {
          return llvm::SmallVector<mlir::Value>{mlir::arith::ConstantOp::create(builder, identity)};
        });
    launch.after.push_back(copying(sizes, {own}, {parts_of(nest, write, axes)}));

    write = {own.buffer, own.capacity, 0, Sizes(nest.sizes.size()), write.combiner};
    for (size_t at = 0; at < axes.size(); ++at) {
      write.strides[axes[at]] = own.strides[at];
    }
  }

  /// One launch for all the nests.
  void add_rows(const RowLoops& loops) {
    const size_t first = loops.rows.size();
    Axes own = axes_between(0, first);
    std::vector<int64_t> weights(first + 1);  // The last is that of the nests' own axes.
    Size length = 1;
    for (const Nest& nest : loops.nests) {
      for (size_t axis = 0; axis < nest.sizes.size(); ++axis) {
        weights[std::min(axis, first)] += weight(nest, axis);
      }
      const Size elements = product_of(std::span(nest.sizes).subspan(first));
      length = generous(elements, kernel_) > generous(length, kernel_) ? elements : length;
      for (const Access& write : nest.writes) {
        own = without(own, combined_axes(nest, write, is_temporary(write.buffer) ? first : 0));
      }
    }
    const size_t heaviest = std::ranges::max_element(weights) - weights.begin();
    const Axes swept = without(axes_between(0, first), own);
    own = ending_in(own, heaviest);

    Launch launch;
    launch.rows = picked(loops.rows, own);
    launch.swept = picked(loops.rows, swept);
    launch.is_interleaved = heaviest < first && weights[heaviest] > weights[first];
    size_teams(launch, product_of(loops.rows), length);
    if (!swept.empty()) {
      launch.rows.insert(launch.rows.begin(), plan_.copies);
      launch.work = product_of(launch.swept);
      launch.grain = kUnroll;
    }
    for (const Nest& whole : loops.nests) {
      for (Nest nest : by_combined_axes(whole, first, kernel_.getLoc())) {
        const size_t fastest = fastest_axis(nest, first);
        const Axes all = ending_in(axes_between(first, nest.sizes.size()), fastest);
        Axes early = without(all, combined_axes_of(nest, first));
        early = llvm::is_contained(early, fastest) ? without(all, early) : early;
        reorder(nest, joined(joined(own, swept), joined(early, without(all, early))));
        join_axes(nest, first);
        if (!swept.empty()) {
          gather_partial_writes(launch, nest);
        }
        launch.nests.push_back(nest);
      }
    }
    finish(std::move(launch));
  }

  void gather_partial_writes(Launch& launch, Nest& nest) {
    prepend_axis(nest, plan_.copies);
    const size_t first = launch.rows.size() + launch.swept.size();
    for (Access& write : nest.writes) {
      const Axes axes = combined_axes(nest, write, launch.rows.size());
      if (!is_temporary(write.buffer) && !axes.empty() && axes.front() < first) {
        gather(launch, nest, write);
      }
    }
  }

  Plan& plan_;
  mlir::func::FuncOp kernel_;
  llvm::DenseMap<mlir::Value, Size> row_capacities_;
  /// The nests, still without bodies, that will combine the copies of the launch in the making.
  std::vector<Nest> combining_;
};

}  // namespace

Plan::Plan(mlir::func::FuncOp kernel)
    : copies(Size::symbol(hints_of(kernel).size())),
      blocks(Size::symbol(hints_of(kernel).size() + 1)) {
  Planner(*this, kernel).add(RowLoops(kernel));
}

std::vector<size_t> combined_axes(const Nest& nest, const Access& write, size_t first) {
  Axes axes = axes_between(first, write.combiner == Combiner::kNone ? 0 : nest.sizes.size());
  std::erase_if(axes,
                [&](size_t axis) { return write.strides[axis] != 0 || nest.sizes[axis] == 1; });
  return axes;
}

int64_t threads_for(const Size& size, int64_t each, int64_t most, mlir::Operation* kernel) {
  const uint64_t wanted = (generous(size, kernel) + each - 1) / each;
  return std::min<int64_t>(std::bit_ceil(wanted), most);
}

}  // namespace plait::compiler::cuda
