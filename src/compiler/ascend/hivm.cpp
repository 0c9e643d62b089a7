// Prints tiled functions in the dialects of AscendNPU IR, which docs/compiler-ascend.md cites.
#include <mlir/Dialect/Linalg/IR/Linalg.h>
#include <mlir/Dialect/MemRef/IR/MemRef.h>
#include <mlir/Dialect/SCF/IR/SCF.h>
#include <mlir/IR/AsmState.h>

#include "base/error.h"
#include "compiler/ascend/core.h"
#include "compiler/ascend/instructions.h"
#include "compiler/ascend/tile.h"
#include "compiler/passes.h"

namespace plait::compiler::ascend {
namespace {

class HivmPrinter {
 public:
  HivmPrinter(mlir::func::FuncOp function, llvm::raw_ostream& out)
      : state_(function, mlir::OpPrintingFlags().assumeVerified().useLocalScope()), out_(out) {
    const auto is_index = [](mlir::Value value) { return value.getType().isIndex(); };
    const mlir::Value core = *llvm::find_if(llvm::reverse(function.getArguments()), is_index);
    out_ << "module {\n  func.func @" << function.getName() << "(";
    llvm::ListSeparator comma;
    for (const mlir::Value argument : function.getArguments()) {
      if (argument != core) {
        out_ << comma << name(argument) << ": " << argument.getType();
      }
    }
    out_ << ") attributes {hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>} {\n"
         << "    %block = hivm.hir.get_block_idx -> i64\n"
         << "    " << name(core) << " = arith.index_cast %block : i64 to index\n";
    function.walk(
        [&](mlir::linalg::CopyOp copy) { written_.insert(buffer_of(copy->getOperand(1))); });
    print(function.front(), 4);
    out_ << "    return\n  }\n}\n";
  }

  /// The first operation that has no instruction.
  mlir::Operation* refused = nullptr;

 private:
  static mlir::Value buffer_of(mlir::Value tile) {
    return is_on_chip(tile) ? tile : tile.getDefiningOp()->getOperand(0);
  }
  std::string name(mlir::Value value) {
    std::string text;
    llvm::raw_string_ostream stream(text);
    value.printAsOperand(stream, state_);
    return text;
  }
  void print_operands(const char* keyword, mlir::ValueRange values) {
    out_ << " " << keyword << "(";
    llvm::interleaveComma(values, out_, [&](mlir::Value value) { out_ << name(value); });
    out_ << " : ";
    llvm::interleaveComma(values.getTypes(), out_);
    out_ << ")";
  }

  Instruction instruction_for(mlir::linalg::LinalgOp op) {
    const mlir::Value from = op->getOperand(0), to = op->getOperands().back();
    if (isa<mlir::linalg::CopyOp>(op)) {
      return {!is_on_chip(from) ? "load" : is_on_chip(to) ? "copy" : "store", ""};
    }
    if (isa<mlir::linalg::FillOp>(op)) {
      return {"vbrc", ""};
    }
    const auto dims_of = [](mlir::AffineMap map) {
      return isa<mlir::AffineConstantExpr>(map.getResult(0)) ? " = [0]" : " = [1]";
    };
    const auto maps = op.getIndexingMapsArray();
    mlir::Operation* scalar = &op.getBlock()->front();
    if (isa<mlir::linalg::YieldOp>(scalar)) {
      return {"vbrc", std::string("broadcast_dims") + dims_of(maps[0])};
    }
    Instruction instruction = instruction_of(scalar);
    if (instruction.name.empty() && refused == nullptr) {
      refused = scalar;
    }
    if (op.getNumReductionLoops() == 0) {
      return instruction;
    }
    const char* kind = instruction.name == "vadd"   ? "sum"
                       : instruction.name == "vmul" ? "prod"
                       : instruction.name == "vmin" ? "min"
                                                    : "max";
    return {std::string("vreduce <") + kind + ">", std::string("reduce_dims") + dims_of(maps[1])};
  }

  void print(mlir::Block& block, unsigned indent) {
    for (mlir::Operation& op : block.without_terminator()) {
      out_.indent(indent);
      if (auto loop = dyn_cast<mlir::scf::ForOp>(op)) {
        out_ << "scf.for " << name(loop.getInductionVar()) << " = " << name(loop.getLowerBound())
             << " to " << name(loop.getUpperBound()) << " step " << name(loop.getStep()) << " {\n";
        print(*loop.getBody(), indent + 2);
        out_.indent(indent) << "}";
      } else if (isa<mlir::memref::AllocaOp>(op)) {
        out_ << name(op.getResult(0)) << " = memref.alloc() : " << op.getResult(0).getType();
      } else if (auto tile = dyn_cast<mlir::linalg::LinalgOp>(op)) {
        const Instruction instruction = instruction_for(tile);
        // What the core has stored must arrive before it is loaded again.
        if (instruction.name == "load" && written_.contains(buffer_of(op.getOperand(0)))) {
          (out_ << "hivm.hir.pipe_barrier[<PIPE_ALL>]\n").indent(indent);
        }
        out_ << "hivm.hir." << instruction.name;
        print_operands("ins", op.getOperands().drop_back());
        print_operands("outs", op.getOperands().take_back());
        out_ << (instruction.mode.empty() ? "" : " ") << instruction.mode;
      } else {
        op.print(out_, state_);
      }
      out_ << "\n";
    }
  }

  mlir::AsmState state_;
  llvm::raw_ostream& out_;
  llvm::DenseSet<mlir::Value> written_;
};

const RegisteredPass kPrintForAscend("print-for-ascend",
                                     "Prints tiled kernels as bishengir-compile takes them",
                                     [](mlir::ModuleOp module) {
                                       for (const mlir::func::FuncOp kernel : each_kernel(module)) {
                                         for (const mlir::func::FuncOp function :
                                              functions_of(kernel)) {
                                           llvm::outs() << hivm_text_of(function);
                                         }
                                       }
                                     });

}  // namespace

std::string hivm_text_of(mlir::func::FuncOp function) {
  // Memory spaces must be of a known dialect, so strings stand for HIVM's until all is printed.
  mlir::OwningOpRef copy = function.clone();
  const auto place = [&](mlir::ValueRange values) {
    for (mlir::Value value : values) {
      if (const auto type = dyn_cast<mlir::MemRefType>(value.getType())) {
        const auto space =
            mlir::StringAttr::get(type.getContext(), is_on_chip(value) ? "ub" : "gm");
        value.setType(mlir::MemRefType(mlir::MemRefType::Builder(type).setMemorySpace(space)));
      }
    }
  };
  place(copy->getArguments());
  copy->walk([&](mlir::Operation* op) { place(op->getResults()); });

  std::string printed, text;
  llvm::raw_string_ostream stream(printed);
  if (mlir::Operation* op = HivmPrinter(*copy, stream).refused) {
    fail("ascend", "Vector cores have no instruction for '", text_of(op),
         "'. Use another type, or leave this part uncompiled");
  }
  for (bool is_space = false; const llvm::StringRef part : llvm::split(printed, '"')) {
    text +=
        std::exchange(is_space, !is_space) ? "#hivm.address_space<" + part.str() + ">" : part.str();
  }
  return text;
}

}  // namespace plait::compiler::ascend
