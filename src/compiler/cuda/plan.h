// How a kernel's nests are dealt to the threads of a GPU.
//
// A *team* is a power of two of a block's threads, and works on one row at a time. Where rows alone
// would leave the GPU idle, or where values of different rows are combined, several *copies* of a
// team share the work. Each writes a result of its own, and a second launch combines those.
#pragma once

#include <llvm/ADT/MapVector.h>

#include "compiler/loops/nest.h"

namespace plait::compiler::cuda {

inline constexpr int64_t kWarp = 32;
/// How many elements a thread loads before it uses the first.
inline constexpr int64_t kUnroll = 4;

/// A team runs `before`, then `nests` for its share of the points of `swept`, then `after`. The
/// axes of `nests` are the rows, the swept ones and then their own; the others lack the swept ones.
struct Launch {
  /// With a `grain`, the first counts the copies.
  Sizes rows, swept;
  /// All of a nest's writes that combine some of its own axes combine the same, which come first or
  /// last. A buffer that `before` writes is combined with what it holds.
  std::vector<Nest> before, nests, after;
  /// Copies share `work`, and each should get at least `grain` of it.
  Size work;
  int64_t grain = 0;
  /// Whether the work is the elements of the one nest, instead of the points of `swept`.
  bool is_cut = false;
  int64_t team = 1, teams = 1;
  /// Whether neighbouring threads are of different teams, because rows are neighbours in memory.
  bool is_interleaved = false;

  auto all_nests() const { return llvm::concat<const Nest>(before, nests, after); }
};

struct Plan {
  /// Takes the kernel's nests.
  explicit Plan(mlir::func::FuncOp kernel);

  std::vector<Launch> launches;
  /// The temporaries that pass between launches, and their elements. Each team has its own of
  /// others.
  llvm::MapVector<mlir::Value, Size> passed;
  /// Two symbols after the graph's: the copies of the latest launch that has any, and the blocks.
  Size copies, blocks;
};

/// The axes from `first` on that the write combines.
std::vector<size_t> combined_axes(const Nest& nest, const Access& write, size_t first);

/// The least power of two, up to `most`, that likely has `each` of `size` or less for every thread.
int64_t threads_for(const Size& size, int64_t each, int64_t most, mlir::Operation* kernel);

}  // namespace plait::compiler::cuda
