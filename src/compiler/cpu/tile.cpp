// Turns a kernel's nests into affine loops over a range of items.
#include <llvm/ADT/MapVector.h>
#include <mlir/Dialect/MemRef/IR/MemRef.h>

#include "base/arithmetic.h"
#include "compiler/cpu/loop_writer.h"
#include "compiler/loops/axes.h"
#include "compiler/loops/rows.h"
#include "compiler/passes.h"

namespace plait::compiler {
namespace {

constexpr int64_t kPieceElements = 8192;
constexpr int64_t kStackElements = 256;
constexpr int64_t kCacheLine = 64;

class KernelTiler {
 public:
  explicit KernelTiler(mlir::func::FuncOp kernel)
      : kernel_(kernel), loops_(kernel), writer_(kernel) {
    mlir::Builder types(kernel);
    const mlir::Type bytes = mlir::MemRefType::get({mlir::ShapedType::kDynamic}, types.getI8Type());
    for (const mlir::Type type :
         {mlir::Type(types.getIndexType()), {types.getIndexType()}, bytes}) {
      (void)kernel.insertArgument(kernel.getNumArguments(), type, {}, kernel.getLoc());
    }
    if (loops_.has_pieces) {
      const Sizes& sizes = loops_.nests[0].sizes;
      const Size inner = product_of(std::span(sizes).subspan(loops_.rows.size() + 1));
      const int64_t piece = std::max<int64_t>(1, kPieceElements / likely(inner, hints_of(kernel)));
      if (sizes[loops_.rows.size()].constant().value_or(piece + 1) > piece) {
        length_ = sizes[loops_.rows.size()];
        piece_ = piece;
      }
    }
  }

  void tile() {
    place_buffers();
    for (const Partial& partial : partials_) {
      writer_.reset({partial.copy.capacity}, partial.copy, {});
    }
    writer_.for_each_item([&](mlir::Value item) { run_item(item); });
    if (!partials_.empty()) {
      add_finish();
    }
    Size elements;
    for (const Nest& nest : loops_.nests) {
      elements = elements + product_of(nest.sizes);
    }
    kernel_->setAttr(
        kWork, SizesAttr::get(kernel_.getContext(), Sizes{product_of(loops_.rows), length_, piece_,
                                                          elements, workspace_bytes_}));
    for (TemporaryOp temporary : llvm::make_early_inc_range(kernel_.getOps<TemporaryOp>())) {
      temporary.erase();
    }
  }

 private:
  struct Partial {
    unsigned argument;
    Access copy;  // All of it.
    Size byte;
  };

  /// Gives temporaries and partial results their memory.
  void place_buffers() {
    llvm::MapVector<mlir::Value, const Access*> writes;
    for (const Nest& nest : loops_.nests) {
      for (const Access& write : nest.writes) {
        if (is_temporary(write.buffer) || loops_.is_partial(write)) {
          writes[write.buffer] = &write;
        }
      }
    }
    llvm::DenseMap<mlir::Value, mlir::Value> homes;
    for (const auto& [buffer, write] : writes) {
      const auto known = write->capacity.constant();
      if (is_temporary(buffer) && known && *known <= kStackElements) {
        homes[buffer] = mlir::memref::AllocaOp::create(
            writer_.builder, mlir::MemRefType::get({*known}, element_of(buffer)),
            writer_.builder.getI64IntegerAttr(kCacheLine));
        continue;
      }
      const Size byte = workspace_bytes_;
      homes[buffer] = writer_.in_workspace(buffer, value_of(byte, kernel_), write->capacity);
      // An unknown size gets 8 bytes an element, which keeps what follows it aligned.
      const int64_t width = element_of(buffer).getIntOrFloatBitWidth() / 8;
      workspace_bytes_ =
          byte + (known ? round_up(*known * width, kCacheLine) : write->capacity * 8);
      if (!is_temporary(buffer)) {
        partials_.push_back({cast<mlir::BlockArgument>(buffer).getArgNumber(),
                             {homes[buffer], write->capacity, 0, {1}, write->combiner},
                             byte});
      }
    }
    if (workspace_bytes_ != 0) {  // So that no two threads write to a pair of cache lines.
      workspace_bytes_ = workspace_bytes_ + 2 * kCacheLine;
    }
    for (Nest& nest : loops_.nests) {
      for (Access& access : nest.accesses()) {
        access.buffer = homes.lookup_or(access.buffer, access.buffer);
      }
    }
  }

  void run_item(mlir::Value item) {
    const auto apply = [&](auto&& make) {
      LoopWriter::Formula formula(writer_);
      return formula.value(make(formula));
    };
    mlir::Value row = item, start;
    if (length_ != 1) {
      const auto pieces = [&](auto& f) { return f(length_).ceilDiv(piece_); };
      row =
          loops_.rows.empty() ? item : apply([&](auto& f) { return f(item).floorDiv(pieces(f)); });
      start = apply([&](auto& f) { return f(item) % pieces(f) * piece_; });
    }
    LoopWriter::Values indices(loops_.rows.size());
    for (size_t axis = indices.size(); axis-- > 1;) {
      indices[axis] = apply([&](auto& f) { return f(row) % f(loops_.rows[axis]); });
      row = apply([&](auto& f) { return f(row).floorDiv(f(loops_.rows[axis])); });
    }
    if (!indices.empty()) {
      indices[0] = row;
    }
    for (const Nest& nest : loops_.nests) {
      std::optional<LoopWriter::Bound> piece;
      if (start) {
        LoopWriter::Formula formula(writer_);
        piece = formula.of({formula(Size(piece_)), formula(length_) - formula(start)});
        indices.push_back(start);
      }
      for (const Access& write : nest.writes) {
        if (write.combiner != Combiner::kNone &&
            llvm::none_of(partials_, [&](auto& x) { return x.copy.buffer == write.buffer; })) {
          writer_.reset(nest.sizes, write, indices, piece);
        }
      }
      writer_.run(nest, indices, piece);
    }
  }

  void add_finish() {
    mlir::ImplicitLocOpBuilder builder(kernel_.getLoc(), kernel_.getContext());
    builder.setInsertionPointAfter(kernel_);
    auto finish = mlir::func::FuncOp::create(builder, kernel_.getName().str() + kFinishSuffix,
                                             kernel_.getFunctionType());
    builder.setInsertionPointToEnd(finish.addEntryBlock());
    mlir::func::ReturnOp::create(builder);
    LoopWriter writer(finish);
    for (const Partial& partial : partials_) {
      Nest sum{{partial.copy.capacity}, {partial.copy}, {partial.copy}, {}};
      sum.writes[0].buffer = finish.getArgument(partial.argument);
      sum.set_body(finish.getLoc(),
                   [](auto&, mlir::ValueRange x) { return LoopWriter::Values(x); });
      writer.reset(sum.sizes, sum.writes[0], {});
      writer.for_each_item([&](mlir::Value share) {
        LoopWriter::Formula f(writer);
        const mlir::Value byte = f.value(f(share) * f(workspace_bytes_) + f(partial.byte));
        sum.reads[0].buffer = writer.in_workspace(partial.copy.buffer, byte, sum.sizes[0]);
        writer.run(sum, {});
      });
    }
  }

  mlir::func::FuncOp kernel_;
  RowLoops loops_;
  LoopWriter writer_;
  Size length_ = 1, workspace_bytes_;
  int64_t piece_ = 1;
  std::vector<Partial> partials_;
};

void tile_for_cpu(mlir::ModuleOp module) {
  for (const mlir::func::FuncOp kernel : each_kernel(module)) {
    KernelTiler(kernel).tile();
  }
}

const RegisteredPass kTile("tile", "Makes affine loops over the items that threads share",
                           tile_for_cpu);

}  // namespace
}  // namespace plait::compiler
