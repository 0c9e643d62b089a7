// Splits clusters into kernels. Any cluster could be one kernel, run by one thread with whole
// temporaries, so only its cost speaks against that.
#include <set>

#include "compiler/graph/groups.h"
#include "compiler/graph/nests.h"
#include "compiler/loops/axes.h"
#include "compiler/passes.h"

namespace plait::compiler {
namespace {

constexpr double kLaunchBytes = 4096;        // What moves in the time that a kernel takes to start.
constexpr double kCachedRowBytes = 1 << 20;  // A temporary's row up to this size costs nothing.
constexpr double kEnoughRows = 8;            // Fewer leave threads idle,
constexpr double kOneThreadsBytes = 64 << 10;  // unless there is no more work than this.
// Each step in a kernel's growth prices all of it, so its time to compile is quadratic.
constexpr size_t kMostOperations = 128;

struct Price {
  double bytes = 0;  // To and from memory, times how much slower it is for lack of rows.
  bool lacks_rows = false, spills = false;
};

/// Whether all fuse into one loop, which threads can share however few rows it has.
bool is_one_loop(std::vector<Nest> nests) {
  std::optional<Sizes> axes = nests[0].sizes;
  for (const Nest& nest : nests) {
    if (axes = common_axes(*axes, nest.sizes); !axes) {
      return false;
    }
  }
  for (Nest& nest : nests) {
    cut(nest, *axes);
  }
  for (const Nest& nest : nests) {
    for (const Access& read : nest.reads) {
      for (const Nest& earlier : nests) {
        const Access& write = earlier.writes[0];
        if (write.buffer == read.buffer && (earlier.reduces() || !write.is_at(read))) {
          return false;
        }
      }
    }
  }
  return true;
}

Price price_of(const Groups::Members& members) {
  const llvm::ArrayRef<int64_t> hints = hints_of(members[0]);
  const auto bytes_of = [&](const Size& elements, mlir::Value buffer) {
    const mlir::Type type = stored_type(buffer.getContext(), type_of(buffer).getDtype());
    return likely(elements, hints) * (type.getIntOrFloatBitWidth() / 8.0);
  };
  std::vector<Nest> nests;
  for (mlir::Operation* op : members) {
    llvm::append_range(nests, nests_for(op));
  }
  const double rows = likely(product_of(align(nests, hints)), hints);
  const bool one_loop = is_one_loop(nests);
  const llvm::DenseSet<mlir::Operation*> group(members.begin(), members.end());

  Price price;
  std::set<std::tuple<void*, int64_t, double>> counted;
  for (const Nest& nest : nests) {
    for (const Access& read : nest.reads) {
      Size elements = 1;
      for (const auto [size, stride] : llvm::zip(nest.sizes, read.strides)) {
        elements = stride == 0 ? elements : elements * size;
      }
      const double bytes = bytes_of(elements, read.buffer);
      if (!group.contains(read.buffer.getDefiningOp()) &&
          counted.emplace(read.buffer.getAsOpaquePointer(), likely(read.offset, hints), bytes)
              .second) {
        price.bytes += bytes;
      }
    }
  }
  for (mlir::Operation* op : members) {
    const mlir::Value result = op->getResult(0);
    const double bytes = bytes_of(type_of(result).getLayout().elements(), result);
    if (escapes(result, group)) {
      price.bytes += bytes;
    } else if (!one_loop && bytes / rows > kCachedRowBytes) {
      price.bytes += 2 * bytes;
      price.spills = true;
    }
  }
  price.lacks_rows = !one_loop && rows < kEnoughRows && price.bytes > kOneThreadsBytes;
  price.bytes = price.bytes * (price.lacks_rows ? kEnoughRows / rows : 1) + kLaunchBytes;
  return price;
}

void note_why_apart(const Groups& groups) {
  std::set<std::pair<mlir::Operation*, mlir::Operation*>> seen;
  for (const auto& [first, second, bytes] : groups.links()) {
    const Groups::Members &one = groups.around(first), &other = groups.around(second);
    const auto reads_first = [&](mlir::Value x) { return base_of(x) == first->getResult(0); };
    if (one == other || llvm::none_of(second->getOperands(), reads_first) ||
        !seen.emplace(one[0], other[0]).second) {
      continue;
    }
    const char* reason = "something else must run in between";
    const bool are_clustered = first->getAttr(kGroup) == second->getAttr(kGroup);
    if (are_clustered && one.size() + other.size() > kMostOperations) {
      reason = "together they would take too long to compile";
    } else if (are_clustered) {
      Groups::Members both = one;
      llvm::append_range(both, other);
      const Price price = price_of(both);
      reason = price.lacks_rows ? "together they would have too few independent rows"
               : price.spills   ? "together their rows would not fit the cache"
                                : reason;
    }
    second->setAttr(kApart, mlir::Builder(second).getStringAttr(reason));
  }
}

void split_clusters(mlir::ModuleOp module) {
  Groups groups(graph_of(module));
  std::map<std::pair<mlir::Operation*, size_t>, double> known;
  const auto cost = [&](const Groups::Members& members) {
    const auto [entry, is_new] = known.try_emplace({members[0], members.size()});
    return is_new ? entry->second = price_of(members).bytes : entry->second;
  };
  groups.merge([&](const auto& one, const auto& other, const Groups::Members& both) {
    if (one[0]->getAttr(kGroup) != other[0]->getAttr(kGroup) || both.size() > kMostOperations) {
      return false;
    }
    const double together = price_of(both).bytes;
    if (together >= cost(one) + cost(other)) {
      return false;
    }
    known[{both[0], both.size()}] = together;
    return true;
  });
  note_why_apart(groups);
  groups.apply();
}

const RegisteredPass kSplit("split", "Splits clusters into the kernels that move the fewest bytes",
                            split_clusters);

}  // namespace
}  // namespace plait::compiler
