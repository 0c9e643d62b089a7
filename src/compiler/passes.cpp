#include "compiler/passes.h"

#include <mlir/InitAllDialects.h>
#include <mlir/InitAllExtensions.h>
#include <mlir/InitAllPasses.h>
#include <mlir/Pass/Pass.h>
#include <mlir/Pass/PassManager.h>
#include <mlir/Pass/PassRegistry.h>
#include <mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h>
#include <mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h>
#include <mlir/Tools/mlir-opt/MlirOptMain.h>

#include "base/error.h"
#include "compiler/graph/dialect.h"

namespace plait::compiler {
namespace {

class FunctionPass : public mlir::PassWrapper<FunctionPass, mlir::OperationPass<mlir::ModuleOp>> {
 public:
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(FunctionPass)

  FunctionPass(const char* name, const char* description, void (*run)(mlir::ModuleOp))
      : name_(std::string("plait-") + name), description_(description), run_(run) {}

  llvm::StringRef getName() const override { return name_; }
  llvm::StringRef getArgument() const override { return name_; }
  llvm::StringRef getDescription() const override { return description_; }

  void getDependentDialects(mlir::DialectRegistry& registry) const override {
    registry.insert<GraphDialect>();
  }

  void runOnOperation() override {
    try {
      run_(getOperation());
    } catch (const Error& error) {
      getOperation().emitError(error.message());
      signalPassFailure();
    }
  }

 private:
  std::string name_;
  const char* description_;
  void (*run_)(mlir::ModuleOp);
};

}  // namespace

RegisteredPass::RegisteredPass(const char* name, const char* description,
                               void (*run)(mlir::ModuleOp)) {
  mlir::registerPass([=] { return std::make_unique<FunctionPass>(name, description, run); });
}

const mlir::DialectRegistry& dialects() {
  static const auto* const all = [] {
    auto* registry = new mlir::DialectRegistry;
    registry->insert<GraphDialect>();
    mlir::registerAllDialects(*registry);
    mlir::registerAllExtensions(*registry);
    mlir::registerBuiltinDialectTranslation(*registry);
    mlir::registerLLVMDialectTranslation(*registry);
    mlir::registerAllPasses();
    return registry;
  }();
  return *all;
}

void run_passes(mlir::ModuleOp module, const std::string& pipeline) {
  std::string complaint;
  llvm::raw_string_ostream stream(complaint);
  const mlir::ScopedDiagnosticHandler handler(module.getContext(), [&](mlir::Diagnostic& each) {
    if (complaint.empty() && each.getSeverity() == mlir::DiagnosticSeverity::Error) {
      stream << each;
    }
  });
  mlir::PassManager passes(module.getContext(), mlir::ModuleOp::getOperationName(),
                           mlir::PassManager::Nesting::Implicit);
  if (failed(mlir::parsePassPipeline(pipeline, passes, stream)) || failed(passes.run(module))) {
    fail("compile", pipeline, " failed: ", complaint, '.');
  }
}

std::string text_of(mlir::Operation* op) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  op->print(stream, mlir::OpPrintingFlags().assumeVerified().useLocalScope());
  return text;
}

}  // namespace plait::compiler

extern "C" int plait_opt_main(int count, char** arguments) {
  mlir::DialectRegistry registry;
  plait::compiler::dialects().appendTo(registry);
  return mlir::asMainReturnCode(
      mlir::MlirOptMain(count, arguments, "Runs the passes of Plait's compiler\n", registry));
}
