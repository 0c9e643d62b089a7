#include "compiler/export.h"

#include <llvm/ADT/MapVector.h>
#include <llvm/ADT/SetVector.h>

#include "base/error.h"
#include "compiler/loops/nest.h"

namespace plait::compiler {
namespace {

Slot slot_of(mlir::Type type) {
  Slot slot;
  if (const auto tensor = dyn_cast<StridedType>(type)) {
    slot = {Slot::Kind::kTensor, tensor.getDtype().str(), tensor.getDevice().str(),
            tensor.getLayout(), 0};
  } else if (const auto size = dyn_cast<SizeType>(type)) {
    slot.kind = Slot::Kind::kSize;
    slot.size = size.getSize();
  }
  return slot;
}

Argument argument_of(mlir::Attribute attribute) {
  if (const auto flag = dyn_cast<mlir::BoolAttr>(attribute)) {
    return {flag.getValue()};
  }
  if (const auto whole = dyn_cast<mlir::IntegerAttr>(attribute)) {
    return whole.getType().isIndex() ? Argument{Argument::Operand{static_cast<int>(whole.getInt())}}
                                     : Argument{whole.getInt()};
  }
  if (const auto real = dyn_cast<mlir::FloatAttr>(attribute)) {
    return {real.getValueAsDouble()};
  }
  if (const auto text = dyn_cast<mlir::StringAttr>(attribute)) {
    return {text.str()};
  }
  if (const auto array = dyn_cast<mlir::ArrayAttr>(attribute)) {
    Argument::List list;
    llvm::transform(array, std::back_inserter(list), argument_of);
    return {list};
  }
  return {};
}

/// The strings of a list attribute, each made short, without repeats.
std::string listed(mlir::Operation* op, llvm::StringRef name,
                   llvm::StringRef (*shorten)(llvm::StringRef)) {
  llvm::SetVector<llvm::StringRef> words;
  if (const auto list = op->getAttrOfType<mlir::ArrayAttr>(name)) {
    for (const llvm::StringRef word : list.getAsValueRange<mlir::StringAttr>()) {
      words.insert(shorten(word));
    }
  }
  return llvm::join(words, ", ");
}

std::string line_of(LaunchOp launch) {
  const auto is_word = [](llvm::StringRef word) { return word; };
  const auto patterns =
      listed(launch, kPattern, [](llvm::StringRef word) { return word.split(' ').first; });
  const auto operators = listed(launch, kOrigin, [](llvm::StringRef word) {
    word.consume_front("aten.");
    return word.rsplit('.').first;
  });
  const auto apart = listed(launch, kApart, is_word);
  return concat(launch.getKernel().str(), patterns.empty() ? "" : " (" + patterns + ")", " fuses ",
                operators, apart.empty() ? "" : "; apart from an earlier kernel: " + apart);
}

/// A line for each kernel, and for each operator that stays a call.
std::string report_of(mlir::ModuleOp module) {
  llvm::MapVector<std::string, int, llvm::StringMap<unsigned>> lines;
  mlir::func::FuncOp graph = graph_of(module);
  for (const LaunchOp launch : graph.getOps<LaunchOp>()) {
    ++lines[line_of(launch)];
  }
  for (CallOp call : graph.getOps<CallOp>()) {
    if (!call.getCallee().starts_with("size.")) {
      ++lines[concat(call.getCallee().str(),
                     " is not fused: ", call.getReason().value_or("a library call").str())];
    }
  }
  std::string report;
  for (const auto& [line, count] : lines) {
    report += count > 1 ? concat(line, " (", count, " times)\n") : line + '\n';
  }
  return report;
}

}  // namespace

Program program_of(mlir::ModuleOp module,
                   const std::vector<std::shared_ptr<const Kernel>>& kernels) {
  llvm::StringMap<std::shared_ptr<const Kernel>> named;
  for (auto [function, kernel] : llvm::zip_equal(each_kernel(module), kernels)) {
    named[function.getName()] = kernel;
  }
  Program program;
  program.symbols = hints_of(module).size();
  llvm::DenseMap<mlir::Value, int> numbers;
  const auto slots = [&](mlir::ValueRange values) {
    std::vector<int> found;
    for (const mlir::Value value : values) {
      const auto [entry, is_new] = numbers.try_emplace(value, program.slots.size());
      if (is_new) {
        program.slots.push_back(slot_of(value.getType()));
      }
      found.push_back(entry->second);
    }
    return found;
  };
  mlir::Block& graph = graph_of(module).front();
  program.inputs = slots(graph.getArguments());
  for (mlir::Operation& op : graph.without_terminator()) {
    Step& step = program.steps.emplace_back();
    step.operands = slots(op.getOperands());
    step.results = slots(op.getResults());
    if (auto call = dyn_cast<CallOp>(op)) {
      step.name = call.getCallee();
      step.arguments = std::get<Argument::List>(argument_of(call.getArguments()).value);
    } else if (auto launch = dyn_cast<LaunchOp>(op)) {
      step.kind = Step::Kind::kKernel;
      step.name = launch.getKernel();
      step.kernel = named[step.name];
    } else {
      step.kind = isa<ViewOp>(op) ? Step::Kind::kView : Step::Kind::kSize;
    }
  }
  program.outputs = slots(graph.getTerminator()->getOperands());
  program.report = report_of(module);
  return program;
}

}  // namespace plait::compiler
