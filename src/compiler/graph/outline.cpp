// Replaces each group by a launch of a kernel, which has a nest for each of its operations.
#include <llvm/ADT/MapVector.h>
#include <llvm/ADT/SetVector.h>

#include "compiler/graph/functions.h"
#include "compiler/graph/nests.h"
#include "compiler/passes.h"

namespace plait::compiler {
namespace {

using Group = std::vector<mlir::Operation*>;

mlir::Type buffer_for(mlir::Value tensor) {
  return mlir::MemRefType::get({mlir::ShapedType::kDynamic},
                               stored_type(tensor.getContext(), type_of(tensor).getDtype()));
}

mlir::Value emit_element(mlir::ImplicitLocOpBuilder& builder, mlir::Operation* op,
                         mlir::ValueRange read, mlir::func::FuncOp kernel) {
  if (auto reduce = dyn_cast<ReduceOp>(op)) {
    return emit_conversion(builder, read[0], reduce.getInput().getType().getDtype(),
                           reduce.getType().getDtype(), /*is_exact=*/false);
  }
  auto map = dyn_cast<MapOp>(op);
  if (!map) {
    return read[0];
  }
  llvm::SmallVector<mlir::Value> operands;
  for (auto next = read.begin(); const mlir::Value input : map.getInputs()) {
    if (isa<StridedType>(input.getType())) {
      operands.push_back(*next++);
    } else if (const auto size = dyn_cast<SizeType>(input.getType())) {
      operands.push_back(mlir::arith::IndexCastOp::create(builder, builder.getI64Type(),
                                                          value_of(size.getSize(), kernel)));
    } else {
      operands.push_back(builder.clone(*input.getDefiningOp())->getResult(0));
    }
  }
  return emit_function(builder, map, operands);
}

/// `tensors` become its buffers.
mlir::func::FuncOp kernel_for(const Group& group, llvm::ArrayRef<mlir::Value> tensors) {
  mlir::ImplicitLocOpBuilder builder(group[0]->getLoc(), group[0]->getContext());
  auto types = llvm::map_to_vector(tensors, buffer_for);
  types.append(hints_of(group[0]).size(), builder.getIndexType());
  auto kernel = mlir::func::FuncOp::create(builder, "kernel", builder.getFunctionType(types, {}));
  set_row_axes(kernel, 0);
  builder.setInsertionPointToEnd(kernel.addEntryBlock());
  builder.setInsertionPoint(mlir::func::ReturnOp::create(builder));

  llvm::DenseMap<mlir::Value, mlir::Value> buffers;
  for (const auto [tensor, buffer] : llvm::zip(tensors, kernel.getArguments())) {
    buffers[tensor] = buffer;
  }
  std::vector<Nest> nests;
  for (mlir::Operation* op : group) {
    if (const mlir::Value result = op->getResult(0); !buffers.contains(result)) {
      buffers[result] = TemporaryOp::create(builder, buffer_for(result));
    }
    for (Nest& nest : nests_for(op)) {
      for (Access& access : nest.accesses()) {
        access.buffer = buffers[access.buffer];
      }
      nest.set_body(op->getLoc(), [&](mlir::ImplicitLocOpBuilder& body, mlir::ValueRange read) {
        return llvm::SmallVector<mlir::Value>{emit_element(body, op, read, kernel)};
      });
      nests.push_back(nest);
    }
  }
  put_nests(kernel, nests);
  return kernel;
}

void describe(LaunchOp launch, const Group& group) {
  for (const llvm::StringRef name : {kOrigin, kPattern, kApart}) {
    llvm::SetVector<mlir::Attribute> values;
    for (mlir::Operation* op : group) {
      if (const mlir::Attribute value = op->getAttr(name)) {
        values.insert(value);
      }
    }
    if (!values.empty()) {
      launch->setAttr(name, mlir::Builder(launch).getArrayAttr(values.getArrayRef()));
    }
  }
}

/// Kernels that read the same are one.
void outline_group(const Group& group, mlir::ModuleOp kernels,
                   llvm::StringMap<std::string>& names) {
  const llvm::DenseSet<mlir::Operation*> members(group.begin(), group.end());
  llvm::SetVector<mlir::Value> inputs;
  llvm::SmallVector<mlir::Value> results;
  for (mlir::Operation* op : group) {
    for (const mlir::Value operand : op->getOperands()) {
      const mlir::Value base = base_of(operand);
      if (isa<StridedType>(base.getType()) && !members.contains(base.getDefiningOp())) {
        inputs.insert(base);
      }
    }
    if (escapes(op->getResult(0), members)) {
      results.push_back(op->getResult(0));
    }
  }
  if (results.empty()) {
    return;
  }
  llvm::SmallVector<mlir::Value> tensors(inputs.getArrayRef());
  tensors.append(results);
  mlir::OwningOpRef kernel(kernel_for(group, tensors));
  const auto [entry, is_new] =
      names.try_emplace(text_of(*kernel), "kernel_" + std::to_string(names.size()));
  if (is_new) {
    kernel->setName(entry->second);
    kernels.push_back(kernel.release());
  }

  mlir::ImplicitLocOpBuilder builder(group[0]->getLoc(), group[0]);
  auto launch = LaunchOp::create(builder, mlir::ValueRange(results).getTypes(), entry->second,
                                 inputs.getArrayRef());
  describe(launch, group);
  for (auto [result, replacement] : llvm::zip(results, launch.getResults())) {
    result.replaceAllUsesWith(replacement);
  }
}

void outline(mlir::ModuleOp module) {
  mlir::Block& graph = graph_of(module).front();
  llvm::MapVector<mlir::Attribute, Group> groups;
  for (mlir::Operation& op : graph) {
    if (is_fusible(&op)) {
      groups[op.getAttr(kGroup)].push_back(&op);
    }
  }
  auto kernels = mlir::ModuleOp::create(module.getLoc(), "kernels");
  module.push_back(kernels);
  llvm::StringMap<std::string> names;
  for (const auto& [number, group] : groups) {
    outline_group(group, kernels, names);
  }
  for (mlir::Operation& op : llvm::make_early_inc_range(llvm::reverse(graph))) {
    if (op.use_empty() && !isa<CallOp, LaunchOp, mlir::func::ReturnOp>(op)) {
      op.erase();
    }
  }
}

const RegisteredPass kOutline("outline", "Makes each group a kernel of linalg.generic operations",
                              outline);

}  // namespace
}  // namespace plait::compiler
