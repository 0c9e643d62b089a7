#include "compiler/graph/formula.h"

#include <algorithm>

#include "compiler/graph/functions.h"

namespace plait::compiler {
namespace {

constexpr const char* kUnmatchedSizes = "sizes that are not known to match";

std::optional<Sizes> broadcast_sizes(Sizes one, const Sizes& other) {
  if (one.size() < other.size()) {
    one.insert(one.begin(), other.size() - one.size(), 1);
  }
  for (auto [size, wanted] : llvm::zip(llvm::reverse(one), llvm::reverse(other))) {
    if (size == 1) {
      size = wanted;
    } else if (wanted != 1 && wanted != size) {
      return std::nullopt;
    }
  }
  return one;
}

/// The same elements in the same places, with other dims of size 1.
Layout with_unit_dims(const Layout& layout, const Sizes& sizes) {
  Layout result = Layout::contiguous(sizes);
  result.offset = layout.offset;
  size_t from = 0;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    while (from < layout.sizes.size() && layout.sizes[from] == 1) {
      ++from;
    }
    if (sizes[dim] != 1) {
      if (from == layout.sizes.size() || layout.sizes[from] != sizes[dim]) {
        throw Inexpressible(kUnmatchedSizes);
      }
      result.strides[dim] = layout.strides[from++];
    }
  }
  if (result.elements() != layout.elements()) {
    throw Inexpressible(kUnmatchedSizes);
  }
  return result;
}

bool has_dim(DimSet dims, size_t dim) { return (dims >> dim & 1) != 0; }

}  // namespace

Term Term::apply(llvm::StringRef function, llvm::ArrayRef<Term> operands) {
  for (const Term& operand : operands) {
    if (operand.formula_ != nullptr) {
      return operand.formula_->map(function, operands);
    }
  }
  throw Inexpressible("a function of numbers alone");
}

Formula::Formula(mlir::Operation* before, llvm::StringRef origin, mlir::StringAttr pattern)
    : builder_(before->getLoc(), before),
      origin_(builder_.getStringAttr(origin)),
      pattern_(pattern),
      device_(device_of(before->getParentOfType<mlir::ModuleOp>())) {}

void Formula::follow(StridedType type) {
  const Layout layout = type.getLayout();
  const llvm::ArrayRef<int64_t> hints = hints_of(builder_.getBlock()->getParentOp());
  const size_t rank = layout.sizes.size();
  // A dim that takes no room keeps its place, and the others are sorted around it.
  llvm::SmallVector<size_t> places;
  llvm::SmallVector<std::pair<int64_t, size_t>> strided;
  order_.clear();
  for (size_t back = 0; back < rank; ++back) {
    order_.push_back(back);
    const Size& stride = layout.strides[rank - 1 - back];
    if (layout.sizes[rank - 1 - back] != 1 && stride != 0) {
      places.push_back(back);
      strided.emplace_back(stride.at(hints), back);
    }
  }
  llvm::sort(strided);
  for (const auto& [place, dim] : llvm::zip(places, strided)) {
    order_[place] = dim.second;
  }
}

StridedType Formula::dense(const Sizes& sizes, llvm::StringRef dtype) const {
  const size_t rank = sizes.size();
  Layout layout{sizes, Sizes(rank), 0};
  Size covered = 1;
  for (size_t place = 0; place < std::max(rank, order_.size()); ++place) {
    if (const size_t back = place < order_.size() ? order_[place] : place; back < rank) {
      layout.strides[rank - 1 - back] = covered;
      covered = covered * sizes[rank - 1 - back];
    }
  }
  return StridedType::get(builder_.getContext(), dtype, layout, device_);
}

void Formula::begin_pattern(llvm::StringRef name) {
  pattern_ = new_pattern(*builder_.getBlock(), name);
}

Term Formula::keep(mlir::Operation* op) {
  made_.push_back(op);
  if (is_fusible(op)) {
    op->setAttr(kOrigin, origin_);
    if (pattern_) {
      op->setAttr(kPattern, pattern_);
    }
  }
  return {*this, op->getResult(0)};
}

mlir::Value Formula::value_for(const Term& term) {
  return term.value() ? term.value() : constant(builder_.getF64FloatAttr(term.number_)).value();
}

Term Formula::constant(mlir::TypedAttr number) {
  return keep(mlir::arith::ConstantOp::create(builder_, number));
}

Term Formula::size(const Size& size) {
  if (const auto number = size.constant()) {
    return constant(builder_.getI64IntegerAttr(*number));
  }
  return keep(SizeOp::create(builder_, SizeType::get(builder_.getContext(), size)));
}

Term Formula::map_to(StridedType type, llvm::StringRef function, llvm::ArrayRef<Term> operands,
                     llvm::StringRef compute) {
  if (!has_function(function, operands.size(), compute)) {
    throw Inexpressible((function + " in " + compute).str());
  }
  const Sizes sizes = type.getLayout().sizes;
  llvm::SmallVector<mlir::Value> inputs;
  for (const Term& operand : operands) {
    if (broadcast_sizes(sizes, operand.sizes()) != sizes) {
      throw Inexpressible(kUnmatchedSizes);
    }
    inputs.push_back(value_for(operand));
  }
  return keep(MapOp::create(builder_, type, function, inputs, compute, false));
}

Term Formula::map(llvm::StringRef function, llvm::ArrayRef<Term> operands,
                  llvm::StringRef compute) {
  Sizes sizes;
  for (const Term& operand : operands) {
    sizes = broadcast_sizes(sizes, operand.sizes()).value_or(sizes);
  }
  compute = compute.empty() ? compute_ : compute;
  return map_to(dense(sizes, is_comparison(function) ? "bool" : widened(compute)), function,
                operands, compute);
}

Term Formula::convert(const Term& term, llvm::StringRef dtype) {
  return term.type() && term.type().getDtype() == dtype ? term : spread(term, term.sizes(), dtype);
}

Term Formula::spread(const Term& term, const Sizes& sizes, llvm::StringRef dtype) {
  return map_to(dense(sizes, dtype), "copy", term, dtype);
}

Term Formula::reduce(llvm::StringRef combiner, const Term& tensor, DimSet dims) {
  Sizes sizes = tensor.sizes();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    sizes[dim] = has_dim(dims, dim) ? 1 : sizes[dim];
  }
  const llvm::StringRef dtype = is_floating(compute_) || compute_ == "int64" ? compute_ : "int32";
  if (sizes == tensor.sizes()) {
    return convert(tensor, dtype);
  }
  return keep(ReduceOp::create(builder_, dense(sizes, dtype), combiner, tensor.value()));
}

Term Formula::count(const Term& tensor, DimSet dims) {
  const Sizes sizes = tensor.sizes();
  Size product = 1;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    product = product * (has_dim(dims, dim) ? sizes[dim] : 1);
  }
  return size(product);
}

Term Formula::join(llvm::ArrayRef<Term> tensors, size_t dim, llvm::StringRef dtype) {
  if (tensors.size() == 1) {
    return tensors[0];
  }
  Sizes sizes = tensors[0].sizes();
  Size length = 0;
  llvm::SmallVector<mlir::Value> inputs;
  for (const Term& tensor : tensors) {
    sizes[dim] = tensor.sizes()[dim];
    length = length + sizes[dim];
    if (tensor.sizes() != sizes) {
      throw Inexpressible(kUnmatchedSizes);
    }
    inputs.push_back(tensor.type().getDtype() == dtype ? tensor.value()
                                                       : finish(tensor, dense(sizes, dtype)));
  }
  sizes[dim] = length;
  return keep(ConcatOp::create(builder_, dense(sizes, dtype), inputs, dim));
}

Term Formula::view(const Term& tensor, const Layout& layout) {
  return keep(ViewOp::create(builder_, with_layout(tensor.type(), layout), tensor.value()));
}

Term Formula::slice(const Term& tensor, size_t dim, const Size& start, const Size& length) {
  Layout layout = tensor.type().getLayout();
  layout.offset = layout.offset + start * layout.strides[dim];
  layout.sizes[dim] = length;
  return view(tensor, layout);
}

Term Formula::unsqueeze(const Term& tensor, size_t dim) {
  Sizes sizes = tensor.sizes();
  sizes.insert(sizes.begin() + dim, 1);
  return view(tensor, with_unit_dims(tensor.type().getLayout(), sizes));
}

Term Formula::call(llvm::StringRef callee, mlir::ValueRange operands,
                   llvm::ArrayRef<mlir::Attribute> arguments, StridedType result,
                   llvm::StringRef reason) {
  return keep(CallOp::create(builder_, mlir::TypeRange(result), callee, operands,
                             builder_.getArrayAttr(arguments), builder_.getStringAttr(reason)));
}

mlir::Value Formula::finish(const Term& term, StridedType type) {
  const Layout wanted = type.getLayout();
  const Layout layout = broadcast_sizes(wanted.sizes, term.sizes()) == wanted.sizes
                            ? wanted
                            : with_unit_dims(wanted, term.sizes());
  mlir::Operation* op = term.type() ? term.value().getDefiningOp() : nullptr;
  Term result = term;
  if (llvm::is_contained(made_, op) && !isa<ViewOp>(op) &&
      ((isa<MapOp>(op) && op->use_empty()) ||
       (term.type().getDtype() == type.getDtype() && lie_alike(term.type().getLayout(), layout)))) {
    result.value().setType(with_layout(type, layout));
  } else {
    result = map_to(with_layout(type, layout), "copy", term, type.getDtype());
  }
  return (layout == wanted ? result : view(result, wanted)).value();
}

void Formula::abandon() {
  while (!made_.empty()) {
    made_.pop_back_val()->erase();
  }
}

mlir::StringAttr new_pattern(mlir::Block& block, llvm::StringRef name) {
  int next = 0;
  for (mlir::Operation& op : block) {
    const auto pattern = dyn_cast_or_null<mlir::StringAttr>(op.getDiscardableAttr(kPattern));
    if (int number = 0;
        pattern && !pattern.getValue().rsplit(' ').second.getAsInteger(10, number)) {
      next = std::max(next, number + 1);
    }
  }
  return mlir::StringAttr::get(block.getParentOp()->getContext(), name + " " + llvm::Twine(next));
}

bool lie_alike(const Layout& one, const Layout& other) {
  if (one.sizes != other.sizes || one.offset != other.offset) {
    return false;
  }
  return llvm::all_of(llvm::seq(one.sizes.size()), [&](size_t dim) {
    return one.sizes[dim] == 1 || one.strides[dim] == other.strides[dim];
  });
}

StridedType with_layout(StridedType type, const Layout& layout) {
  return StridedType::get(type.getContext(), type.getDtype(), layout, type.getDevice());
}

}  // namespace plait::compiler
