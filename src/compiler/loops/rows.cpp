#include "compiler/loops/rows.h"

namespace plait::compiler {

RowLoops::RowLoops(mlir::func::FuncOp kernel) : nests(take_nests(kernel)) {
  const size_t axes = row_axes_of(kernel);
  rows.assign(nests[0].sizes.begin(), nests[0].sizes.begin() + axes);
  for (Nest& nest : nests) {
    for (Access& access : nest.accesses()) {
      if (is_temporary(access.buffer)) {
        std::fill_n(access.strides.begin(), axes, 0);
        access.capacity = *access.capacity.divided_by(product_of(rows));
      }
    }
  }
  // A row's own reduction cannot be cut, unless there is one row.
  has_pieces = nests.size() == 1 && nests[0].sizes.size() > axes &&
               llvm::all_of(nests[0].writes, [&](const Access& write) {
                 return write.strides[axes] != 0 || write.strides[0] == 0;
               });
}

bool RowLoops::is_partial(const Access& write) const {
  return write.combiner != Combiner::kNone && !is_temporary(write.buffer) &&
         (has_pieces || !rows.empty()) && write.strides[0] == 0;
}

}  // namespace plait::compiler
