// Vectorises innermost loops. Each becomes a loop of several vectors at a time, whose chains of
// dependent instructions overlap, and narrower ones for what is left.
#include <mlir/Dialect/Affine/IR/AffineOps.h>
#include <mlir/Dialect/MemRef/IR/MemRef.h>
#include <mlir/Dialect/SCF/IR/SCF.h>
#include <mlir/Dialect/Vector/IR/VectorOps.h>
#include <mlir/IR/IRMapping.h>

#include "compiler/cpu/jit.h"
#include "compiler/cpu/schedule.h"
#include "compiler/loops/nest.h"
#include "compiler/passes.h"

namespace plait::compiler {
namespace {

// Larger bodies would spill registers if they took four vectors at a time.
constexpr size_t kSmallBody = 12;

class LoopVectorizer {
 public:
  explicit LoopVectorizer(mlir::affine::AffineForOp loop)
      : loop_(loop), builder_(loop.getLoc(), loop), sums_(loop.getInits()) {}

  void vectorize() {
    for (mlir::Operation& op : llvm::make_early_inc_range(loop_.getBody()->without_terminator())) {
      if (llvm::all_of(op.getOperands(), [&](auto x) { return loop_.isDefinedOutsideOfLoop(x); })) {
        op.moveBefore(loop_);
      }
    }
    const int64_t native = host_vector_bytes() / sizeof(float);
    const bool is_strided = llvm::any_of(*loop_.getBody(), [](mlir::Operation& op) {
      const mlir::AffineMap map = map_of(&op);
      return map && constant_stride(map) != 1;
    });
    const int64_t widest = native * (is_strided                                              ? 1
                                     : loop_.getBody()->getOperations().size() <= kSmallBody ? 4
                                                                                             : 2);
    mlir::Value begin = index(0);
    if (loop_.hasConstantUpperBound()) {
      const int64_t count = loop_.getConstantUpperBound();
      for (int64_t done = 0, lanes = widest; done < count; lanes /= 2) {
        if (const int64_t length = (count - done) / lanes * lanes) {
          run(index(done), index(done + length), lanes);
          done += length;
        }
      }
    } else {
      const mlir::Value count = mlir::affine::AffineMinOp::create(
          builder_, loop_.getUpperBoundMap(), loop_.getUpperBoundOperands());
      for (const int64_t lanes : {widest, native / 2, int64_t{1}}) {
        const mlir::Value end = mlir::arith::AndIOp::create(builder_, count, index(-lanes));
        run(std::exchange(begin, end), end, lanes);
      }
    }
    loop_->replaceAllUsesWith(sums_);
    loop_.erase();
  }

 private:
  using Values = llvm::SmallVector<mlir::Value>;

  /// Of a load or a store, or else null.
  static mlir::AffineMap map_of(mlir::Operation* op) {
    const auto map = op->getAttrOfType<mlir::AffineMapAttr>("map");
    return map ? map.getValue() : mlir::AffineMap();
  }

  static std::optional<int64_t> constant_stride(mlir::AffineMap map) {
    return map.getNumSymbols() == 0 ? std::optional(map.compose({0, 1})[0]) : std::nullopt;
  }

  mlir::Value index(int64_t value) { return mlir::arith::ConstantIndexOp::create(builder_, value); }

  Combiner combiner(size_t sum) {
    return combiner_of(loop_.getYieldedValues()[sum].getDefiningOp());
  }

  mlir::Value broadcast(mlir::Value scalar, int64_t lanes) {
    return mlir::vector::BroadcastOp::create(
        builder_, mlir::VectorType::get({lanes}, scalar.getType()), scalar);
  }

  void run(mlir::Value begin, mlir::Value end, int64_t lanes) {
    Values identities;
    for (size_t sum = 0; sum < sums_.size(); ++sum) {
      identities.push_back(
          broadcast(mlir::arith::ConstantOp::create(
                        builder_, identity_of(combiner(sum), sums_[sum].getType())),
                    lanes));
    }
    auto wide = mlir::scf::ForOp::create(
        builder_, begin, end, index(lanes), identities,
        [&](mlir::OpBuilder& inside, mlir::Location, mlir::Value first, mlir::ValueRange carried) {
          const mlir::OpBuilder::InsertionGuard guard(builder_);
          builder_.setInsertionPointToEnd(inside.getInsertionBlock());
          write_body(first, carried, lanes);
        });
    for (size_t sum = 0; sum < sums_.size(); ++sum) {
      sums_[sum] =
          combine(builder_, combiner(sum), sums_[sum], fold(combiner(sum), wide.getResult(sum)));
    }
  }

  /// Combines the lanes, half with half.
  mlir::Value fold(Combiner how, mlir::Value vector) {
    for (int64_t lanes = cast<mlir::VectorType>(vector.getType()).getNumElements() / 2; lanes > 0;
         lanes /= 2) {
      const auto half = [&](int64_t first) -> mlir::Value {
        return mlir::vector::ShuffleOp::create(builder_, vector, vector,
                                               llvm::to_vector(llvm::seq(first, first + lanes)));
      };
      const mlir::Value low = half(0);
      vector = combine(builder_, how, low, half(lanes));
    }
    return mlir::vector::ExtractOp::create(builder_, vector, int64_t{0});
  }

  void write_body(mlir::Value first, mlir::ValueRange carried, int64_t lanes) {
    mlir::IRMapping vectors;
    vectors.map(loop_.getRegionIterArgs(), carried);
    const auto vector_of = [&](mlir::Value scalar) {
      if (!vectors.contains(scalar)) {
        vectors.map(scalar, broadcast(scalar, lanes));
      }
      return vectors.lookup(scalar);
    };
    const auto place_of = [&](auto access, int64_t lane) -> mlir::Value {
      Values operands(access.getMapOperands());
      operands[1] = builder_.createOrFold<mlir::arith::AddIOp>(first, index(lane));
      const mlir::Value stride =
          operands.size() > 2 ? operands[2] : index(*constant_stride(access.getAffineMap()));
      return builder_.createOrFold<mlir::arith::AddIOp>(
          operands[0], builder_.createOrFold<mlir::arith::MulIOp>(operands[1], stride));
    };
    for (mlir::Operation& op : loop_.getBody()->without_terminator()) {
      const bool is_contiguous = map_of(&op) && constant_stride(map_of(&op)) == 1;
      if (auto load = dyn_cast<mlir::affine::AffineLoadOp>(op)) {
        const auto type = mlir::VectorType::get({lanes}, load.getType());
        if (is_contiguous) {
          vectors.map(load.getResult(), mlir::vector::LoadOp::create(
                                            builder_, type, load.getMemRef(), place_of(load, 0))
                                            .getResult());
          continue;
        }
        Values elements;
        for (int64_t lane = 0; lane < lanes; ++lane) {
          elements.push_back(
              mlir::memref::LoadOp::create(builder_, load.getMemRef(), place_of(load, lane)));
        }
        vectors.map(load.getResult(),
                    mlir::vector::FromElementsOp::create(builder_, type, elements).getResult());
      } else if (auto store = dyn_cast<mlir::affine::AffineStoreOp>(op)) {
        const mlir::Value value = vector_of(store.getValue());
        if (is_contiguous) {
          mlir::vector::StoreOp::create(builder_, value, store.getMemRef(), place_of(store, 0));
          continue;
        }
        for (int64_t lane = 0; lane < lanes; ++lane) {
          mlir::memref::StoreOp::create(builder_,
                                        mlir::vector::ExtractOp::create(builder_, value, lane),
                                        store.getMemRef(), place_of(store, lane));
        }
      } else {
        llvm::for_each(op.getOperands(), vector_of);
        for (mlir::Value result : builder_.clone(op, vectors)->getResults()) {
          result.setType(mlir::VectorType::get({lanes}, result.getType()));
        }
      }
    }
    mlir::scf::YieldOp::create(builder_, llvm::map_to_vector(loop_.getYieldedValues(), vector_of));
  }

  mlir::affine::AffineForOp loop_;
  mlir::ImplicitLocOpBuilder builder_;
  Values sums_;
};

void vectorize_loops(mlir::ModuleOp module) {
  module.walk([](mlir::affine::AffineForOp loop) {
    if (loop->hasAttr(kInnermost)) {
      LoopVectorizer(loop).vectorize();
    }
  });
}

const RegisteredPass kVectorize("vectorize", "Vectorises innermost loops for this processor",
                                vectorize_loops);

}  // namespace
}  // namespace plait::compiler
