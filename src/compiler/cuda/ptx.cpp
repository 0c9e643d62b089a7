// Lowers the device module through NVVM to PTX, with LLVM's own back end.
#include <llvm-c/Transforms/PassBuilder.h>
#include <llvm/ADT/StringSwitch.h>
#include <llvm/IR/Intrinsics.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/MC/MCSubtargetInfo.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>
#include <mlir/Dialect/GPU/IR/GPUDialect.h>
#include <mlir/Dialect/MemRef/IR/MemRef.h>
#include <mlir/Target/LLVMIR/Dialect/GPU/GPUToLLVMIRTranslation.h>
#include <mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h>
#include <mlir/Target/LLVMIR/Export.h>

#include <mutex>

#include "base/error.h"
#include "compiler/cuda/device.h"
#include "compiler/loops/nest.h"
#include "compiler/passes.h"

namespace plait::compiler::cuda {
namespace {

/// For a GPU that LLVM does not know, that of the newest earlier one: the driver compiles PTX anew.
std::unique_ptr<llvm::TargetMachine> nvptx_machine(const std::string& processor) {
  static std::once_flag once;
  std::call_once(once, [] {
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
  });
  const llvm::Triple triple("nvptx64-nvidia-cuda");
  std::string error;
  const llvm::Target* target = llvm::TargetRegistry::lookupTarget(triple, error);
  const std::unique_ptr<llvm::MCSubtargetInfo> known(target->createMCSubtargetInfo(triple, "", ""));

  constexpr int kOldest = 70, kFarFuture = 1000;
  llvm::StringRef digits = processor;
  int version = 0;
  require(digits.consume_front("sm_") && !digits.getAsInteger(10, version) && version >= kOldest &&
              version < kFarFuture,
          "compile", "The GPU's processor is '", processor, "'. Use one from sm_", kOldest, " on.");
  while (!known->isCPUStringValid(concat("sm_", version))) {
    --version;
  }
  return std::unique_ptr<llvm::TargetMachine>(
      target->createTargetMachine(triple, concat("sm_", version), "", {}, std::nullopt));
}

/// Makes each buffer one parameter, its address, which takes a static type. One that is only read
/// may then be loaded early. One that is written must not be `noalias`: LLVM would carry its values
/// across barriers.
void pass_addresses(mlir::gpu::GPUFuncOp function) {
  const auto arguments = function.front().getArguments().take_front(function.getNumArguments());
  for (mlir::BlockArgument buffer : arguments) {
    if (!isa<mlir::MemRefType>(buffer.getType())) {
      continue;
    }
    buffer.setType(mlir::MemRefType::get({0}, element_of(buffer)));
    if (llvm::all_of(buffer.getUsers(), llvm::IsaPred<mlir::memref::LoadOp>)) {
      for (const char* promise : {"llvm.noalias", "llvm.readonly"}) {
        function.setArgAttr(buffer.getArgNumber(), promise,
                            mlir::UnitAttr::get(buffer.getContext()));
      }
    }
  }
  function.setFunctionType(
      mlir::FunctionType::get(function.getContext(), mlir::ValueRange(arguments).getTypes(), {}));
}

/// The conversion to NVVM calls libdevice even for what is one instruction.
void replace_libdevice(llvm::Module& code) {
  namespace intrinsic = llvm::Intrinsic;
  for (llvm::Function& function : llvm::make_early_inc_range(code)) {
    if (!function.isDeclaration() || function.isIntrinsic()) {
      continue;
    }
    const auto instruction = llvm::StringSwitch<intrinsic::ID>(function.getName().rtrim('f'))
                                 .Case("__nv_sqrt", intrinsic::sqrt)
                                 .Case("__nv_fabs", intrinsic::fabs)
                                 .Case("__nv_floor", intrinsic::floor)
                                 .Case("__nv_ceil", intrinsic::ceil)
                                 .Case("__nv_rint", intrinsic::roundeven)
                                 .Case("__nv_fma", intrinsic::fma)
                                 .Default(intrinsic::not_intrinsic);
    if (instruction == intrinsic::not_intrinsic) {
      fail("compile", "A GPU kernel needs ", function.getName().str(), ". Please report it.");
    }
    function.replaceAllUsesWith(
        intrinsic::getOrInsertDeclaration(&code, instruction, {function.getReturnType()}));
    function.eraseFromParent();
  }
}

void print_ptx(mlir::ModuleOp module) { llvm::outs() << ptx_of(module, "sm_90"); }

const RegisteredPass kPrintPtx("print-ptx", "Prints the PTX of mapped kernels, for sm_90",
                               print_ptx);

}  // namespace

std::string ptx_of(mlir::ModuleOp module, const std::string& processor) {
  const auto machine = nvptx_machine(processor);
  require(kernels_of(module) && kernels_of(module).lookupSymbol(kDeviceModule), "compile",
          "No kernel is mapped to threads. Run plait-map-to-threads first.");
  mlir::OwningOpRef kernels(kernels_of(module).clone());
  run_passes(*kernels, "plait-approximate");
  auto device = kernels->lookupSymbol<mlir::gpu::GPUModuleOp>(kDeviceModule);
  device.walk(pass_addresses);
  run_passes(*kernels,
             "gpu.module(convert-scf-to-cf,convert-arith-to-llvm,"
             "convert-gpu-to-nvvm{index-bitwidth=64 use-bare-ptr-memref-call-conv},"
             "convert-math-to-llvm,reconcile-unrealized-casts)");

  mlir::registerGPUDialectTranslation(*module.getContext());
  mlir::registerNVVMDialectTranslation(*module.getContext());
  llvm::LLVMContext context;
  const auto code = mlir::translateModuleToLLVMIR(device, context);
  if (!code) {
    fail("compile", "A GPU kernel has an operation that NVVM lacks. Please report it.");
  }
  replace_libdevice(*code);
  code->setTargetTriple(machine->getTargetTriple());
  code->setDataLayout(machine->createDataLayout());

  // The loops are unrolled already.
  LLVMPassBuilderOptionsRef options = LLVMCreatePassBuilderOptions();
  LLVMPassBuilderOptionsSetLoopUnrolling(options, 0);
  LLVMErrorRef error =
      LLVMRunPasses(llvm::wrap(code.get()), "default<O2>",
                    reinterpret_cast<LLVMTargetMachineRef>(machine.get()), options);
  LLVMDisposePassBuilderOptions(options);
  llvm::cantFail(llvm::unwrap(error));

  llvm::SmallString<0> ptx;
  llvm::raw_svector_ostream stream(ptx);
  llvm::legacy::PassManager passes;
  machine->addPassesToEmitFile(passes, stream, nullptr, llvm::CodeGenFileType::AssemblyFile);
  passes.run(*code);
  return std::string(ptx);
}

}  // namespace plait::compiler::cuda
