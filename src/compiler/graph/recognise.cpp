// Finds composites that a model spells out, tags them, and writes some in a cheaper form.
#include "compiler/graph/expressions.h"
#include "compiler/graph/formula.h"
#include "compiler/graph/promote.h"
#include "compiler/graph/simplify.h"
#include "compiler/passes.h"

namespace plait::compiler {
namespace {

constexpr NamedExpression kSubexpressions[] = {
    {"MeanSquare", "div(sum(mul(x, x)), #)"},
    {"Scaled",
     "mul(x, rsqrt(add(MeanSquare, #)) | div(1, sqrt(add(MeanSquare, #)))) | "
     "div(x, sqrt(add(MeanSquare, #)))"},
    {"Centred", "sub(x, div(sum(x), #))"},
    {"Variance", "div(sum(mul(Centred, Centred)), # | max(sub(#, #), #))"},
    {"Deviation", "sqrt(add(Variance, #)) | add(sqrt(Variance), #)"},
    {"Standard", "mul(Centred, rsqrt(add(Variance, #))) | div(Centred, Deviation)"},
    {"Weighted", "mul(Standard, w) | div(mul(Centred, w), Deviation)"},
    {"Power", "exp(sub(x, max(x)))"},
    {"Half", "mul(x, 0.5)"},
    {"Cubic",
     "mul(add(x, mul(mul(mul(x, x), x), 0.044715)), 0.797885) | "
     "mul(mul(x, 0.797885), add(mul(mul(x, 0.044715), x), 1))"},
    {"Step", "add(tanh(Cubic) | erf(div(x, 1.41421) | mul(x, 0.707107)), 1)"},
};

llvm::StringRef origin_of(mlir::Operation* op) {
  const auto origin = op->getAttrOfType<mlir::StringAttr>(kOrigin);
  return origin ? origin.getValue() : "";
}

/// The map of that function which makes one of the user's operands, for it alone.
MapOp private_operand(mlir::Operation* user, llvm::StringRef function) {
  for (const mlir::Value operand : user->getOperands()) {
    auto map = operand.getDefiningOp<MapOp>();
    if (map && map.getFunction() == function && operand.hasOneUse()) {
      return map;
    }
  }
  return {};
}

/// Makes `root` the product of two factors, which `write` builds in front of it.
void rewrite_as_product(MapOp root, llvm::function_ref<std::pair<Term, Term>(Formula&)> write) {
  Formula formula(root, origin_of(root), root->getAttrOfType<mlir::StringAttr>(kPattern));
  formula.follow(root.getType());
  formula.compute_in(root.getCompute());
  const auto [left, right] = write(formula);
  root.setFunction("mul");
  root->setOperands({left.value(), right.value()});
}

/// One division for each row. The sum is 1 or more, so its reciprocal is safe.
void cheapen_softmax(MapOp root) {
  rewrite_as_product(root, [&](Formula& formula) {
    return std::pair(Term(formula, root.getOperand(0)), 1 / Term(formula, root.getOperand(1)));
  });
}

/// x / 2 * (1 + tanh(u)) is x * sigmoid(2 * u).
void cheapen_gelu(MapOp root) {
  MapOp half = private_operand(root, "mul"), step = private_operand(root, "add");
  MapOp tanh = step ? private_operand(step, "tanh") : MapOp();
  if (!half || !tanh || root.getCompute() != "float32") {
    return;
  }
  const bool x_is_first = isa<StridedType>(half.getOperand(0).getType());
  rewrite_as_product(root, [&](Formula& formula) {
    return std::pair(Term(formula, half.getOperand(x_is_first ? 0 : 1)),
                     sigmoid(Term(formula, tanh.getOperand(0)) * 2));
  });
}

struct Composite {
  llvm::StringLiteral name, expression;
  /// It may change the last bits.
  void (*cheapen)(MapOp root) = nullptr;
};

constexpr Composite kComposites[] = {
    {"layer_norm", "add(Weighted, b) | Weighted | Standard"},
    {"rms_norm", "mul(Scaled, w) | Scaled"},
    {"softmax", "div(Power, sum(Power))", cheapen_softmax},
    {"softmax", "div(exp(x), sum(exp(x)))"},
    {"gelu", "mul(Half, Step)", cheapen_gelu},
    {"gelu", "mul(mul(x, Step), 0.5) | mul(x, mul(Step, 0.5) | sigmoid(mul(x, 1.702)))"},
    {"swiglu", "mul(mul(x, sigmoid(x)), y)"},
    {"rope",
     "add(mul(x, c), mul(concat(neg(part(x)), part(x)), s)) | "
     "concat(sub(mul(a, c), mul(b, s)), add(mul(b, c), mul(a, s)))"},
};

void tag_composites(mlir::func::FuncOp graph) {
  const llvm::DenseSet<mlir::Operation*> decisive = decisive_operations(graph);
  // From the end, so that a composite is found with its weight and bias.
  for (mlir::Operation& root : llvm::reverse(graph.front())) {
    auto map = dyn_cast<MapOp>(root);
    if (!is_fusible(&root) || root.hasAttr(kPattern) || (map && map.getFunction() == "copy")) {
      continue;
    }
    for (const Composite& composite : kComposites) {
      const auto members =
          match_expression(root.getResult(0), composite.expression, kSubexpressions);
      if (members.empty()) {
        continue;
      }
      const mlir::StringAttr pattern = new_pattern(graph.front(), composite.name);
      for (mlir::Operation* member : members) {
        member->setAttr(kPattern, pattern);
      }
      if (composite.cheapen != nullptr && !decisive.contains(&root)) {
        composite.cheapen(map);
      }
      break;
    }
  }
}

/// Writes a tree of maps around concatenations of two pieces as a concatenation of two trees.
class Halving {
 public:
  Halving(MapOp root, ConcatOp seam)
      : root_(root),
        back_(seam.getType().getLayout().sizes.size() - seam.getDim()),
        first_(length_of(seam.getOperand(0))),
        whole_(length_of(seam)),
        formula_(root, origin_of(root), root->getAttrOfType<mlir::StringAttr>(kPattern)) {
    formula_.follow(root.getType());
  }

  void rewrite() {
    const Term first(formula_, half_of_map(root_, 0)), second(formula_, half_of_map(root_, 1));
    const Term both =
        formula_.join({first, second}, first.sizes().size() - back_, root_.getType().getDtype());
    root_.getResult().replaceAllUsesWith(formula_.finish(both, root_.getType()));
  }

 private:
  /// In the dim of the seam.
  Size length_of(mlir::Value value) const {
    const auto type = dyn_cast<StridedType>(value.getType());
    const Sizes sizes = type ? type.getLayout().sizes : Sizes();
    return sizes.size() < back_ ? 1 : sizes[sizes.size() - back_];
  }

  mlir::Value half_of_map(MapOp map, int side) {
    const auto operands = llvm::map_to_vector(
        map.getInputs(), [&](mlir::Value operand) { return half_of(operand, side); });
    Sizes sizes = map.getType().getLayout().sizes;
    sizes[sizes.size() - back_] = side == 0 ? first_ : whole_ - first_;
    mlir::Operation* half = formula_.builder().clone(*map);
    half->setOperands(operands);
    half->getResult(0).setType(formula_.dense(sizes, map.getType().getDtype()));
    return half->getResult(0);
  }

  mlir::Value half_of(mlir::Value value, int side) {
    if (length_of(value) == 1) {
      return value;
    }
    const size_t dim = type_of(value).getLayout().sizes.size() - back_;
    if (auto concat = value.getDefiningOp<ConcatOp>(); concat && concat.getDim() == dim &&
                                                       concat.getNumOperands() == 2 &&
                                                       length_of(concat.getOperand(0)) == first_) {
      return concat.getOperand(side);
    }
    // What is smaller than the root is computed less often where it is.
    if (auto map = value.getDefiningOp<MapOp>();
        map && map.getFunction() == "mul" && value.hasOneUse() &&
        map.getType().getLayout().sizes == root_.getType().getLayout().sizes) {
      return half_of_map(map, side);
    }
    const Term whole(formula_, value);
    return (side == 0 ? formula_.slice(whole, dim, 0, first_)
                      : formula_.slice(whole, dim, first_, whole_ - first_))
        .value();
  }

  MapOp root_;
  size_t back_;  ///< The seam's dim, counted from the end.
  Size first_, whole_;
  Formula formula_;
};

/// A concatenation of two pieces and of the root's sizes, which only this sum or a product in it
/// uses.
ConcatOp seam_under(MapOp map, MapOp root) {
  for (const mlir::Value operand : map.getInputs()) {
    if (!operand.hasOneUse() || !isa<StridedType>(operand.getType()) ||
        type_of(operand).getLayout().sizes != root.getType().getLayout().sizes) {
      continue;
    }
    auto concat = operand.getDefiningOp<ConcatOp>();
    if (auto product = operand.getDefiningOp<MapOp>();
        product && map == root && product.getFunction() == "mul") {
      concat = seam_under(product, root);
    }
    if (concat && concat.getNumOperands() == 2) {
      return concat;
    }
  }
  return {};
}

/// RoPE adds a product with swapped halves, and its backward adds halves that are padded with
/// zeros. Half by half, each is one pass with no temporary.
void halve_sums(mlir::func::FuncOp graph) {
  for (MapOp map : llvm::to_vector(graph.getOps<MapOp>())) {
    if (const ConcatOp seam = map.getFunction() == "add" ? seam_under(map, map) : ConcatOp()) {
      Halving(map, seam).rewrite();
    }
  }
}

void recognise_composites(mlir::ModuleOp module) {
  const mlir::func::FuncOp graph = graph_of(module);
  tag_composites(graph);
  halve_sums(graph);
  simplify_graph(graph);
}

const RegisteredPass kRecognisePass("recognise", "Tags composites that are written in primitives",
                                    recognise_composites);

}  // namespace
}  // namespace plait::compiler
