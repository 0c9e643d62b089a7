// Fuses the nests of a kernel, so that most temporaries become scalars in a loop's body.
#include "compiler/loops/axes.h"
#include "compiler/passes.h"

namespace plait::compiler {
namespace {

using Scalars = llvm::SmallVector<mlir::Value>;

int place_among(const std::vector<Access>& accesses, const Access& wanted) {
  const auto found = std::ranges::find_if(accesses, [&](const Access& access) {
    return access.combiner == Combiner::kNone && access.is_at(wanted);
  });
  return found == accesses.end() ? -1 : found - accesses.begin();
}

/// Both in one loop, if `second` needs nothing of `first` but what the same iteration writes.
std::optional<Nest> fused(Nest first, Nest second, mlir::Location location) {
  const auto axes = common_axes(first.sizes, second.sizes);
  // A reduction keeps a read, since linalg.generic learns the sizes of its axes from its operands.
  const auto is_forwarded = [&](const Access& read) { return is_written(first, read.buffer); };
  if (!axes ||
      (second.reduces() && first.reads.empty() && llvm::all_of(second.reads, is_forwarded))) {
    return std::nullopt;
  }
  cut(first, *axes);
  cut(second, *axes);
  Nest both = first;
  for (const Access& read : second.reads) {
    if (is_forwarded(read)) {
      if (place_among(first.writes, read) < 0) {
        return std::nullopt;
      }
    } else if (place_among(both.reads, read) < 0) {
      both.reads.push_back(read);
    }
  }
  llvm::append_range(both.writes, second.writes);
  both.set_body(location, [&](mlir::ImplicitLocOpBuilder& builder, mlir::ValueRange read) {
    Scalars written = first.compute(builder, read.take_front(first.reads.size()));
    const Scalars inputs = llvm::map_to_vector(second.reads, [&](const Access& access) {
      const int forwarded = place_among(first.writes, access);
      return forwarded >= 0 ? written[forwarded] : read[place_among(both.reads, access)];
    });
    written.append(second.compute(builder, inputs));
    return written;
  });
  return both;
}

void drop_writes(Nest& nest, mlir::Location location,
                 llvm::function_ref<bool(const Access&)> is_dropped) {
  const Nest old = nest;
  std::erase_if(nest.writes, is_dropped);
  nest.set_body(location, [&](mlir::ImplicitLocOpBuilder& builder, mlir::ValueRange read) {
    Scalars kept;
    for (const auto [write, value] : llvm::zip(old.writes, old.compute(builder, read))) {
      if (!is_dropped(write)) {
        kept.push_back(value);
      }
    }
    return kept;
  });
}

/// A temporary is computed where it is used if that is one place, or if it costs no more than
/// loading it would.
void inline_temporaries(std::vector<Nest>& nests, mlir::Location location) {
  for (size_t index = nests.size(); index-- > 0;) {
    const Nest& maker = nests[index];
    const mlir::Value buffer = maker.writes[0].buffer;
    const auto writers =
        llvm::count_if(nests, [&](const Nest& x) { return is_written(x, buffer); });
    if (maker.writes.size() > 1 || writers > 1 || !is_temporary(buffer)) {
      continue;
    }
    const bool is_free = llvm::all_of(maker.body->without_terminator(), [](mlir::Operation& op) {
      return isa<mlir::arith::ExtFOp, mlir::arith::ConstantOp>(op);
    });
    std::vector<std::pair<Nest*, Nest>> replacements;
    size_t readers = 0;
    for (Nest& reader : nests) {
      if (is_read(reader, buffer) && (++readers == 1 || is_free)) {
        if (auto both = fused(maker, reader, location)) {
          drop_writes(*both, location, [&](const Access& x) { return x.buffer == buffer; });
          replacements.emplace_back(&reader, *both);
        }
      }
    }
    if (replacements.size() == readers) {
      for (auto& [reader, both] : replacements) {
        *reader = both;
      }
      nests.erase(nests.begin() + index);
    }
  }
}

/// Each nest joins the first loop that it can, from the last that it depends on.
std::vector<Nest> merge_loops(const std::vector<Nest>& nests, mlir::Location location) {
  std::vector<Nest> loops;
  for (const Nest& nest : nests) {
    size_t place = 0;
    for (size_t index = 0; index < loops.size(); ++index) {
      if (llvm::any_of(nest.reads, [&](auto& x) { return is_written(loops[index], x.buffer); })) {
        place = index;
      }
    }
    for (; place < loops.size(); ++place) {
      if (const auto both = fused(loops[place], nest, location)) {
        loops[place] = *both;
        break;
      }
    }
    if (place == loops.size()) {
      loops.push_back(nest);
    }
  }
  return loops;
}

/// A temporary of a half type holds float32 instead, which saves rounding it and loses nothing.
void widen(mlir::Value buffer, std::vector<Nest>& nests, mlir::Location location) {
  constexpr auto kMayUndo = mlir::arith::FastMathFlags::contract;
  const mlir::Type half = element_of(buffer), wide = mlir::Float32Type::get(half.getContext());
  buffer.setType(cast<mlir::MemRefType>(buffer.getType()).clone(wide));
  for (Nest& nest : nests) {
    const Nest old = nest;
    nest.set_body(location, [&](mlir::ImplicitLocOpBuilder& builder, mlir::ValueRange read) {
      Scalars values(read);
      for (auto [access, value] : llvm::zip(old.reads, values)) {
        if (access.buffer == buffer) {
          auto narrowed = mlir::arith::TruncFOp::create(builder, half, value);
          narrowed.setFastmath(kMayUndo);
          value = narrowed;
        }
      }
      values = old.compute(builder, values);
      for (auto [access, value] : llvm::zip(old.writes, values)) {
        if (access.buffer == buffer) {
          auto widened = mlir::arith::ExtFOp::create(builder, wide, value);
          widened.setFastmath(kMayUndo);
          value = widened;
        }
      }
      return values;
    });
  }
}

void fuse_loops(mlir::ModuleOp module) {
  for (mlir::func::FuncOp kernel : each_kernel(module)) {
    const mlir::Location location = kernel.getLoc();
    std::vector<Nest> nests = take_nests(kernel);
    inline_temporaries(nests, location);
    nests = merge_loops(nests, location);
    for (Nest& nest : nests) {
      drop_writes(nest, location, [&](const Access& write) {
        return is_temporary(write.buffer) && !is_read(nests, write.buffer);
      });
    }
    std::erase_if(nests, [](const Nest& nest) { return nest.writes.empty(); });
    for (const mlir::Value buffer : kernel.getOps<TemporaryOp>()) {
      const mlir::Type type = element_of(buffer);
      if ((type.isBF16() || type.isF16()) && is_written(nests, buffer)) {
        widen(buffer, nests, location);
      }
    }
    put_nests(kernel, nests);
  }
}

const RegisteredPass kFuseLoops("fuse-loops", "Fuses a kernel's nests, and removes temporaries",
                                fuse_loops);

}  // namespace
}  // namespace plait::compiler
