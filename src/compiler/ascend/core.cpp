#include "compiler/ascend/core.h"

#include <mlir/Dialect/Linalg/IR/Linalg.h>
#include <mlir/Dialect/MemRef/IR/MemRef.h>

#include "base/arithmetic.h"
#include "compiler/ascend/instructions.h"

namespace plait::compiler::ascend {

int64_t bytes_of(mlir::Type element) {
  return ceil_div<int64_t>(element.getIntOrFloatBitWidth(), 8);
}

bool is_on_chip(mlir::Value memory) {
  return isa_and_present<mlir::memref::AllocaOp, mlir::memref::SubViewOp>(memory.getDefiningOp());
}

VectorCore::VectorCore(mlir::ImplicitLocOpBuilder& builder, int64_t height, int64_t width)
    : builder_(builder), entry_(builder.getBlock()), height_(height), width_(width) {}

mlir::Value VectorCore::allocate(mlir::Type element, int64_t height, int64_t width) {
  allocated_ += height * round_up(width * bytes_of(element), kBlockBytes);
  auto entry = mlir::ImplicitLocOpBuilder::atBlockBegin(builder_.getLoc(), entry_);
  return mlir::memref::AllocaOp::create(entry, mlir::MemRefType::get({height, width}, element));
}

llvm::SmallVector<mlir::OpFoldResult> VectorCore::sizes_of(Spread spread) const {
  const mlir::OpFoldResult one = builder_.getIndexAttr(1);
  return {spread.is_tall ? rows : one, spread.is_wide ? columns : one};
}

Tile VectorCore::fresh(mlir::Type element, Spread spread) {
  const int64_t height = spread.is_tall ? height_ : 1, width = spread.is_wide ? width_ : 1;
  const auto type = mlir::MemRefType::get({height, width}, element);
  auto free = std::ranges::find_if(
      pool_, [&](const auto& lease) { return lease.use_count() == 1 && lease->getType() == type; });
  if (free == pool_.end()) {
    free = pool_.insert(free, std::make_shared<mlir::Value>(allocate(element, height, width)));
  }
  return {local(**free, builder_.getIndexAttr(0), spread).value, spread, *free};
}

Tile VectorCore::local(mlir::Value memory, mlir::OpFoldResult column, Spread spread) {
  const llvm::SmallVector<mlir::OpFoldResult> offsets = {builder_.getIndexAttr(0), column},
                                              steps = sizes_of({});
  return {builder_.createOrFold<mlir::memref::SubViewOp>(memory, offsets, sizes_of(spread), steps),
          spread};
}

Tile VectorCore::global(mlir::Value buffer, mlir::OpFoldResult offset, mlir::OpFoldResult down,
                        mlir::OpFoldResult across, Spread spread) {
  const llvm::SmallVector<mlir::OpFoldResult> strides = {
      spread.is_tall ? down : builder_.getIndexAttr(spread.is_wide ? width_ : 1),
      spread.is_wide ? across : builder_.getIndexAttr(1)};
  // The copy engine moves whole blocks, so bishengir-compile gives each scattered element one.
  if (!mlir::isConstantIntValue(strides[1], 1)) {
    staged_ = std::max(staged_, (spread.is_tall ? height_ : 1) * width_ * kBlockBytes);
  }
  return {
      mlir::memref::ReinterpretCastOp::create(builder_, buffer, offset, sizes_of(spread), strides),
      spread};
}

void VectorCore::for_each_element(const std::vector<Tile>& operands, const Tile& result,
                                  Body body) {
  using Iterator = mlir::utils::IteratorType;
  Spread whole = result.spread;
  llvm::SmallVector<mlir::Value> inputs;
  for (const Tile& operand : operands) {
    whole = whole | operand.spread;
    inputs.push_back(operand.value);
  }
  const auto map_of = [&](const Tile& tile) {
    const auto index = [&](int dim, bool is_kept) {
      return is_kept ? builder_.getAffineDimExpr(dim) : builder_.getAffineConstantExpr(0);
    };
    llvm::SmallVector<mlir::AffineExpr> indices;
    if (!tile.is_scalar()) {
      indices = {index(0, tile.spread.is_tall == whole.is_tall),
                 index(1, tile.spread.is_wide == whole.is_wide)};
    }
    return mlir::AffineMap::get(2, 0, indices, builder_.getContext());
  };
  auto maps = llvm::map_to_vector(operands, map_of);
  maps.push_back(map_of(result));
  const llvm::SmallVector<Iterator> iterators = {
      result.spread.is_tall == whole.is_tall ? Iterator::parallel : Iterator::reduction,
      result.spread.is_wide == whole.is_wide ? Iterator::parallel : Iterator::reduction};
  mlir::linalg::GenericOp::create(
      builder_, inputs, result.value, maps, iterators,
      [&](mlir::OpBuilder& outer, mlir::Location location, mlir::ValueRange elements) {
        mlir::ImplicitLocOpBuilder inner(location, outer);
        mlir::linalg::YieldOp::create(inner, body(inner, elements));
      });
}

Tile VectorCore::broadcast(Tile tile, Spread spread) {
  if (!tile.is_scalar() && tile.spread == spread) {
    return tile;
  }
  const Tile result = fresh(mlir::getElementTypeOrSelf(tile.value), spread);
  store(tile, result);
  return result;
}

Tile VectorCore::load(const Tile& tile) {
  if (is_on_chip(tile.value)) {
    return tile;
  }
  Tile result = fresh(element_of(tile.value), tile.spread);
  mlir::linalg::CopyOp::create(builder_, tile.value, result.value);
  return result;
}

void VectorCore::store(const Tile& tile, const Tile& place) {
  if (tile.value == place.value) {
    return;
  }
  if (!is_on_chip(place.value) || (!tile.is_scalar() && tile.spread == place.spread)) {
    mlir::linalg::CopyOp::create(builder_, broadcast(tile, place.spread).value, place.value);
  } else if (tile.is_scalar()) {
    mlir::linalg::FillOp::create(builder_, tile.value, place.value);
  } else {
    // One instruction broadcasts along one dim.
    const bool needs_both = tile.spread == Spread{} && place.spread == Spread{true, true};
    for_each_element({needs_both ? broadcast(tile, {false, true}) : tile}, place,
                     [](auto&, mlir::ValueRange elements) { return elements[0]; });
  }
}

Tile VectorCore::apply(mlir::Operation* op, std::vector<Tile> operands, const Tile* place) {
  const auto copy_on = [&](mlir::OpBuilder& builder, mlir::ValueRange values) {
    mlir::Operation* copy = builder.clone(*op);
    copy->setOperands(values.take_front(operands.size()));
    return copy;
  };
  if (llvm::all_of(operands, std::mem_fn(&Tile::is_scalar)) &&
      isa<mlir::arith::ArithDialect>(op->getDialect())) {
    mlir::Operation* copy =
        copy_on(builder_, llvm::map_to_vector(operands, std::mem_fn(&Tile::value)));
    llvm::SmallVector<mlir::Value> folded;
    const bool is_folded = builder_.tryFold(copy, folded).succeeded() && !folded.empty();
    return {is_folded ? folded[0] : copy->getResult(0)};
  }
  if (op->hasTrait<mlir::OpTrait::IsCommutative>() && operands[0].is_scalar()) {
    std::swap(operands[0], operands[1]);
  }
  Spread spread;
  for (const Tile& operand : operands) {
    spread = spread | operand.spread;
  }
  for (auto [index, operand] : llvm::enumerate(operands)) {
    if (index != 1 || !operand.is_scalar() || !instruction_of(op).takes_scalar) {
      operand = broadcast(operand, spread);
    }
  }
  Tile result = place != nullptr && place->spread == spread && is_on_chip(place->value)
                    ? *place
                    : fresh(op->getResult(0).getType(), spread);
  for_each_element(operands, result, [&](mlir::OpBuilder& inner, mlir::ValueRange elements) {
    return copy_on(inner, elements)->getResult(0);
  });
  return result;
}

Tile VectorCore::identity(Combiner combiner, mlir::Type element) {
  return {mlir::arith::ConstantOp::create(builder_, identity_of(combiner, element))};
}

void VectorCore::accumulate(Combiner combiner, Tile tile, Spread whole, const Tile& sum) {
  const auto combined = [&](mlir::ImplicitLocOpBuilder& inner, mlir::ValueRange elements) {
    return combine(inner, combiner, elements[0], elements[1]);
  };
  tile = broadcast(tile, whole);
  // One instruction reduces one dim.
  for (const Spread spread : {Spread{whole.is_tall, sum.spread.is_wide}, sum.spread}) {
    if (tile.spread != spread) {
      const Tile reduced = broadcast(identity(combiner, element_of(sum.value)), spread);
      for_each_element({tile}, reduced, combined);
      tile = reduced;
    }
  }
  for_each_element({sum, tile}, sum, combined);
}

}  // namespace plait::compiler::ascend
