// A vector core's loops over tiles.
#pragma once

#include "compiler/ascend/core.h"
#include "compiler/ascend/plan.h"

namespace plait::compiler::ascend {

/// Builds into a function that has the arguments of tile.h. Sizes may use its three indices as the
/// symbols that follow the kernel's.
class Walk {
 public:
  Walk(mlir::func::FuncOp function, const Plan& plan);

  /// Runs the nests in each task of this core. Their accesses name buffers of the function.
  void run_tasks(const std::vector<Nest>& nests);
  /// Runs the whole nest on this core.
  void run_alone(const Nest& nest);

  mlir::ImplicitLocOpBuilder builder;
  VectorCore core;
  /// Buffers that hold only the rows of the current tile.
  llvm::DenseSet<mlir::Value> temporaries;

 private:
  mlir::Value index(const Size& size);
  void loop(mlir::Value from, mlir::Value to, mlir::Value step,
            llvm::function_ref<void(mlir::Value)> body);
  /// Makes tiles begin at `start` in the axis.
  void enter(const Nest& nest, size_t axis, mlir::Value start);
  Spread spread_of(const Nest& nest, const Sizes& strides) const;
  Tile place_of(const Nest& nest, const Access& access);

  void run(const Nest& nest, llvm::ArrayRef<size_t> dealt);
  void compute(const Nest& nest, const std::vector<Tile>& sums);

  const Plan& plan_;
  std::vector<mlir::Value> symbols_;
  std::map<size_t, mlir::Value> starts_;
};

/// A nest that sets to the combiner's identity each element that `write` reaches.
Nest clearing(Sizes sizes, Access write, mlir::Location location);

}  // namespace plait::compiler::ascend
