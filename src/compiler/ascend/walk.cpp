#include "compiler/ascend/walk.h"

#include <mlir/Dialect/SCF/IR/SCF.h>
#include <mlir/Dialect/Utils/StaticValueUtils.h>

namespace plait::compiler::ascend {

using mlir::arith::AddIOp;
using mlir::arith::DivSIOp;
using mlir::arith::MulIOp;

Nest clearing(Sizes sizes, Access write, mlir::Location location) {
  const Combiner combiner = std::exchange(write.combiner, Combiner::kNone);
  Nest nest{std::move(sizes), {}, {write}, nullptr};
  nest.set_body(location, [&](mlir::ImplicitLocOpBuilder& builder, mlir::ValueRange) {
    return llvm::SmallVector<mlir::Value>{
        mlir::arith::ConstantOp::create(builder, identity_of(combiner, element_of(write.buffer)))};
  });
  return nest;
}

Walk::Walk(mlir::func::FuncOp function, const Plan& plan)
    : builder(mlir::ImplicitLocOpBuilder::atBlockEnd(function.getLoc(), &function.front())),
      core(builder, plan.height, plan.width),
      plan_(plan) {
  llvm::copy_if(function.getArguments(), std::back_inserter(symbols_),
                [](mlir::Value argument) { return argument.getType().isIndex(); });
}

mlir::Value Walk::index(const Size& size) {
  mlir::Value sum = mlir::arith::ConstantIndexOp::create(builder, 0);
  for (const auto& [product, factor] : size.terms()) {
    mlir::Value term = mlir::arith::ConstantIndexOp::create(builder, factor);
    for (const int symbol : product) {
      term = builder.createOrFold<MulIOp>(symbols_[symbol], term);
    }
    sum = builder.createOrFold<AddIOp>(term, sum);
  }
  return sum;
}

void Walk::loop(mlir::Value from, mlir::Value to, mlir::Value step,
                llvm::function_ref<void(mlir::Value)> body) {
  auto op = mlir::scf::ForOp::create(builder, from, to, step);
  builder.setInsertionPointToStart(op.getBody());
  body(op.getInductionVar());
  builder.setInsertionPointAfter(op);
}

void Walk::enter(const Nest& nest, size_t axis, mlir::Value start) {
  starts_[axis] = start;
  const int64_t step = plan_.step(nest, axis);
  if (step == 1) {
    return;
  }
  Size whole = step;
  const auto size = nest.sizes[axis].constant();
  if (size && *size < step) {
    whole = *size;
  }
  mlir::Value extent = index(whole);
  if (!size || (*size > step && *size % step != 0)) {
    extent = mlir::arith::MinSIOp::create(
        builder, mlir::arith::SubIOp::create(builder, index(nest.sizes[axis]), start), extent);
  }
  (axis == plan_.down ? core.rows : core.columns) = mlir::getAsOpFoldResult(extent);
}

Spread Walk::spread_of(const Nest& nest, const Sizes& strides) const {
  const auto moves = [&](std::optional<size_t> axis) {
    return axis && nest.sizes[*axis] != 1 && strides[*axis] != 0;
  };
  return {moves(plan_.down), moves(plan_.across(nest))};
}

Tile Walk::place_of(const Nest& nest, const Access& access) {
  mlir::Value offset = index(access.offset);
  for (const auto [axis, stride] : llvm::enumerate(access.strides)) {
    if (stride != 0 && nest.sizes[axis] != 1 &&
        (axis != plan_.down || !temporaries.contains(access.buffer))) {
      offset = builder.createOrFold<AddIOp>(
          builder.createOrFold<MulIOp>(starts_.at(axis), index(stride)), offset);
    }
  }
  const Spread spread = spread_of(nest, access.strides);
  if (is_on_chip(access.buffer)) {
    return core.local(access.buffer, mlir::getAsOpFoldResult(offset), spread);
  }
  const auto stride_in = [&](std::optional<size_t> axis) {
    return mlir::getAsOpFoldResult(index(axis ? access.strides[*axis] : 0));
  };
  const mlir::OpFoldResult down = stride_in(plan_.down), across = stride_in(plan_.across(nest));
  return core.global(access.buffer, mlir::getAsOpFoldResult(offset), down, across, spread);
}

void Walk::compute(const Nest& nest, const std::vector<Tile>& sums) {
  // A tile is loaded before its first use, and its memory is free after its last.
  llvm::DenseMap<mlir::Value, std::pair<Tile, size_t>> live;
  const auto use = [&](mlir::Value value) {
    if (!live.contains(value)) {
      const auto argument = cast<mlir::BlockArgument>(value);
      const unsigned number = argument.getArgNumber();
      if (argument.getOwner() != nest.body.get()) {
        return Tile{symbols_.front().getParentBlock()->getArgument(number)};
      }
      live[value] = {core.load(place_of(nest, nest.reads[number])), value.getNumUses()};
    }
    auto& [tile, uses] = live[value];
    return --uses == 0 ? std::move(tile) : tile;
  };
  mlir::Operation* yield = &nest.body->back();
  const auto writes_of = [&](mlir::Value value) {
    return llvm::make_filter_range(llvm::seq<size_t>(nest.writes.size()),
                                   [=](size_t write) { return yield->getOperand(write) == value; });
  };
  const auto write_out = [&](mlir::Value value, const Tile* stored) {
    for (const size_t write : writes_of(value)) {
      const Access& access = nest.writes[write];
      const Tile tile = use(value);
      if (access.combiner != Combiner::kNone) {
        core.accumulate(access.combiner, tile, spread_of(nest, Sizes(nest.sizes.size(), 1)),
                        sums[write]);
      } else {
        core.store(tile,
                   stored != nullptr ? *std::exchange(stored, nullptr) : place_of(nest, access));
      }
    }
  };
  for (mlir::Operation& op : llvm::drop_end(*nest.body)) {
    const mlir::Value result = op.getResult(0);
    std::optional<Tile> place;
    for (const size_t write : writes_of(result)) {
      if (!place && nest.writes[write].combiner == Combiner::kNone) {
        place = place_of(nest, nest.writes[write]);
      }
    }
    std::vector<Tile> operands;
    llvm::transform(op.getOperands(), std::back_inserter(operands), use);
    const Tile* stored = place ? &*place : nullptr;
    live[result] = {core.apply(&op, std::move(operands), stored), result.getNumUses()};
    write_out(result, stored);
  }
  for (const mlir::Value read : nest.body->getArguments()) {
    write_out(read, nullptr);
  }
}

void Walk::run(const Nest& nest, llvm::ArrayRef<size_t> dealt) {
  std::vector<size_t> loops;
  for (size_t axis = 0; axis < nest.sizes.size(); ++axis) {
    if (nest.sizes[axis] != 1 && !llvm::is_contained(dealt, axis)) {
      loops.push_back(axis);
    }
  }
  // A sum stays in the unified buffer inside the last loop that moves it. It continues from memory
  // if a loop further out, or another task, comes back to it.
  std::vector<size_t> depths;
  std::vector<bool> continues;
  for (const Access& write : nest.writes) {
    const auto stays = [&](size_t axis) { return write.strides[axis] == 0; };
    const auto outer_end = llvm::find_if_not(llvm::reverse(loops), stays).base();
    const bool is_partial = !temporaries.contains(write.buffer) && llvm::any_of(dealt, stays);
    depths.push_back(outer_end - loops.begin());
    continues.push_back(is_partial || std::any_of(loops.begin(), outer_end, stays));
    if (write.combiner != Combiner::kNone && continues.back() && !is_partial) {
      Sizes sizes = nest.sizes;
      for (const size_t axis : llvm::make_filter_range(loops, stays)) {
        sizes[axis] = 1;
      }
      run(clearing(sizes, write, builder.getLoc()), dealt);
    }
  }

  std::vector<Tile> sums(nest.writes.size());
  const std::function<void(size_t)> descend = [&](size_t depth) {
    std::vector<std::pair<size_t, Tile>> places;
    for (const auto [number, write] : llvm::enumerate(nest.writes)) {
      if (write.combiner != Combiner::kNone && depths[number] == depth) {
        const Tile& place = places.emplace_back(number, place_of(nest, write)).second;
        const mlir::Type element = element_of(write.buffer);
        sums[number] = continues[number] || is_on_chip(place.value)
                           ? core.load(place)
                           : core.fresh(element, place.spread);
        if (!continues[number]) {
          core.store(core.identity(write.combiner, element), sums[number]);
        }
      }
    }
    if (depth == loops.size()) {
      compute(nest, sums);
    } else {
      const size_t axis = loops[depth];
      const int64_t step = plan_.step(nest, axis);
      const auto body = [&](mlir::Value start) {
        enter(nest, axis, start);
        descend(depth + 1);
      };
      const mlir::Value zero = index(0), end = index(nest.sizes[axis]);
      const auto size = nest.sizes[axis].constant();
      size && *size > 0 && *size <= step ? body(zero) : loop(zero, end, index(step), body);
    }
    for (const auto& [number, place] : places) {
      core.store(std::exchange(sums[number], {}), place);
    }
  };
  descend(0);
}

void Walk::run_alone(const Nest& nest) { run(nest, {}); }

void Walk::run_tasks(const std::vector<Nest>& nests) {
  const Nest& first = nests.front();
  llvm::SmallVector<mlir::Value> counts;
  mlir::Value tasks = index(1);
  for (const size_t axis : plan_.dealt) {
    const int64_t step = plan_.step(first, axis);
    const mlir::Value padded = index(first.sizes[axis] + (step - 1));
    counts.push_back(builder.createOrFold<DivSIOp>(padded, index(step)));
    tasks = builder.createOrFold<MulIOp>(counts.back(), tasks);
  }
  loop(symbols_.back(), tasks, symbols_[symbols_.size() - 2], [&](mlir::Value task) {
    for (const auto [axis, count] : llvm::reverse(llvm::zip(plan_.dealt, counts))) {
      mlir::Value number = task;
      if (axis != plan_.dealt.front()) {
        number = builder.createOrFold<mlir::arith::RemSIOp>(task, count);
        task = builder.createOrFold<DivSIOp>(task, count);
      }
      enter(first, axis, builder.createOrFold<MulIOp>(number, index(plan_.step(first, axis))));
    }
    for (const Nest& nest : nests) {
      run(nest, plan_.dealt);
    }
  });
}

}  // namespace plait::compiler::ascend
