#include "compiler/graph/expressions.h"

#include <llvm/ADT/StringExtras.h>

#include <cmath>

#include "compiler/graph/functions.h"

namespace plait::compiler {
namespace {

/// Cuts at each separator that no parentheses enclose.
llvm::SmallVector<llvm::StringRef> outer_parts(llvm::StringRef text, char separator) {
  llvm::SmallVector<llvm::StringRef> parts;
  size_t start = 0;
  int depth = 0;
  for (size_t index = 0; index <= text.size(); ++index) {
    if (index == text.size() || (depth == 0 && text[index] == separator)) {
      parts.push_back(text.slice(start, index).trim());
      start = index + 1;
    } else if (text[index] == '(' || text[index] == ')') {
      depth += text[index] == '(' ? 1 : -1;
    }
  }
  return parts;
}

llvm::StringRef expression_name(mlir::Operation* op) {
  if (auto map = dyn_cast<MapOp>(op)) {
    return map.getFunction();
  }
  auto reduction = dyn_cast<ReduceOp>(op);
  return reduction ? reduction.getCombiner() : isa<ConcatOp>(op) ? "concat" : "";
}

/// Whether it holds the values of its operand, give or take their dtype and dims of size 1.
bool passes_on(mlir::Operation* op) {
  if (op == nullptr || !(isa<ViewOp>(op) || expression_name(op) == "copy") ||
      !isa<StridedType>(op->getOperand(0).getType())) {
    return false;
  }
  Sizes from = type_of(op->getOperand(0)).getLayout().sizes;
  Sizes to = type_of(op->getResult(0)).getLayout().sizes;
  std::erase(from, Size(1));
  std::erase(to, Size(1));
  return from == to;
}

class ExpressionSearch {
 public:
  explicit ExpressionSearch(llvm::ArrayRef<NamedExpression> names) : names_(names) {}

  /// Changes nothing unless it does.
  bool matches(mlir::Value value, llvm::StringRef expression) {
    return llvm::any_of(outer_parts(expression, '|'), [&](llvm::StringRef alternative) {
      return attempt([&] { return matches_one(value, alternative); });
    });
  }

  llvm::SmallVector<mlir::Operation*> found;

 private:
  bool attempt(llvm::function_ref<bool()> search) {
    const size_t operations = found.size(), variables = variables_.size();
    if (search()) {
      return true;
    }
    found.truncate(operations);
    variables_.truncate(variables);
    return false;
  }

  mlir::Value variable(llvm::StringRef name) const {
    const auto* entry = llvm::find_if(variables_, [&](auto& each) { return each.first == name; });
    return entry == variables_.end() ? mlir::Value() : entry->second;
  }

  bool matches_one(mlir::Value value, llvm::StringRef expression) {
    if (llvm::isUpper(expression[0])) {
      return matches(value, std::ranges::find(names_, expression, &NamedExpression::name)->text);
    }
    if (!llvm::isLower(expression[0])) {
      return matches_number(value, expression);
    }
    const auto [name, rest] = expression.split('(');
    if (name == "part") {
      const mlir::Value whole = variable(rest.drop_back());
      return whole && base_of(value) == base_of(whole);
    }
    for (mlir::Operation* op = value.getDefiningOp(); passes_on(op); op = value.getDefiningOp()) {
      if (!rest.empty() && is_fusible(op) && !op->hasAttr(kPattern)) {
        found.push_back(op);
      }
      value = op->getOperand(0);
    }
    if (!rest.empty()) {
      return matches_operation(value.getDefiningOp(), name, outer_parts(rest.drop_back(), ','));
    }
    variables_.emplace_back(name, value);
    return variable(name) == value && isa<StridedType>(value.getType());
  }

  bool matches_operation(mlir::Operation* op, llvm::StringRef name,
                         llvm::ArrayRef<llvm::StringRef> operands) {
    if (op == nullptr || expression_name(op) != name || op->getNumOperands() != operands.size() ||
        op->hasAttr(kPattern)) {
      return false;
    }
    found.push_back(op);
    const auto in_order = [&](size_t first) {
      return attempt([&] {
        return llvm::all_of(llvm::seq(operands.size()), [&](size_t index) {
          return matches(op->getOperand((first + index) % operands.size()), operands[index]);
        });
      });
    };
    return in_order(0) || ((name == "add" || name == "mul") && in_order(1));
  }

  static bool matches_number(mlir::Value value, llvm::StringRef expression) {
    double wanted = 0;
    if (expression.getAsDouble(wanted)) {
      return !isa<StridedType>(value.getType());
    }
    auto constant = value.getDefiningOp<mlir::arith::ConstantOp>();
    if (!constant) {
      return false;
    }
    const double number =
        cast<mlir::FloatAttr>(held_as(constant.getValue(), "float64")).getValueAsDouble();
    return std::abs(number - wanted) <= (2 * wanted == std::floor(2 * wanted) ? 0 : 1e-4 * wanted);
  }

  llvm::ArrayRef<NamedExpression> names_;
  llvm::SmallVector<std::pair<llvm::StringRef, mlir::Value>> variables_;
};

}  // namespace

llvm::SmallVector<mlir::Operation*> match_expression(mlir::Value root, llvm::StringRef expression,
                                                     llvm::ArrayRef<NamedExpression> names) {
  ExpressionSearch search(names);
  search.matches(root, expression);
  return search.found;
}

}  // namespace plait::compiler
