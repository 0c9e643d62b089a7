#include "compiler/ascend/tile.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "compiler/ascend/instructions.h"
#include "compiler/ascend/walk.h"
#include "compiler/passes.h"

namespace plait::compiler::ascend {
namespace {

/// Of the unified buffer's 192 KiB. bishengir-compile needs the rest for reductions and broadcasts.
constexpr int64_t kUsableBytes = 160 * 1024;
/// Of those, for temporaries and partial sums.
constexpr int64_t kResidentBytes = 64 * 1024;
constexpr int64_t kMostElements = 4096;

Nest copying(const Sizes& sizes, const Access& read, const Access& write, mlir::Location location) {
  Nest nest{sizes, {read}, {write}, nullptr};
  nest.set_body(location, [](mlir::ImplicitLocOpBuilder&, mlir::ValueRange elements) {
    return llvm::SmallVector<mlir::Value>(elements);
  });
  return nest;
}

/// Whether each tile of the buffer would be whole rows that begin at a block.
bool is_aligned(mlir::Value buffer, const Size& capacity, const std::vector<Nest>& nests,
                const Plan& plan) {
  const auto is_whole = [&](const Size& elements) {
    return elements.constant() &&
           *elements.constant() * bytes_of(element_of(buffer)) % kBlockBytes == 0;
  };
  for (const Nest& nest : nests) {
    for (const Access& access : nest.accesses()) {
      if (access.buffer != buffer || capacity == 1) {
        continue;
      }
      if (!plan.across(nest) || access.strides.back() != 1 || !is_whole(access.offset) ||
          !llvm::all_of(llvm::drop_end(access.strides), is_whole) ||
          (plan.down && access.strides[*plan.down] != 0)) {
        return false;
      }
    }
  }
  return capacity.constant().has_value();
}

/// Builds the functions of one kernel.
class Tiler {
 public:
  explicit Tiler(mlir::func::FuncOp kernel) : kernel_(kernel), hints_(hints_of(kernel)) {
    const auto symbols =
        llvm::count_if(kernel.getArgumentTypes(), std::mem_fn(&mlir::Type::isIndex));
    copies_ = Size::symbol(symbols);
    core_ = Size::symbol(symbols + 2);
    hints_.resize(symbols);
    hints_.push_back(kMostCores);
  }

  /// Null if it does not fit the unified buffer.
  mlir::OwningOpRef<mlir::ModuleOp> tiled(const RowLoops& loops, int64_t elements) {
    mlir::OwningOpRef module = mlir::ModuleOp::create(kernel_.getLoc());
    scratch_types_.clear();
    scratch_bytes_.clear();
    partials_.clear();
    if (!add_function(*module, kernel_.getName().str(), loops, elements)) {
      return nullptr;
    }
    auto first = cast<mlir::func::FuncOp>(module->getBody()->front());
    set_row_axes(first, loops.rows.size());
    first->setAttr(kScratch, SizesAttr::get(kernel_.getContext(), scratch_bytes_));
    for (const auto [number, partial] : llvm::enumerate(partials_)) {
      const auto& [write, scratch] = partial;
      const mlir::Value copies = first.getArgument(scratch);
      RowLoops combining = loops;
      combining.nests = {copying({copies_, write.capacity}, {copies, 0, 0, {write.capacity, 1}},
                                 {write.buffer, write.capacity, 0, {0, 1}, write.combiner},
                                 kernel_.getLoc())};
      const std::string name = kernel_.getName().str() + "_combine" + std::to_string(number);
      if (!add_function(*module, name, combining, elements)) {
        return nullptr;
      }
    }
    return module;
  }

 private:
  bool add_function(mlir::ModuleOp module, const std::string& name, const RowLoops& loops,
                    int64_t elements) {
    const Plan plan(loops, hints_, elements, module.getBody()->empty());
    auto builder = mlir::ImplicitLocOpBuilder::atBlockEnd(kernel_.getLoc(), module.getBody());
    auto types = llvm::to_vector(kernel_.getArgumentTypes());
    types.append(3, builder.getIndexType());
    types.append(scratch_types_);
    auto function = mlir::func::FuncOp::create(builder, name, builder.getFunctionType(types, {}));
    mlir::Block* entry = function.addEntryBlock();

    Walk walk(function, plan);
    std::vector<Nest> nests = loops.nests;
    const std::vector<Nest> flushes = place_buffers(nests, plan, walk, entry);
    walk.run_tasks(nests);
    for (const Nest& flush : flushes) {
      walk.run_alone(flush);
    }
    mlir::func::ReturnOp::create(walk.builder);
    function.setType(builder.getFunctionType(entry->getArgumentTypes(), {}));

    Sizes extents, steps;
    for (const size_t axis : plan.dealt) {
      extents.push_back(nests[0].sizes[axis]);
      steps.emplace_back(plan.step(nests[0], axis));
    }
    function->setAttr(kExtents, SizesAttr::get(builder.getContext(), extents));
    function->setAttr(kSteps, SizesAttr::get(builder.getContext(), steps));
    return walk.core.bytes() <= kUsableBytes;
  }

  /// Points the accesses at memory of the function. Temporaries and partial sums lie in the unified
  /// buffer where they can, and else in the core's part of a scratch buffer. Returns the nests that
  /// move partial sums there at the end.
  std::vector<Nest> place_buffers(std::vector<Nest>& nests, const Plan& plan, Walk& walk,
                                  mlir::Block* entry) {
    const mlir::Location location = kernel_.getLoc();
    const auto scratch_for = [&](mlir::Value buffer, const Size& elements) {
      scratch_types_.push_back(
          mlir::MemRefType::get({mlir::ShapedType::kDynamic}, element_of(buffer)));
      scratch_bytes_.push_back(elements * bytes_of(element_of(buffer)));
      return entry->addArgument(scratch_types_.back(), location);
    };
    std::vector<Nest> flushes;
    llvm::DenseMap<mlir::Value, Access> homes;  // Each has the stride from row to row.
    int64_t resident = 0;
    for (const Nest& nest : nests) {
      for (const Access& write : nest.writes) {
        const bool is_partial = plan.is_partial(write);
        if ((!is_partial && !is_temporary(write.buffer)) || homes.contains(write.buffer)) {
          continue;
        }
        const mlir::Type element = element_of(write.buffer);
        const Size& capacity = write.capacity;
        const int64_t height = is_partial ? 1 : plan.height, size = bytes_of(element);
        const int64_t row = round_up(capacity.constant().value_or(0) * size, kBlockBytes);
        const bool stays = is_aligned(write.buffer, capacity, nests, plan) &&
                           resident + height * row <= kResidentBytes;
        Access home{nullptr, 0, 0, {capacity}};
        if (is_partial || !stays) {
          home.buffer = scratch_for(write.buffer, capacity * height);
          home.offset = core_ * capacity * height;
        }
        Access copy = home;
        if (stays) {
          resident += height * row;
          home.buffer = walk.core.allocate(element, height, capacity == 1 ? 1 : row / size);
          home.offset = 0;
        }
        homes[write.buffer] = home;
        if (!is_partial) {
          walk.temporaries.insert(home.buffer);
          continue;
        }
        partials_.emplace_back(write, cast<mlir::BlockArgument>(copy.buffer).getArgNumber());
        Sizes sizes(plan.rows, 1);
        sizes.push_back(capacity);
        home.strides = copy.strides = Sizes(sizes.size(), 1);
        if (stays) {
          flushes.push_back(copying(sizes, home, copy, location));
        }
        home.combiner = write.combiner;
        walk.run_alone(clearing(sizes, home, location));
      }
    }
    for (Nest& nest : nests) {
      for (Access& access : nest.accesses()) {
        const auto home = homes.find(access.buffer);
        if (home == homes.end()) {
          access.buffer =
              entry->getArgument(cast<mlir::BlockArgument>(access.buffer).getArgNumber());
          continue;
        }
        if (plan.down && is_temporary(access.buffer)) {
          access.strides[*plan.down] = home->second.strides[0];
        }
        access.buffer = home->second.buffer;
        access.offset = access.offset + home->second.offset;
      }
    }
    return flushes;
  }

  mlir::func::FuncOp kernel_;
  llvm::SmallVector<int64_t> hints_;
  Size copies_, core_;
  llvm::SmallVector<mlir::Type> scratch_types_;
  Sizes scratch_bytes_;
  /// Each with the number of the argument that has the cores' copies.
  std::vector<std::pair<Access, unsigned>> partials_;
};

mlir::OwningOpRef<mlir::ModuleOp> tiled_functions(mlir::func::FuncOp kernel) {
  RowLoops loops(kernel);
  for (Nest& nest : loops.nests) {
    select_instructions(nest, kernel.getLoc());
    for (Access& access : nest.accesses()) {
      for (auto [size, stride] : llvm::zip(nest.sizes, access.strides)) {
        stride = size == 1 ? 0 : stride;
      }
    }
  }
  Tiler tiler(kernel);
  for (int64_t elements = kMostElements; elements >= kBlockBytes; elements /= 2) {
    if (auto module = tiler.tiled(loops, elements)) {
      return module;
    }
  }
  fail("ascend", "No tile of ", kernel.getName().str(), " fits the unified buffer");
}

const RegisteredPass kTileForAscend(
    "tile-for-ascend", "Deals tiles that fit the unified buffer to Ascend's vector cores",
    [](mlir::ModuleOp module) {
      for (mlir::func::FuncOp kernel : each_kernel(module)) {
        auto tiled = tiled_functions(kernel);
        kernel->getBlock()->getOperations().splice(kernel->getIterator(),
                                                   tiled->getBody()->getOperations());
        kernel.erase();
      }
    });

}  // namespace

std::vector<mlir::func::FuncOp> functions_of(mlir::func::FuncOp kernel) {
  std::vector functions = {kernel};
  for (mlir::Operation* op = kernel->getNextNode(); op != nullptr && !op->hasAttr(kScratch);
       op = op->getNextNode()) {
    functions.push_back(cast<mlir::func::FuncOp>(op));
  }
  return functions;
}

}  // namespace plait::compiler::ascend
