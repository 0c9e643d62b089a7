#pragma once

#include <mlir/Dialect/Affine/IR/AffineOps.h>
#include <mlir/Dialect/MemRef/IR/MemRef.h>

#include "compiler/cpu/schedule.h"
#include "compiler/loops/nest.h"

namespace plait::compiler {

/// Writes nests as affine loops at the end of a tiled function.
class LoopWriter {
 public:
  using Values = llvm::SmallVector<mlir::Value>;
  using Body = llvm::function_ref<Values(mlir::Value index, mlir::ValueRange carried)>;

  /// The least of some expressions.
  struct Bound {
    mlir::AffineMap map;
    Values operands;
  };

  explicit LoopWriter(mlir::func::FuncOp function)
      : builder(function.getLoc(), function.front().getTerminator()), function_(function) {}

  /// An expression of indices and sizes.
  class Formula {
   public:
    explicit Formula(LoopWriter& writer) : writer_(writer) {}

    mlir::AffineExpr operator()(mlir::Value index) {
      dims_.push_back(index);
      return writer_.builder.getAffineDimExpr(dims_.size() - 1);
    }
    mlir::AffineExpr operator()(const Size& size) {
      if (const auto constant = size.constant()) {
        return writer_.builder.getAffineConstantExpr(*constant);
      }
      symbols_.push_back(value_of(size, writer_.function_));
      return writer_.builder.getAffineSymbolExpr(symbols_.size() - 1);
    }
    Bound of(llvm::ArrayRef<mlir::AffineExpr> results) const {
      Values operands = dims_;
      operands.append(symbols_);
      return {mlir::AffineMap::get(dims_.size(), symbols_.size(), results,
                                   writer_.builder.getContext()),
              operands};
    }
    mlir::Value value(mlir::AffineExpr result) const {
      const auto [map, operands] = of(result);
      return mlir::affine::AffineApplyOp::create(writer_.builder, map, operands);
    }

   private:
    LoopWriter& writer_;
    Values dims_, symbols_;
  };

  Bound bound(const Size& size) {
    Formula formula(*this);
    return formula.of(formula(size));
  }

  mlir::affine::AffineForOp loop(const Bound& begin, const Bound& end, mlir::ValueRange carried,
                                 Body body) {
    return mlir::affine::AffineForOp::create(
        builder, begin.operands, begin.map, end.operands, end.map, 1, carried,
        [&](mlir::OpBuilder& inside, mlir::Location, mlir::Value index, mlir::ValueRange values) {
          const mlir::OpBuilder::InsertionGuard guard(builder);
          builder.setInsertionPointToEnd(inside.getInsertionBlock());
          const Values next = body(index, values);
          mlir::affine::AffineYieldOp::create(builder, next);
        });
  }

  /// Over the range that the function was given.
  void for_each_item(llvm::function_ref<void(mlir::Value)> body) {
    const auto arguments = function_.getArguments().take_back(3);
    const mlir::AffineMap symbol = builder.getSymbolIdentityMap();
    loop({symbol, {arguments[0]}}, {symbol, {arguments[1]}}, {}, [&](mlir::Value item, auto) {
      body(item);
      return Values();
    });
  }

  /// Runs the nest with `indices` in its first axes. With a `piece`, its next axis starts at the
  /// last of them instead, and runs that far.
  void run(const Nest& nest, Values indices, const std::optional<Bound>& piece = {}) {
    const size_t axis = indices.size() - piece.has_value();
    if (axis == nest.sizes.size()) {
      run_once(nest, indices);
      return;
    }
    const Bound end = piece ? *piece : bound(nest.sizes[axis]);
    if (axis + 1 == nest.sizes.size()) {
      run_innermost(nest, indices, end);
      return;
    }
    loop(bound(0), end, {}, [&](mlir::Value index, auto) {
      if (piece) {
        Formula formula(*this);
        const mlir::AffineExpr start = formula(indices.pop_back_val());
        index = formula.value(start + formula(index));
      }
      indices.push_back(index);
      run(nest, indices);
      return Values();
    });
  }

  /// Sets what the write of such a run combines into to its identity.
  void reset(Sizes sizes, Access write, const Values& indices,
             const std::optional<Bound>& piece = {}) {
    const mlir::TypedAttr identity =
        identity_of(std::exchange(write.combiner, Combiner::kNone), element_of(write.buffer));
    for (size_t axis = sizes.size(); axis-- > indices.size();) {
      if (write.strides[axis] == 0) {
        sizes.erase(sizes.begin() + axis);
        write.strides.erase(write.strides.begin() + axis);
      }
    }
    Nest fill{sizes, {}, {write}, {}};
    fill.set_body(builder.getLoc(), [&](mlir::ImplicitLocOpBuilder& body, mlir::ValueRange) {
      return Values{mlir::arith::ConstantOp::create(body, identity)};
    });
    run(fill, indices, piece);
  }

  /// A buffer like `like`, at a byte of the workspace.
  mlir::Value in_workspace(mlir::Value like, mlir::Value byte, const Size& elements) {
    return mlir::memref::ViewOp::create(builder, like.getType(), function_.getArguments().back(),
                                        byte, value_of(elements, function_));
  }

  mlir::ImplicitLocOpBuilder builder;

 private:
  mlir::Value place_of(const Access& access, const Values& indices) {
    Formula formula(*this);
    mlir::AffineExpr place = formula(access.offset);
    for (const auto [index, stride] : llvm::zip(indices, access.strides)) {
      if (stride != 0) {
        const mlir::AffineExpr steps = formula(index);
        place = place + steps * formula(stride);
      }
    }
    return formula.value(place);
  }

  mlir::Value load(const Access& access, const Bound& place) {
    return mlir::affine::AffineLoadOp::create(builder, access.buffer, place.map, place.operands);
  }

  void store(const Access& access, const Bound& place, mlir::Value value) {
    mlir::affine::AffineStoreOp::create(builder, value, access.buffer, place.map, place.operands);
  }

  Bound at(mlir::Value base) { return {builder.getDimIdentityMap(), {base}}; }

  Bound at(mlir::Value base, mlir::Value index, const Size& stride) {
    Formula formula(*this);
    const mlir::AffineExpr start = formula(base), steps = formula(index);
    return formula.of(start + steps * formula(stride));
  }

  void run_once(const Nest& nest, const Values& indices) {
    const Values read = llvm::map_to_vector(nest.reads, [&](const Access& access) {
      return load(access, at(place_of(access, indices)));
    });
    for (const auto [write, value] : llvm::zip(nest.writes, nest.compute(builder, read))) {
      update(write, at(place_of(write, indices)), value);
    }
  }

  void update(const Access& write, const Bound& place, mlir::Value value) {
    if (write.combiner != Combiner::kNone) {
      value = combine(builder, write.combiner, load(write, place), value);
    }
    store(write, place, value);
  }

  /// What does not move with the loop is loaded before it, or carried through it.
  void run_innermost(const Nest& nest, const Values& indices, const Bound& end) {
    const auto stays = [](const Access& access) { return access.strides.back() == 0; };
    llvm::DenseMap<const Access*, mlir::Value> bases;
    Values read, sums;
    for (const Access& access : nest.accesses()) {
      bases[&access] = place_of(access, indices);
    }
    for (const Access& access : nest.reads) {
      read.push_back(stays(access) ? load(access, at(bases[&access])) : mlir::Value());
    }
    for (const Access& access : llvm::make_filter_range(nest.writes, stays)) {
      sums.push_back(load(access, at(bases[&access])));
    }
    auto whole = loop(bound(0), end, sums, [&](mlir::Value index, mlir::ValueRange carried) {
      const auto here = [&](const Access& x) { return at(bases[&x], index, x.strides.back()); };
      for (auto [access, value] : llvm::zip(nest.reads, read)) {
        value = value ? value : load(access, here(access));
      }
      Values next;
      for (const auto [write, value] : llvm::zip(nest.writes, nest.compute(builder, read))) {
        if (stays(write)) {
          next.push_back(combine(builder, write.combiner, carried[next.size()], value));
        } else {
          update(write, here(write), value);
        }
      }
      return next;
    });
    whole->setAttr(kInnermost, builder.getUnitAttr());
    for (const auto [access, sum] :
         llvm::zip(llvm::make_filter_range(nest.writes, stays), whole.getResults())) {
      store(access, at(bases[&access]), sum);
    }
  }

  mlir::func::FuncOp function_;
};

}  // namespace plait::compiler
