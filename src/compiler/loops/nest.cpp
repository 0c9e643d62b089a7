#include "compiler/loops/nest.h"

#include <llvm/ADT/StringSwitch.h>
#include <mlir/Dialect/Linalg/IR/Linalg.h>
#include <mlir/IR/IRMapping.h>

namespace plait::compiler {
namespace {

namespace arith = mlir::arith;
namespace linalg = mlir::linalg;

constexpr llvm::StringLiteral kRowAxes = "row_axes";

Access access_of(mlir::Value value, mlir::AffineMap map) {
  auto window = value.getDefiningOp<WindowOp>();
  const Sizes place = window.getPlace().getSizes(), strides = window.getStrides().getSizes();
  Access access{window.getBuffer(), place[1], place[0], Sizes(map.getNumDims())};
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    access.strides[map.getDimPosition(dim)] = strides[dim];
  }
  return access;
}

Nest nest_of(linalg::GenericOp generic) {
  Nest nest;
  nest.sizes.resize(generic.getNumLoops());
  for (mlir::OpOperand& operand : generic->getOpOperands()) {
    const mlir::AffineMap map = generic.getMatchingIndexingMap(&operand);
    (generic.isDpsInput(&operand) ? nest.reads : nest.writes)
        .push_back(access_of(operand.get(), map));
    const Sizes sizes = operand.get().getDefiningOp<WindowOp>().getSizes().getSizes();
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      nest.sizes[map.getDimPosition(dim)] = sizes[dim];
    }
  }
  mlir::Block& body = *generic.getBody();
  nest.set_body(generic.getLoc(), [&](mlir::ImplicitLocOpBuilder& builder, mlir::ValueRange read) {
    mlir::IRMapping copies;
    copies.map(body.getArguments().take_front(read.size()), read);
    llvm::SmallVector<mlir::Value> values(body.getTerminator()->getOperands());
    llvm::SmallPtrSet<mlir::Operation*, 4> combiners;
    for (size_t index = 0; index < values.size(); ++index) {
      if (const mlir::Value sum = body.getArgument(read.size() + index); !sum.use_empty()) {
        mlir::Operation* combiner = *sum.user_begin();
        nest.writes[index].combiner = combiner_of(combiner);
        values[index] = combiner->getOperand(combiner->getOperand(0) == sum ? 1 : 0);
        combiners.insert(combiner);
      }
    }
    for (mlir::Operation& op : body.without_terminator()) {
      if (!combiners.contains(&op)) {
        builder.clone(op, copies);
      }
    }
    return llvm::map_to_vector(values, [&](mlir::Value x) { return copies.lookupOrDefault(x); });
  });
  return nest;
}

/// A write's window leaves out the axes that it combines.
std::pair<mlir::Value, mlir::AffineMap> window_of(mlir::ImplicitLocOpBuilder& builder,
                                                  const Nest& nest, const Access& access) {
  const auto known = [](const Size& size) {
    return size.constant().value_or(mlir::ShapedType::kDynamic);
  };
  Sizes sizes, strides;
  llvm::SmallVector<unsigned> axes;
  for (size_t axis = 0; axis < nest.sizes.size(); ++axis) {
    if (access.combiner == Combiner::kNone || access.strides[axis] != 0) {
      sizes.push_back(nest.sizes[axis]);
      strides.push_back(access.strides[axis]);
      axes.push_back(axis);
    }
  }
  mlir::MLIRContext* context = builder.getContext();
  const auto type =
      mlir::MemRefType::get(llvm::map_to_vector(sizes, known), element_of(access.buffer),
                            mlir::StridedLayoutAttr::get(context, known(access.offset),
                                                         llvm::map_to_vector(strides, known)));
  return {WindowOp::create(builder, type, access.buffer, SizesAttr::get(context, sizes),
                           SizesAttr::get(context, strides),
                           SizesAttr::get(context, Sizes{access.offset, access.capacity})),
          mlir::AffineMap::getMultiDimMapWithTargets(nest.sizes.size(), axes, context)};
}

void put_nest(mlir::ImplicitLocOpBuilder& builder, const Nest& nest) {
  llvm::SmallVector<mlir::Value> windows;
  llvm::SmallVector<mlir::AffineMap> maps;
  llvm::SmallVector<mlir::utils::IteratorType> kinds(nest.sizes.size(),
                                                     mlir::utils::IteratorType::parallel);
  for (const Access& access : nest.accesses()) {
    std::tie(windows.emplace_back(), maps.emplace_back()) = window_of(builder, nest, access);
    if (access.combiner != Combiner::kNone) {
      const mlir::Value identity = arith::ConstantOp::create(
          builder, identity_of(access.combiner, element_of(access.buffer)));
      linalg::FillOp::create(builder, identity, windows.back());
      for (size_t axis = 0; axis < kinds.size(); ++axis) {
        if (access.strides[axis] == 0) {
          kinds[axis] = mlir::utils::IteratorType::reduction;
        }
      }
    }
  }
  const size_t reads = nest.reads.size();
  linalg::GenericOp::create(
      builder, mlir::ValueRange(windows).take_front(reads),
      mlir::ValueRange(windows).drop_front(reads), maps, kinds,
      [&](mlir::OpBuilder& outer, mlir::Location location, mlir::ValueRange elements) {
        mlir::ImplicitLocOpBuilder inner(location, outer);
        auto values = nest.compute(inner, elements.take_front(reads));
        for (auto [value, write, sum] :
             llvm::zip(values, nest.writes, elements.drop_front(reads))) {
          value = combine(inner, write.combiner, sum, value);
        }
        linalg::YieldOp::create(inner, values);
      });
}

}  // namespace

Combiner combiner_named(llvm::StringRef name) {
  return llvm::StringSwitch<Combiner>(name)
      .Case("sum", Combiner::kSum)
      .Case("product", Combiner::kProduct)
      .Case("max", Combiner::kMax)
      .Case("min", Combiner::kMin)
      .Case("peak", Combiner::kPeak)
      .Default(Combiner::kNone);
}

mlir::TypedAttr identity_of(Combiner combiner, mlir::Type type) {
  mlir::Builder builder(type.getContext());
  if (combiner == Combiner::kSum || combiner == Combiner::kProduct) {
    return combiner == Combiner::kSum ? builder.getZeroAttr(type) : builder.getOneAttr(type);
  }
  const bool is_lowest = combiner != Combiner::kMin;
  if (auto real = dyn_cast<mlir::FloatType>(type)) {
    return builder.getFloatAttr(type, llvm::APFloat::getInf(real.getFloatSemantics(), is_lowest));
  }
  const unsigned bits = type.getIntOrFloatBitWidth();
  return builder.getIntegerAttr(type, is_lowest ? llvm::APInt::getSignedMinValue(bits)
                                                : llvm::APInt::getSignedMaxValue(bits));
}

mlir::Value combine(mlir::ImplicitLocOpBuilder& builder, Combiner combiner, mlir::Value sum,
                    mlir::Value value) {
  const auto either = [&]<class Real, class Whole>() -> mlir::Value {
    if (isa<mlir::FloatType>(getElementTypeOrSelf(sum))) {
      return Real::create(builder, sum, value, arith::FastMathFlags::contract);
    }
    return Whole::create(builder, sum, value);
  };
  switch (combiner) {
    case Combiner::kSum:
      return either.operator()<arith::AddFOp, arith::AddIOp>();
    case Combiner::kProduct:
      return either.operator()<arith::MulFOp, arith::MulIOp>();
    case Combiner::kMax:
      return either.operator()<arith::MaximumFOp, arith::MaxSIOp>();
    case Combiner::kMin:
      return either.operator()<arith::MinimumFOp, arith::MinSIOp>();
    case Combiner::kPeak:
      return either.operator()<arith::MaxNumFOp, arith::MaxSIOp>();
    case Combiner::kNone:
      break;
  }
  return value;
}

Combiner combiner_of(mlir::Operation* op) {
  return isa<arith::AddFOp, arith::AddIOp>(op)        ? Combiner::kSum
         : isa<arith::MulFOp, arith::MulIOp>(op)      ? Combiner::kProduct
         : isa<arith::MaximumFOp, arith::MaxSIOp>(op) ? Combiner::kMax
         : isa<arith::MinimumFOp, arith::MinSIOp>(op) ? Combiner::kMin
         : isa<arith::MaxNumFOp>(op)                  ? Combiner::kPeak
                                                      : Combiner::kNone;
}

void Nest::set_body(mlir::Location location,
                    llvm::function_ref<llvm::SmallVector<mlir::Value>(mlir::ImplicitLocOpBuilder&,
                                                                      mlir::ValueRange)>
                        compute) {
  const auto block = std::make_shared<mlir::Block>();
  for (const Access& read : reads) {
    block->addArgument(element_of(read.buffer), location);
  }
  mlir::ImplicitLocOpBuilder builder(location, location.getContext());
  builder.setInsertionPointToEnd(block.get());
  const auto values = compute(builder, block->getArguments());
  linalg::YieldOp::create(builder, values);
  body = block;
}

llvm::SmallVector<mlir::Value> Nest::compute(mlir::OpBuilder& builder,
                                             mlir::ValueRange read) const {
  mlir::IRMapping copies;
  copies.map(body->getArguments(), read);
  for (mlir::Operation& op : body->without_terminator()) {
    builder.clone(op, copies);
  }
  return llvm::map_to_vector(body->back().getOperands(),
                             [&](mlir::Value value) { return copies.lookupOrDefault(value); });
}

bool Nest::reduces() const {
  return llvm::any_of(writes, [](const Access& x) { return x.combiner != Combiner::kNone; });
}

mlir::ModuleOp kernels_of(mlir::ModuleOp module) {
  return module.lookupSymbol<mlir::ModuleOp>("kernels");
}

std::vector<mlir::func::FuncOp> each_kernel(mlir::ModuleOp module) {
  std::vector<mlir::func::FuncOp> found;
  if (mlir::ModuleOp kernels = kernels_of(module)) {
    llvm::copy_if(kernels.getOps<mlir::func::FuncOp>(), std::back_inserter(found),
                  [](mlir::func::FuncOp function) { return function->hasAttr(kRowAxes); });
  }
  return found;
}

std::vector<Nest> take_nests(mlir::func::FuncOp kernel) {
  std::vector<Nest> nests;
  for (const linalg::GenericOp generic : kernel.getOps<linalg::GenericOp>()) {
    nests.push_back(nest_of(generic));
  }
  for (mlir::Operation& op : llvm::make_early_inc_range(llvm::reverse(kernel.front()))) {
    if (isa<linalg::GenericOp, linalg::FillOp, WindowOp, arith::ConstantOp>(op) && op.use_empty()) {
      op.erase();
    }
  }
  return nests;
}

void put_nests(mlir::func::FuncOp kernel, const std::vector<Nest>& nests) {
  mlir::ImplicitLocOpBuilder builder(kernel.getLoc(), kernel.front().getTerminator());
  for (const Nest& nest : nests) {
    put_nest(builder, nest);
  }
  for (TemporaryOp temporary : llvm::make_early_inc_range(kernel.getOps<TemporaryOp>())) {
    if (temporary->use_empty()) {
      temporary.erase();
    }
  }
}

size_t row_axes_of(mlir::func::FuncOp kernel) {
  return kernel->getAttrOfType<mlir::IntegerAttr>(kRowAxes).getInt();
}

void set_row_axes(mlir::func::FuncOp kernel, size_t axes) {
  kernel->setAttr(kRowAxes, mlir::Builder(kernel).getI64IntegerAttr(axes));
}

mlir::Value value_of(const Size& size, mlir::func::FuncOp kernel) {
  auto builder = mlir::ImplicitLocOpBuilder::atBlockBegin(kernel.getLoc(), &kernel.front());
  const auto* symbols = llvm::find_if(kernel.getArguments(),
                                      [](mlir::Value each) { return each.getType().isIndex(); });
  mlir::Value sum;
  for (const auto& [product, factor] : size.terms()) {
    mlir::Value term = arith::ConstantIndexOp::create(builder, factor);
    for (const int symbol : product) {
      term = builder.createOrFold<arith::MulIOp>(symbols[symbol], term);
    }
    sum = sum ? arith::AddIOp::create(builder, sum, term) : term;
  }
  return sum ? sum : arith::ConstantIndexOp::create(builder, 0);
}

bool is_read(llvm::ArrayRef<Nest> nests, mlir::Value buffer) {
  return llvm::any_of(nests, [&](const Nest& nest) {
    return std::ranges::count(nest.reads, buffer, &Access::buffer) > 0;
  });
}

bool is_written(llvm::ArrayRef<Nest> nests, mlir::Value buffer) {
  return llvm::any_of(nests, [&](const Nest& nest) {
    return std::ranges::count(nest.writes, buffer, &Access::buffer) > 0;
  });
}

}  // namespace plait::compiler
