// Builds the index arithmetic and the loops of a GPU's kernel. Indices have 64 bits.
#pragma once

#include <mlir/Dialect/SCF/IR/SCF.h>

#include "compiler/graph/dialect.h"

namespace plait::compiler::cuda {

namespace arith = mlir::arith;
using mlir::Value;
using Values = llvm::SmallVector<Value>;

class IndexWriter {
 protected:
  explicit IndexWriter(mlir::Location location) : b_(location, location.getContext()) {}

  Value plus(Value left, Value right) { return b_.createOrFold<arith::AddIOp>(left, right); }
  Value times(Value left, Value right) { return b_.createOrFold<arith::MulIOp>(left, right); }
  Value below(Value left, Value right) {
    return arith::CmpIOp::create(b_, arith::CmpIPredicate::slt, left, right);
  }
  Value both(Value left, Value right) { return arith::AndIOp::create(b_, left, right); }

  Value value(const Size& size) {
    Value sum = arith::ConstantIndexOp::create(b_, 0);
    for (const auto& [symbols, factor] : size.terms()) {
      Value term = arith::ConstantIndexOp::create(b_, factor);
      for (const int symbol : symbols) {
        term = times(symbols_[symbol], term);
      }
      sum = plus(term, sum);
    }
    return sum;
  }

  /// The coordinates of a row-major position. A GPU divides far faster in 32 bits.
  Values point(Value position, llvm::ArrayRef<Size> sizes) {
    const auto count = product_of(sizes).constant();
    const bool is_narrow = count && *count <= INT32_MAX;
    const mlir::Type index = b_.getIndexType(), type = is_narrow ? b_.getI32Type() : index;
    const auto as = [&](mlir::Type wanted, Value number) -> Value {
      return number.getType() == wanted ? number : arith::IndexCastUIOp::create(b_, wanted, number);
    };
    Values coordinates(sizes.size(), position);
    for (size_t axis = sizes.size(); axis-- > 1;) {
      const Value size = as(type, value(sizes[axis]));
      position = as(type, position);
      coordinates[axis] = as(index, arith::RemUIOp::create(b_, position, size));
      position = arith::DivUIOp::create(b_, position, size);
      coordinates[axis - 1] = as(index, position);
    }
    return coordinates;
  }

  Values loop(Value first, Value end, Value step, const Values& carried,
              llvm::function_ref<Values(Value, Values)> body) {
    auto op =
        mlir::scf::ForOp::create(b_, first, end, step, carried,
                                 [](mlir::OpBuilder&, mlir::Location, Value, mlir::ValueRange) {});
    const mlir::OpBuilder::InsertionGuard guard(b_);
    b_.setInsertionPointToStart(op.getBody());
    mlir::scf::YieldOp::create(
        b_, body(op.getInductionVar(), llvm::to_vector_of<Value>(op.getRegionIterArgs())));
    return op.getResults();
  }
  void loop(Value first, Value end, Value step, llvm::function_ref<void(Value)> body) {
    loop(first, end, step, {}, [&](Value at, Values none) {
      body(at);
      return none;
    });
  }
  void only_if(Value condition, llvm::function_ref<void()> body) {
    auto op = mlir::scf::IfOp::create(b_, condition, false);
    const mlir::OpBuilder::InsertionGuard guard(b_);
    b_.setInsertionPointToStart(op.thenBlock());
    body();
  }

  mlir::ImplicitLocOpBuilder b_;
  Values symbols_;
};

}  // namespace plait::compiler::cuda
