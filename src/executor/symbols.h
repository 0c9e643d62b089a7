#pragma once

#include <ATen/core/ivalue.h>

#include <span>
#include <vector>

#include "compiler/program.h"

namespace plait::executor {

/// How a run finds the symbols that become known at one point of its program.
struct Discovery {
  struct Reading {
    enum class Part : uint8_t { kValue, kSize, kStride, kOffset };

    int symbol, slot;
    Part part;
    int64_t dim;
  };

  struct Formula {
    int symbol;
    int64_t (*function)(int64_t, int64_t);
    compiler::Size left, right;
  };

  /// `values` has an item for each slot.
  void apply(std::span<const c10::IValue> values, std::span<int64_t> symbols) const;

  std::vector<Reading> readings;
  std::vector<Formula> formulas;
};

/// Whether the step is a call such as "size.floordiv", which gives a symbol its value.
bool is_formula(const compiler::Step& step);

/// Follows a program from its start. A formula is applied as soon as its operands are known,
/// wherever its step is, so that the types of inputs may use it too.
class SymbolFinder {
 public:
  explicit SymbolFinder(const compiler::Program& program);

  /// These slots, the inputs or a call's results, have just got their values.
  Discovery after(std::span<const int> slots);
  void require_known(const compiler::Size& size) const;

 private:
  bool knows(const compiler::Size& size) const;

  const compiler::Program& program_;
  std::vector<bool> is_known_;
  std::vector<Discovery::Formula> waiting_;
};

}  // namespace plait::executor
