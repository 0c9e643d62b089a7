#include "executor/symbols.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <map>
#include <string>

#include "base/error.h"

namespace plait::executor {
namespace {

using Part = Discovery::Reading::Part;

/// As Python's.
int64_t floor_quotient(int64_t left, int64_t right) {
  require(right != 0, "compile", "A graph divides the size ", left, " by zero.");
  return left / right - (left % right != 0 && (left < 0) != (right < 0) ? 1 : 0);
}

Discovery::Formula formula_of(const compiler::Program& program, const compiler::Step& step) {
  static const std::map<std::string, int64_t (*)(int64_t, int64_t)> functions = {
      {"size.floordiv", floor_quotient},
      {"size.mod", [](int64_t x, int64_t y) { return x - floor_quotient(x, y) * y; }},
      {"size.max", [](int64_t x, int64_t y) { return std::max(x, y); }},
      {"size.min", [](int64_t x, int64_t y) { return std::min(x, y); }}};
  const auto symbol =
      step.results.size() == 1 ? program.slots[step.results[0]].size.as_symbol() : std::nullopt;
  if (!symbol || !functions.contains(step.name) || step.arguments.size() != 2) {
    fail("compile", step.name, " is not a function of two sizes that gives a new symbol.");
  }
  const auto size = [&](const compiler::Argument& argument) {
    const auto* const operand = std::get_if<compiler::Argument::Operand>(&argument.value);
    return operand != nullptr ? program.slots[step.operands[operand->index]].size
                              : compiler::Size(std::get<int64_t>(argument.value));
  };
  return {*symbol, functions.at(step.name), size(step.arguments[0]), size(step.arguments[1])};
}

compiler::Sizes part_of(const compiler::Slot& slot, Part part) {
  if (slot.kind !=
      (part == Part::kValue ? compiler::Slot::Kind::kSize : compiler::Slot::Kind::kTensor)) {
    return {};
  }
  switch (part) {
    case Part::kValue:
      return {slot.size};
    case Part::kSize:
      return slot.layout.sizes;
    case Part::kStride:
      return slot.layout.strides;
    default:
      return {slot.layout.offset};
  }
}

int64_t read_part(const c10::IValue& value, Part part, int64_t dim) {
  switch (part) {
    case Part::kValue:
      return value.toInt();
    case Part::kSize:
      return value.toTensor().size(dim);
    case Part::kStride:
      return value.toTensor().stride(dim);
    default:
      return value.toTensor().storage_offset();
  }
}

}  // namespace

void Discovery::apply(std::span<const c10::IValue> values, std::span<int64_t> symbols) const {
  for (const auto& [symbol, slot, part, dim] : readings) {
    symbols[symbol] = read_part(values[slot], part, dim);
  }
  for (const auto& [symbol, function, left, right] : formulas) {
    symbols[symbol] = function(left.at(symbols), right.at(symbols));
  }
}

bool is_formula(const compiler::Step& step) {
  return step.kind == compiler::Step::Kind::kCall && step.name.starts_with("size.");
}

SymbolFinder::SymbolFinder(const compiler::Program& program)
    : program_(program), is_known_(program.symbols) {
  for (const compiler::Step& step : program.steps) {
    if (is_formula(step)) {
      waiting_.push_back(formula_of(program, step));
    }
  }
}

Discovery SymbolFinder::after(std::span<const int> slots) {
  Discovery discovery;
  // Strides come after sizes, because a tensor need not have the strides that were traced.
  for (const Part part : {Part::kValue, Part::kSize, Part::kStride, Part::kOffset}) {
    for (const int slot : slots) {
      const compiler::Sizes sizes = part_of(program_.slots[slot], part);
      for (size_t dim = 0; dim < sizes.size(); ++dim) {
        const auto symbol = sizes[dim].as_symbol();
        if (symbol && !is_known_[*symbol] &&
            std::ranges::count(waiting_, *symbol, &Discovery::Formula::symbol) == 0) {
          is_known_[*symbol] = true;
          discovery.readings.push_back({*symbol, slot, part, static_cast<int64_t>(dim)});
        }
      }
    }
  }
  for (auto formula = waiting_.begin(); formula != waiting_.end();) {
    if (knows(formula->left) && knows(formula->right)) {
      is_known_[formula->symbol] = true;
      discovery.formulas.push_back(*formula);
      formula = waiting_.erase(formula);
    } else {
      ++formula;
    }
  }
  return discovery;
}

bool SymbolFinder::knows(const compiler::Size& size) const {
  return std::ranges::all_of(size.terms(), [&](const auto& term) {
    return std::ranges::all_of(term.first, [&](int symbol) { return is_known_[symbol]; });
  });
}

void SymbolFinder::require_known(const compiler::Size& size) const {
  if (!knows(size)) {
    fail("compile", "A graph uses the size ", size.text(),
         " before anything gives it a value. Compile this function with dynamic=False.");
  }
}

}  // namespace plait::executor
