// Kernels keep half types in float32 and contract products with sums. This marks where they must
// not.
#include "compiler/graph/promote.h"

#include "compiler/graph/functions.h"
#include "compiler/passes.h"

namespace plait::compiler {
namespace {

bool is_real_tensor(mlir::Value value) {
  const auto type = dyn_cast<StridedType>(value.getType());
  return type && is_floating(type.getDtype());
}

bool is_discontinuous(mlir::Operation* op) {
  if (!is_fusible(op) || llvm::none_of(op->getOperands(), is_real_tensor)) {
    return false;
  }
  if (!is_real_tensor(op->getResult(0))) {
    return true;
  }
  if (auto map = dyn_cast<MapOp>(op)) {
    // A kink is a step in the gradient, but for those that only guard a composite's range.
    const bool is_kink =
        llvm::is_contained({"max", "min", "abs"}, map.getFunction()) && !op->hasAttr(kPattern);
    return is_kink || !is_floating(map.getCompute()) || is_comparison(map.getFunction()) ||
           llvm::is_contained({"floor", "ceil", "trunc", "round"}, map.getFunction());
  }
  auto reduction = dyn_cast<ReduceOp>(op);
  return reduction && llvm::is_contained({"max", "min"}, reduction.getCombiner());
}

/// A conversion that loses bits, and that the program asked for.
bool is_asked_narrowing(MapOp map) {
  const auto origin = map->getAttrOfType<mlir::StringAttr>(kOrigin);
  const mlir::Value input = map.getInputs()[0];
  if (map.getFunction() != "copy" || !origin || !isa<StridedType>(input.getType()) ||
      !llvm::is_contained(
          {"aten._to_copy.default", "aten.copy.default", "prims.convert_element_type.default"},
          origin.getValue())) {
    return false;
  }
  const llvm::StringRef from = type_of(input).getDtype(), to = map.getType().getDtype();
  return is_floating(to) && from != to && to != "float64" && to != widened(from);
}

void promote_graph(mlir::ModuleOp module) {
  mlir::func::FuncOp graph = graph_of(module);
  const llvm::DenseSet<mlir::Operation*> decisive = decisive_operations(graph);
  for (MapOp map : graph.getOps<MapOp>()) {
    if (decisive.contains(map) || is_asked_narrowing(map)) {
      map.setExact(true);
    }
  }
}

const RegisteredPass kPromotePass("promote", "Marks the maps that must round as eager mode does",
                                  promote_graph);

}  // namespace

llvm::DenseSet<mlir::Operation*> decisive_operations(mlir::func::FuncOp graph) {
  llvm::DenseSet<mlir::Operation*> decisive;
  for (mlir::Operation& op : llvm::reverse(graph.front())) {
    if (is_discontinuous(&op)) {
      decisive.insert(&op);
    }
    if (!decisive.contains(&op)) {
      continue;
    }
    for (const mlir::Value operand : op.getOperands()) {
      mlir::Operation* maker = base_of(operand).getDefiningOp();
      if (maker != nullptr && is_fusible(maker)) {
        decisive.insert(maker);
      }
    }
  }
  return decisive;
}

}  // namespace plait::compiler
