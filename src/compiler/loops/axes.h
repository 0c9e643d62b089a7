// Reorders, joins and splits the axes of nests, which changes nothing that they compute.
#pragma once

#include "compiler/loops/nest.h"

namespace plait::compiler {

using Axes = std::vector<size_t>;

Sizes picked(const Sizes& sizes, const Axes& axes);
/// Keeps only these, in this order.
void reorder(Nest& nest, const Axes& axes);
/// Makes one axis of neighbours from `first` on that every access runs through evenly.
void join_axes(Nest& nest, size_t first = 0);

/// A size's likely value, for choices that only speed depends on. A symbol counts as large, since
/// its kernel also serves later sizes.
int64_t likely(const Size& size, llvm::ArrayRef<int64_t> hints);

/// Splits leading axes until they are `axes`, which must be possible.
void cut(Nest& nest, const Sizes& axes);
/// What both can be cut to, if anything.
std::optional<Sizes> common_axes(Sizes one, Sizes other);

/// Puts each nest's axes in the order of memory, joins what is contiguous, and cuts all to the most
/// rows that are independent and leave the innermost loops long. Returns those.
Sizes align(std::vector<Nest>& nests, llvm::ArrayRef<int64_t> hints);

}  // namespace plait::compiler
