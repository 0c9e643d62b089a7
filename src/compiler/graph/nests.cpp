#include "compiler/graph/nests.h"

namespace plait::compiler {
namespace {

Access access_over(const Sizes& axes, mlir::Value tensor) {
  const mlir::Value base = base_of(tensor);
  const Layout own = type_of(tensor).getLayout(), whole = type_of(base).getLayout();
  Access access{base, whole.elements(), own.offset - whole.offset, Sizes(axes.size())};
  for (size_t dim = 0; dim < own.sizes.size(); ++dim) {
    if (own.sizes[dim] != 1) {
      access.strides[axes.size() - own.sizes.size() + dim] = own.strides[dim];
    }
  }
  return access;
}

}  // namespace

std::vector<Nest> nests_for(mlir::Operation* op) {
  const mlir::Value result = op->getResult(0);
  std::vector<Nest> nests;
  if (auto concat = dyn_cast<ConcatOp>(op)) {
    Access target = access_over(type_of(result).getLayout().sizes, result);
    for (const mlir::Value part : concat.getInputs()) {
      const Sizes sizes = type_of(part).getLayout().sizes;
      nests.push_back({sizes, {access_over(sizes, part)}, {target}, {}});
      target.offset = target.offset + sizes[concat.getDim()] * target.strides[concat.getDim()];
    }
    return nests;
  }
  auto reduce = dyn_cast<ReduceOp>(op);
  Nest& nest = nests.emplace_back();
  nest.sizes = type_of(reduce ? reduce.getInput() : result).getLayout().sizes;
  for (const mlir::Value input : op->getOperands()) {
    if (isa<StridedType>(input.getType())) {
      nest.reads.push_back(access_over(nest.sizes, input));
    }
  }
  nest.writes = {access_over(nest.sizes, result)};
  if (reduce && nest.sizes != type_of(result).getLayout().sizes) {
    nest.writes[0].combiner = combiner_named(reduce.getCombiner());
  }
  return nests;
}

bool escapes(mlir::Value tensor, const llvm::DenseSet<mlir::Operation*>& group) {
  return llvm::any_of(tensor.getUsers(), [&](mlir::Operation* user) {
    return isa<ViewOp>(user) ? escapes(user->getResult(0), group) : !group.contains(user);
  });
}

}  // namespace plait::compiler
