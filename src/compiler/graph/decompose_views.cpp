// Operators that move elements without computing: views, copies, fills, joins and padding.
#include "compiler/graph/decompose.h"

namespace plait::compiler {
namespace {

/// Each piece is a loop nest to compile, while torch's copies are as fast.
constexpr size_t kMostPieces = 8;

Term write_join(Decomposition& d) {
  llvm::SmallVector<Term> pieces = d.tensors(0);
  if (pieces.size() > kMostPieces) {
    throw Inexpressible("more than " + std::to_string(kMostPieces) + " pieces");
  }
  const size_t dim = d.dim(1, d.result().getLayout().sizes.size());
  if (d.name() == "stack") {
    for (Term& piece : pieces) {
      piece = d.unsqueeze(piece, dim);
    }
  }
  return d.join(pieces, dim, d.result().getDtype());
}

/// Makes the part of a result that has this start and length in some dim.
using Surroundings = llvm::function_ref<Term(const Size& start, const Size& length)>;

/// The result's length in `dim`, of which `middle` is the part from `start`.
Term surround(Decomposition& d, const Term& middle, size_t dim, const Size& start,
              Surroundings surroundings) {
  const Size end = start + middle.sizes()[dim];
  const Size rest = d.result().getLayout().sizes[dim] - end;
  if ((start != 0 && d.likely(start) <= 0) || (rest != 0 && d.likely(rest) <= 0)) {
    throw Inexpressible("a part that may be empty");
  }
  llvm::SmallVector<Term> pieces;
  if (start != 0) {
    pieces.push_back(surroundings(0, start));
  }
  pieces.push_back(middle);
  if (rest != 0) {
    pieces.push_back(surroundings(end, rest));
  }
  return d.join(pieces, dim, d.result().getDtype());
}

Term pad_with(Decomposition& d, const Term& middle, size_t dim, const Size& start,
              const Term& value) {
  return surround(d, middle, dim, start, [&](const Size& /*start*/, const Size& length) {
    Sizes sizes = middle.sizes();
    sizes[dim] = length;
    return d.spread(value, sizes, d.result().getDtype());
  });
}

/// The arguments end with `dim, index` or with `dim, start, end, step`, from the third on.
Term write_placement(Decomposition& d) {
  const bool is_gradient = d.name().ends_with("backward");
  const Sizes sizes = d.result().getLayout().sizes;
  const size_t dim = d.dim(2, sizes.size());
  Term middle = d.tensor(is_gradient ? 0 : 1);
  if (d.name().starts_with("select")) {
    middle = d.unsqueeze(middle, dim);
  } else if (d.integer(5) != 1) {
    throw Inexpressible("a slice with a step");
  }
  Size start = d.has(3) && middle.sizes()[dim] != sizes[dim] ? d.integer(3) : 0;
  if (d.likely(start) < 0) {
    start = start + sizes[dim];
  }
  if (is_gradient) {
    return pad_with(d, middle, dim, start, 0);
  }
  return surround(d, middle, dim, start, [&](const Size& from, const Size& length) {
    return d.slice(d.tensor(0), dim, from, length);
  });
}

/// Whether it is 0 or more whenever all symbols are 2 or more.
bool is_never_negative(const Size& size) {
  int64_t least = 0;
  for (const auto& [product, factor] : size.terms()) {
    if (factor < 0 && !product.empty()) {
      return false;
    }
    least += factor * (int64_t{1} << product.size());
  }
  return least >= 0;
}

Term write_padding(Decomposition& d) {
  Term x = d.tensor(0);
  const Sizes pads = d.integers(1);
  for (const Size& pad : pads) {
    if (!is_never_negative(pad) && !is_never_negative(pad * -1)) {
      throw Inexpressible("a width of unknown sign");  // Tracing makes no guard for it.
    }
  }
  for (size_t pair = 0; pair < pads.size() / 2; ++pair) {
    const size_t dim = x.sizes().size() - 1 - pair;
    const auto cut = [&](const Size& pad) { return d.likely(pad) < 0 ? pad * -1 : 0; };
    const Size &before = pads[2 * pair], &after = pads[2 * pair + 1];
    const Size length = x.sizes()[dim] - cut(before) - cut(after);
    if (d.likely(length) <= 0) {
      throw Inexpressible("an empty tensor");
    }
    x = pad_with(d, d.slice(x, dim, cut(before), length), dim, before + cut(before), d[2]);
  }
  return x;
}

Term write_conversion(Decomposition& d) {
  if (d.name() == "_to_copy" && d.flag(4)) {
    throw Inexpressible("pinned memory");
  }
  return d[0];
}

/// `Pinned` is the argument `pin_memory`.
template <size_t Pinned>
Term fill_with(Decomposition& d, const Term& value) {
  if (d.flag(Pinned)) {
    throw Inexpressible("pinned memory");
  }
  return value;
}

constexpr OperatorRule kCopyingRules[] = {
    {"clone _to_copy lift_fresh_copy prims.convert_element_type", write_conversion},
    {"copy fill.Scalar fill.Tensor", [](Decomposition& d) { return d[1]; }},
    {"zero", [](Decomposition& /*d*/) { return Term(0); }},
    {"zeros zeros_like", [](Decomposition& d) { return fill_with<4>(d, 0); }},
    {"ones ones_like", [](Decomposition& d) { return fill_with<4>(d, 1); }},
    {"full full_like", [](Decomposition& d) { return fill_with<5>(d, d[1]); }},
    {"new_zeros", [](Decomposition& d) { return fill_with<5>(d, 0); }},
    {"new_ones", [](Decomposition& d) { return fill_with<5>(d, 1); }},
    {"new_full", [](Decomposition& d) { return fill_with<6>(d, d[2]); }},
    {"scalar_tensor", [](Decomposition& d) { return fill_with<4>(d, d[0]); }},
    {"cat stack", write_join},
    {"slice_backward select_backward slice_scatter select_scatter", write_placement},
    {"constant_pad_nd", write_padding},
};

}  // namespace

const llvm::StringLiteral kViewOperators =
    "view _unsafe_view _reshape_alias alias detach expand permute t transpose.int squeeze "
    "squeeze.dim squeeze.dims unsqueeze slice.Tensor select.int split.Tensor split_with_sizes "
    "unsafe_split.Tensor unsafe_split_with_sizes unbind.int diagonal unfold";

llvm::ArrayRef<OperatorRule> copying_rules() { return kCopyingRules; }

}  // namespace plait::compiler
