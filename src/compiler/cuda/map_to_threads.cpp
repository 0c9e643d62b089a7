// Builds a gpu.func for each launch of a plan. All of a block's threads take the same path through
// the loops that hold barriers and shuffles: a team without a row runs its inner loops 0 times.
#include <mlir/Dialect/GPU/IR/GPUDialect.h>
#include <mlir/Dialect/MemRef/IR/MemRef.h>

#include <algorithm>

#include "compiler/cuda/device.h"
#include "compiler/cuda/index_writer.h"
#include "compiler/cuda/plan.h"
#include "compiler/passes.h"

namespace plait::compiler::cuda {
namespace {

namespace gpu = mlir::gpu;

/// Of the 48 KiB that any GPU gives a block. Reductions take up to 12 more.
constexpr int64_t kSharedForTemporaries = 35 << 10;

int64_t bytes_of(Value buffer) { return element_of(buffer).getIntOrFloatBitWidth() / 8; }

class ThreadMapper : IndexWriter {
 public:
  /// `buffers` has the kernel's, and gains those that the launch needs in the workspace.
  ThreadMapper(const Plan& plan, const Launch& launch, mlir::func::FuncOp kernel, Values& buffers)
      : IndexWriter(kernel.getLoc()),
        plan_(plan),
        launch_(launch),
        kernel_(kernel),
        buffers_(buffers) {}

  void build(gpu::GPUModuleOp device, const std::string& name) {
    b_.setInsertionPointToEnd(device.getBody());
    declare(name);
    thread_ = gpu::ThreadIdOp::create(b_, gpu::Dimension::x);
    block_ = gpu::BlockIdOp::create(b_, gpu::Dimension::x);
    team_ = digit(launch_.is_interleaved ? 1 : launch_.team, launch_.teams);
    const Value rows = value(product_of(launch_.rows));
    const Value teams = value(launch_.teams);
    const Value step = times(gpu::GridDimOp::create(b_, gpu::Dimension::x), teams);
    loop(times(block_, teams), rows, step, [&](Value first) {
      const Value row = plus(first, team_);
      run_row(point(row, launch_.rows), below(row, rows));
    });
    gpu::ReturnOp::create(b_);
    function_.walk([&](mlir::Operation* op) { import_operands(op); });
  }

 private:
  void declare(const std::string& name) {
    llvm::MapVector<Value, Size> used;  // With the capacities of those that it writes.
    for (const Nest& nest : launch_.all_nests()) {
      for (const Access& read : nest.reads) {
        used.try_emplace(read.buffer);
      }
      for (const Access& write : nest.writes) {
        used[write.buffer] = write.capacity;
      }
    }
    Values shared;
    Sizes workspace;
    llvm::SmallVector<int32_t> taken;
    llvm::SmallVector<mlir::Type> types;
    int64_t room = kSharedForTemporaries;
    for (const auto& [buffer, capacity] : used) {
      if (is_temporary(buffer) && !plan_.passed.contains(buffer)) {
        own_[buffer] = capacity;
        const auto bytes = (capacity * launch_.teams * bytes_of(buffer)).constant();
        if (bytes && *bytes <= room) {
          room -= *bytes;
          shared.push_back(buffer);
          continue;
        }
      }
      if (!llvm::is_contained(buffers_, buffer)) {
        buffers_.push_back(buffer);
        workspace.push_back(bytes_of(buffer) * (own_.contains(buffer)
                                                    ? capacity * launch_.teams * plan_.blocks
                                                    : plan_.passed.lookup(buffer)));
      }
      taken.push_back(llvm::find(buffers_, buffer) - buffers_.begin());
      types.push_back(mlir::MemRefType::get({mlir::ShapedType::kDynamic}, element_of(buffer)));
    }
    types.append(*plan_.blocks.as_symbol(), b_.getIndexType());

    function_ = gpu::GPUFuncOp::create(b_, name, b_.getFunctionType(types, {}));
    function_->setAttr(gpu::GPUDialect::getKernelFuncAttrName(), b_.getUnitAttr());
    function_.setKnownBlockSize({{static_cast<int32_t>(threads()), 1, 1}});
    const auto set = [&](llvm::StringRef key, const Sizes& sizes) {
      function_->setAttr(key, SizesAttr::get(b_.getContext(), sizes));
    };
    set(kRows, {launch_.rows.begin() + (launch_.grain != 0), launch_.rows.end()});
    set(kWorkspace, workspace);
    if (launch_.grain != 0) {
      set(kWork, {launch_.work});
      function_->setAttr(kGrain, b_.getI64IntegerAttr(launch_.grain));
    }
    function_->setAttr(kTeams, b_.getI64IntegerAttr(launch_.teams));
    function_->setAttr(kBuffers, b_.getDenseI32ArrayAttr(taken));

    for (size_t at = 0; at < taken.size(); ++at) {
      inside_[buffers_[taken[at]]] = function_.getArgument(at);
    }
    symbols_.assign(function_.args_begin() + taken.size(), function_.args_end());
    for (const auto [outer, inner] :
         llvm::zip(kernel_.getArguments().take_back(symbols_.size() - 1), symbols_)) {
      inside_[outer] = inner;
    }
    for (const Value buffer : shared) {
      inside_[buffer] = shared_memory(element_of(buffer), *own_[buffer].constant() * launch_.teams);
    }
    b_.setInsertionPointToStart(&function_.front());
  }

  Value shared_memory(mlir::Type element, int64_t count) {
    const auto space = b_.getAttr<gpu::AddressSpaceAttr>(gpu::AddressSpace::Workgroup);
    return function_.addWorkgroupAttribution(
        mlir::MemRefType::get({count}, element, mlir::AffineMap(), space), b_.getLoc());
  }

  /// Bodies use constants and sizes that were computed where the kernel begins.
  void import_operands(mlir::Operation* op) {
    for (mlir::OpOperand& operand : op->getOpOperands()) {
      Value outer = operand.get();
      if (function_.getBody().isAncestor(outer.getParentRegion())) {
        continue;
      }
      if (inside_.contains(outer)) {
        operand.set(inside_[outer]);
        continue;
      }
      mlir::Operation* copy = mlir::OpBuilder(op).clone(*outer.getDefiningOp());
      operand.set(copy->getResult(cast<mlir::OpResult>(outer).getResultNumber()));
      import_operands(copy);
    }
  }

  int64_t threads() const { return launch_.team * launch_.teams; }

  /// The thread's place among `count` that are `apart` from each other.
  Value digit(int64_t apart, int64_t count) {
    const Value rest = b_.createOrFold<arith::DivUIOp>(thread_, value(apart));
    return apart * count == threads() && count > 1
               ? rest
               : b_.createOrFold<arith::RemUIOp>(rest, value(count));
  }

  void barrier() {
    if (launch_.team > 1 && !isa<gpu::BarrierOp>(b_.getBlock()->back())) {
      gpu::BarrierOp::create(b_);
    }
  }

  Value address(const Access& access, const Values& coordinates) {
    Value offset = value(access.offset);
    for (const auto [coordinate, stride] : llvm::zip_equal(coordinates, access.strides)) {
      offset = stride == 0 ? offset : plus(times(coordinate, value(stride)), offset);
    }
    if (!own_.contains(access.buffer)) {
      return offset;
    }
    const Size capacity = own_[access.buffer];
    offset = launch_.is_interleaved ? plus(times(offset, value(launch_.teams)), team_)
                                    : plus(offset, times(team_, value(capacity)));
    return llvm::is_contained(buffers_, access.buffer)
               ? plus(offset, times(block_, value(capacity * launch_.teams)))
               : offset;
  }
  Value load(const Access& access, const Values& coordinates) {
    return mlir::memref::LoadOp::create(b_, inside_[access.buffer], address(access, coordinates));
  }
  void store(const Access& write, const Values& coordinates, Value element) {
    if (write.combiner != Combiner::kNone && is_written(launch_.before, write.buffer)) {
      element = combine(b_, write.combiner, load(write, coordinates), element);
    }
    mlir::memref::StoreOp::create(b_, element, inside_[write.buffer], address(write, coordinates));
  }

  void run_row(const Values& row, Value has_row) {
    const auto run = [&](llvm::ArrayRef<Nest> nests, const Values& outer, Value is_active) {
      for (const Nest& nest : nests) {
        run_nest(nest, outer, is_active);
        if (launch_.nests.size() > 1) {
          barrier();  // The last keeps the next row from temporaries that are still being read.
        }
      }
    };
    if (launch_.swept.empty()) {
      run(launch_.nests, row, has_row);
      return;
    }
    run(launch_.before, row, has_row);
    const Value points = value(launch_.work);
    loop(value(0), points, value(plan_.copies), [&](Value first) {
      const Value position = plus(first, row.front());
      Values outer = row;
      outer.append(point(position, launch_.swept));
      run(launch_.nests, outer, both(has_row, below(position, points)));
    });
    run(launch_.after, row, has_row);
  }

  /// `count` threads, `apart` from each other.
  struct Lanes {
    int64_t apart, count;
  };

  /// Deals the axes that the nest combines, or else all, to some lanes of the team, and those that
  /// it keeps to the others. Neighbours share the last axis.
  void run_nest(const Nest& nest, const Values& outer, Value is_active) {
    std::vector<size_t> combined;
    for (const Access& write : nest.writes) {
      combined = std::max(combined, combined_axes(nest, write, outer.size()));
    }
    const llvm::ArrayRef<Size> all = llvm::ArrayRef(nest.sizes).drop_front(outer.size());
    const size_t run = combined.empty() ? all.size() : combined.size();
    const bool keeps_last = !combined.empty() && combined.back() + 1 < nest.sizes.size();
    const auto inner = keeps_last ? all.take_front(run) : all.take_back(run);
    const auto kept = keeps_last ? all.drop_front(run) : all.drop_back(run);

    const int64_t team = launch_.team, unit = launch_.is_interleaved ? launch_.teams : 1;
    int64_t keepers = threads_for(product_of(kept), 1, team, kernel_);
    if (!keeps_last) {
      const int64_t least = threads_for(product_of(inner), 1, std::min(team, kWarp), kernel_);
      keepers = std::min(keepers, team / least);
    }
    const Lanes lanes{keeps_last ? unit * keepers : unit, team / keepers};
    const auto at_kept = [&](const Values& place, Value has_place) {
      run_lanes(nest, outer, inner, lanes, has_place, [&](const Values& coordinates) {
        Values whole = outer;
        whole.append(keeps_last ? coordinates : place);
        whole.append(keeps_last ? place : coordinates);
        return whole;
      });
    };
    if (kept.empty()) {
      at_kept({}, is_active);
      return;
    }
    const Value places = value(product_of(kept));
    loop(value(0), places, value(keepers), [&](Value first) {
      const Value position = plus(first, digit(keeps_last ? unit : unit * lanes.count, keepers));
      at_kept(point(position, kept), both(is_active, below(position, places)));
    });
  }

  void run_lanes(const Nest& nest, const Values& outer, llvm::ArrayRef<Size> sizes, Lanes lanes,
                 Value is_active, llvm::function_ref<Values(const Values&)> whole) {
    const auto combines = [&](const Access& write) {
      return !combined_axes(nest, write, outer.size()).empty();
    };
    const Size count = product_of(sizes);
    const Size step = launch_.is_cut ? plan_.copies * lanes.count : lanes.count;
    const Value lane = digit(lanes.apart, lanes.count);
    Value first = launch_.is_cut ? plus(times(outer.front(), value(lanes.count)), lane) : lane;
    const Value end = arith::SelectOp::create(b_, is_active, value(count), value(0));

    Values sums;
    for (const Access& write : llvm::make_filter_range(nest.writes, combines)) {
      const auto identity = identity_of(write.combiner, element_of(write.buffer));
      sums.push_back(arith::ConstantOp::create(b_, identity));
    }
    // Each turn takes `width` elements, and the loop's last result is the first that is left.
    const auto take = [&](int64_t width) {
      const Value stride = value(step * width);
      sums.push_back(first);
      sums = loop(
          first, plus(end, value(step * (1 - width))), stride, sums, [&](Value at, Values next) {
            llvm::SmallVector<Values> places, reads(width);
            for (int64_t turn = 0; turn < width; ++turn) {
              places.push_back(whole(point(plus(at, value(step * turn)), sizes)));
              for (const Access& read : nest.reads) {
                reads[turn].push_back(load(read, places.back()));
              }
            }
            for (const auto [place, read] : llvm::zip(places, reads)) {
              Value* sum = next.begin();
              for (const auto [write, element] : llvm::zip(nest.writes, nest.compute(b_, read))) {
                if (combines(write)) {
                  *sum = combine(b_, write.combiner, *sum, element);
                  ++sum;
                } else {
                  store(write, place, element);
                }
              }
            }
            next.back() = plus(at, stride);
            return next;
          });
      first = sums.pop_back_val();
    };
    if (count.constant().value_or(INT64_MAX) >= lanes.count * kUnroll) {
      take(kUnroll);
    }
    if (launch_.is_cut || count.constant().value_or(1) % (lanes.count * kUnroll) != 0) {
      take(1);
    }
    const Value leads = both(is_active, below(lane, value(1)));
    const Values place = whole(Values(sizes.size(), value(0)));
    const Value* sum = sums.begin();
    for (const Access& write : llvm::make_filter_range(nest.writes, combines)) {
      reduce(write, place, *sum++, lanes, leads);
    }
  }

  /// Combines within each warp by shuffles, and then the warps' values through shared memory.
  void reduce(const Access& write, const Values& place, Value sum, Lanes lanes, Value leads) {
    for (; lanes.apart < kWarp && lanes.count > 1; lanes = {lanes.apart * 2, lanes.count / 2}) {
      auto other = gpu::ShuffleOp::create(b_, sum, lanes.apart, kWarp, gpu::ShuffleMode::XOR);
      sum = combine(b_, write.combiner, sum, other.getShuffleResult());
    }
    Value& exchange = exchanges_[sum.getType()];
    if (lanes.count > 1) {
      exchange = exchange ? exchange : shared_memory(sum.getType(), threads());
      mlir::memref::StoreOp::create(b_, sum, exchange, thread_);
      barrier();
    }
    only_if(leads, [&] {
      for (int64_t warp = 1; warp < lanes.count; ++warp) {
        const Value other = plus(thread_, value(warp * lanes.apart));
        sum = combine(b_, write.combiner, sum, mlir::memref::LoadOp::create(b_, exchange, other));
      }
      store(write, place, sum);
    });
    if (lanes.count > 1) {
      barrier();
    }
  }

  const Plan& plan_;
  const Launch& launch_;
  mlir::func::FuncOp kernel_;
  Values& buffers_;
  gpu::GPUFuncOp function_;
  Value thread_, block_, team_;
  llvm::DenseMap<Value, Value> inside_;
  /// The capacities of the temporaries of which each team has its own.
  llvm::DenseMap<Value, Size> own_;
  llvm::DenseMap<mlir::Type, Value> exchanges_;
};

void map_to_threads(mlir::ModuleOp module) {
  const std::vector<mlir::func::FuncOp> kernels = each_kernel(module);
  if (kernels.empty()) {
    return;
  }
  module.getContext()
      ->loadDialect<gpu::GPUDialect, mlir::memref::MemRefDialect, mlir::scf::SCFDialect>();
  auto builder =
      mlir::ImplicitLocOpBuilder::atBlockEnd(module.getLoc(), kernels_of(module).getBody());
  auto device = gpu::GPUModuleOp::create(builder, kDeviceModule);
  for (mlir::func::FuncOp kernel : kernels) {
    const Plan plan(kernel);
    Values buffers(kernel.args_begin(), kernel.args_end() - *plan.copies.as_symbol());
    llvm::SmallVector<mlir::Attribute> names;
    for (const Launch& launch : plan.launches) {
      const std::string name = kernel.getName().str() + "_" + std::to_string(names.size());
      ThreadMapper(plan, launch, kernel, buffers).build(device, name);
      names.push_back(builder.getStringAttr(name));
    }
    kernel->setAttr(kLaunches, builder.getArrayAttr(names));
  }
  for (const mlir::func::FuncOp kernel : kernels) {
    put_nests(kernel, {});
  }
}

const RegisteredPass kMapToThreads("map-to-threads", "Deals rows to a GPU's blocks and threads",
                                   map_to_threads);

}  // namespace
}  // namespace plait::compiler::cuda
