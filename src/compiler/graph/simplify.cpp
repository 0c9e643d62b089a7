#include "compiler/graph/simplify.h"

#include <map>

#include "compiler/graph/decompose.h"
#include "compiler/graph/functions.h"

namespace plait::compiler {
namespace {

/// Whether more than its values may be seen: it or a view of it is returned, or goes to a call
/// that may return it.
bool is_exposed(mlir::Value value) {
  return isa<StridedType>(value.getType()) &&
         llvm::any_of(value.getUsers(), [](mlir::Operation* user) {
           if (auto call = dyn_cast<CallOp>(user)) {
             return !only_reads(call);
           }
           return isa<ViewOp>(user) ? is_exposed(user->getResult(0)) : !is_fusible(user);
         });
}

mlir::Value view_before(mlir::Operation* user, mlir::Value tensor, const Layout& layout) {
  tensor = base_of(tensor);
  if (type_of(tensor).getLayout() == layout) {
    return tensor;
  }
  mlir::ImplicitLocOpBuilder builder(user->getLoc(), user);
  return ViewOp::create(builder, with_layout(type_of(tensor), layout), tensor);
}

/// A constant in place of a filled tensor, and size 1 in place of stride 0.
mlir::Value least_operand(MapOp map, mlir::Value operand) {
  if (!isa<StridedType>(operand.getType())) {
    return operand;
  }
  auto fill = base_of(operand).getDefiningOp<MapOp>();
  if (fill && fill.getFunction() == "copy" && fill.getCompute() == fill.getType().getDtype()) {
    if (auto constant = fill.getInputs()[0].getDefiningOp<mlir::arith::ConstantOp>()) {
      mlir::ImplicitLocOpBuilder builder(map.getLoc(), map);
      return mlir::arith::ConstantOp::create(builder,
                                             held_as(constant.getValue(), fill.getCompute()));
    }
  }
  Layout layout = type_of(operand).getLayout();
  for (auto [size, stride] : llvm::zip(layout.sizes, layout.strides)) {
    size = stride == 0 ? 1 : size;
  }
  const Layout base = type_of(base_of(operand)).getLayout();
  if (lie_alike(layout, base)) {
    return base_of(operand);
  }
  return layout == type_of(operand).getLayout() ? operand : view_before(map, operand, layout);
}

/// Computes once what is the same all along a dim, if only maps read it.
void shrink_to_operands(MapOp map) {
  Sizes sizes(map.getType().getLayout().sizes.size(), 1);
  for (const mlir::Value operand : map.getInputs()) {
    const auto type = dyn_cast<StridedType>(operand.getType());
    const Sizes own = type ? type.getLayout().sizes : Sizes();
    for (auto [size, other] : llvm::zip(llvm::reverse(sizes), llvm::reverse(own))) {
      size = other == 1 ? size : other;
    }
  }
  if (sizes != map.getType().getLayout().sizes &&
      llvm::all_of(map->getUsers(), llvm::IsaPred<MapOp>)) {
    Formula formula(map, "");
    formula.follow(map.getType());
    map.getResult().setType(formula.dense(sizes, map.getType().getDtype()));
  }
}

/// What a copy may be replaced with, or null.
mlir::Value source_of_copy(MapOp map) {
  const mlir::Value source = map.getInputs()[0];
  const auto type = dyn_cast<StridedType>(source.getType());
  if (map.getFunction() != "copy" || !type || type.getDtype() != map.getCompute() ||
      type.getDtype() != map.getType().getDtype() ||
      !lie_alike(type.getLayout(), map.getType().getLayout())) {
    return {};
  }
  mlir::Operation* maker = source.getDefiningOp();
  const bool is_own = maker != nullptr && is_fusible(maker) && !is_exposed(source);
  return is_own || !is_exposed(map) ? view_before(map, source, map.getType().getLayout()) : nullptr;
}

/// Equal for operations that compute the same.
std::vector<const void*> key_of(mlir::Operation* op) {
  std::vector<const void*> key = {op->getName().getAsOpaquePointer(),
                                  op->getResult(0).getType().getAsOpaquePointer(),
                                  op->getPropertiesAsAttribute().getAsOpaquePointer()};
  for (const mlir::Value operand : op->getOperands()) {
    key.push_back(operand.getAsOpaquePointer());
  }
  return key;
}

void remove_dead_values(mlir::Block& block) {
  for (mlir::Operation& op : llvm::make_early_inc_range(llvm::reverse(block))) {
    // torch's C++ writes `1 - x` with a fill of an empty tensor, whose operand would have to be
    // stored.
    auto call = dyn_cast<CallOp>(op);
    if (op.use_empty() &&
        (call ? call.getCallee() == "aten.empty_like.default" : !isa<mlir::func::ReturnOp>(op))) {
      op.erase();
    }
  }
}

void remove_needless_work(mlir::Block& block) {
  for (mlir::Operation& op : block) {
    if (auto view = dyn_cast<ViewOp>(op)) {
      const mlir::Value base = base_of(view);
      view.getInputMutable().set(base);
      if (base.getType() == view.getType()) {
        // An output that was a view stays one, for autograd tells the two apart.
        view.getResult().replaceUsesWithIf(
            base, [](mlir::OpOperand& use) { return !isa<mlir::func::ReturnOp>(use.getOwner()); });
      }
    } else if (auto map = dyn_cast<MapOp>(op)) {
      for (mlir::OpOperand& operand : map->getOpOperands()) {
        operand.set(least_operand(map, operand.get()));
      }
      shrink_to_operands(map);
      if (const mlir::Value source = source_of_copy(map)) {
        map.getResult().replaceAllUsesWith(source);
      }
    }
  }
}

void merge_equal_values(mlir::Block& block) {
  std::map<std::vector<const void*>, mlir::Value> values;
  for (mlir::Operation& op : llvm::make_early_inc_range(block)) {
    if (isa<CallOp, LaunchOp, mlir::func::ReturnOp>(op)) {
      continue;
    }
    mlir::Value value = op.getResult(0);
    const auto [first, is_new] = values.emplace(key_of(&op), value);
    if (!is_new && !(is_exposed(value) && is_exposed(first->second))) {
      value.replaceAllUsesWith(first->second);
      op.erase();
    }
  }
}

}  // namespace

void simplify_graph(mlir::func::FuncOp graph) {
  mlir::Block& block = graph.front();
  remove_dead_values(block);
  remove_needless_work(block);
  remove_dead_values(block);
  merge_equal_values(block);
}

}  // namespace plait::compiler
