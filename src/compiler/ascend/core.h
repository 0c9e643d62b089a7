// Whole-tile operations in a vector core's unified buffer. Each is one operation of linalg, and
// one instruction of HIVM.
#pragma once

#include "compiler/loops/nest.h"

namespace plait::compiler::ascend {

/// Rows in the unified buffer begin at multiples of so many bytes.
inline constexpr int64_t kBlockBytes = 32;

int64_t bytes_of(mlir::Type element);
/// Whether it is, or views, memory of the unified buffer.
bool is_on_chip(mlir::Value memory);

/// In which of a tile's two dims values differ. It has size 1 in the others.
struct Spread {
  bool is_tall = false, is_wide = false;

  Spread operator|(Spread other) const {
    return {is_tall || other.is_tall, is_wide || other.is_wide};
  }
  bool operator==(const Spread&) const = default;
};

struct Tile {
  mlir::Value value;  ///< A scalar, or a memref of two dims.
  Spread spread = {};
  /// Its memory is reused once all copies of this are gone.
  std::shared_ptr<const mlir::Value> lease = nullptr;

  bool is_scalar() const { return !isa<mlir::MemRefType>(value.getType()); }
};

class VectorCore {
 public:
  /// Tiles have at most `height` by `width` elements.
  VectorCore(mlir::ImplicitLocOpBuilder& builder, int64_t height, int64_t width);

  /// The sizes of the tiles that are built from now on, which are smaller at a tensor's edges.
  mlir::OpFoldResult rows, columns;

  /// For the whole of the function.
  mlir::Value allocate(mlir::Type element, int64_t height, int64_t width);
  /// The bytes that the function needs so far.
  int64_t bytes() const { return allocated_ + staged_; }

  Tile fresh(mlir::Type element, Spread spread);
  /// Part of what `allocate` gave.
  Tile local(mlir::Value memory, mlir::OpFoldResult column, Spread spread);
  /// Part of a flat buffer in global memory. The strides count only where it spreads.
  Tile global(mlir::Value buffer, mlir::OpFoldResult offset, mlir::OpFoldResult down,
              mlir::OpFoldResult across, Spread spread);

  /// A tile that is in the unified buffer already stays where it is.
  Tile load(const Tile& tile);
  /// Broadcasts as needed.
  void store(const Tile& tile, const Tile& place);
  /// A scalar operation on each element. The result goes to `place` if that has its shape.
  Tile apply(mlir::Operation* op, std::vector<Tile> operands, const Tile* place);
  /// Reduces the tile, taken as spreading over `whole`, and combines that into `sum`.
  void accumulate(Combiner combiner, Tile tile, Spread whole, const Tile& sum);
  Tile identity(Combiner combiner, mlir::Type element);

 private:
  using Body = llvm::function_ref<mlir::Value(mlir::ImplicitLocOpBuilder&, mlir::ValueRange)>;

  llvm::SmallVector<mlir::OpFoldResult> sizes_of(Spread spread) const;
  Tile broadcast(Tile tile, Spread spread);
  /// `body` gets an element of each operand, and then of the result.
  void for_each_element(const std::vector<Tile>& operands, const Tile& result, Body body);

  mlir::ImplicitLocOpBuilder& builder_;
  mlir::Block* entry_;
  int64_t height_, width_, allocated_ = 0, staged_ = 0;
  std::vector<std::shared_ptr<const mlir::Value>> pool_;
};

}  // namespace plait::compiler::ascend
