// From a graph's text to a program.
#include <llvm/ADT/StringExtras.h>
#include <mlir/Parser/Parser.h>

#include <filesystem>
#include <fstream>

#include "base/checksum.h"
#include "base/error.h"
#include "compiler/cache.h"
#include "compiler/export.h"
#include "compiler/passes.h"
#include "compiler/target.h"

namespace plait::compiler {
namespace {

constexpr const char* kToNests[] = {
    "plait-decompose", "plait-recognise",   "plait-promote",    "plait-cluster", "plait-split",
    "plait-outline",   "plait-interchange", "plait-fuse-loops", "plait-fold",    "cse"};

auto& targets() {
  static std::map<std::string, std::unique_ptr<Target> (*)(const Options&)> all;
  return all;
}

/// Writes a graph's files, if the options name a folder.
class Dumps {
 public:
  Dumps(const std::string& graph, const Options& options) {
    if (!options.dump_folder.empty()) {
      folder = std::filesystem::path(options.dump_folder) / in_hex(checksum(graph));
      std::error_code problem;
      std::filesystem::create_directories(folder, problem);
      require(!problem, "compile", "Cannot make ", folder, ": ", problem.message(),
              ". Choose another PLAIT_COMPILE_DUMP.");
      std::ofstream(folder / "00-import.mlir") << graph;
    }
  }

  void after(llvm::StringRef pass, mlir::ModuleOp module) {
    if (!folder.empty()) {
      pass.consume_front("plait-");
      const auto name = pass.take_while([](char x) { return llvm::isAlnum(x) || x == '-'; });
      ++count_;
      std::ofstream(folder / concat(count_ / 10, count_ % 10, '-', name.str(), ".mlir"))
          << text_of(module);
    }
  }

  std::filesystem::path folder;

 private:
  int count_ = 0;
};

mlir::OwningOpRef<mlir::ModuleOp> parse_graph(const std::string& graph,
                                              mlir::MLIRContext& context) {
  std::string complaint;
  const mlir::ScopedDiagnosticHandler handler(&context, [&](mlir::Diagnostic& each) {
    llvm::raw_string_ostream(complaint) << each.getLocation() << ": " << each;
  });
  auto module = mlir::parseSourceString<mlir::ModuleOp>(graph, &context);
  require(module && graph_of(*module), "compile", "This is not a graph: ", complaint, '.');
  return module;
}

Program compile(const std::string& graph, const Options& given) {
  require(targets().contains(given.target), "compile", "There is no target '", given.target,
          "'. Use ", llvm::join(llvm::make_first_range(targets()), ", "), '.');
  Dumps dumps(graph, given);
  Options options = given;
  options.dump_folder = dumps.folder;
  const auto target = targets()[options.target](options);

  mlir::MLIRContext context(dialects(), mlir::MLIRContext::Threading::DISABLED);
  context.printOpOnDiagnostic(false);
  auto module = parse_graph(graph, context);
  module.get()->setAttr("graph.device", mlir::StringAttr::get(&context, options.device));
  const auto run = [&](const std::string& pass) {
    run_passes(*module, pass);
    dumps.after(pass, *module);
  };
  llvm::for_each(kToNests, run);

  std::vector<std::shared_ptr<const Kernel>> kernels;
  if (!each_kernel(*module).empty()) {
    llvm::for_each(target->schedule(*module), run);
    const std::string key = concat(options.target, options.device == "cpu", target->processor(),
                                   text_of(kernels_of(*module)));
    const auto build = [&] { return target->build(*mlir::OwningOpRef(module->clone())); };
    // A target may dump more as it builds.
    kernels =
        target->load(*module, cached(dumps.folder.empty() ? options.cache_folder : "", key, build));
  }
  Program program = program_of(*module, kernels);
  if (!dumps.folder.empty()) {
    std::ofstream(dumps.folder / "report.txt") << program.report;
  }
  return program;
}

}  // namespace

RegisteredTarget::RegisteredTarget(const char* name,
                                   std::unique_ptr<Target> (*make)(const Options&)) {
  targets()[name] = make;
}

extern "C" Compile* plait_compiler_entry() { return compile; }

}  // namespace plait::compiler
