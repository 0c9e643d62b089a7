#include "compiler/loops/axes.h"
#include "compiler/passes.h"

namespace plait::compiler {
namespace {

void interchange(mlir::ModuleOp module) {
  for (const mlir::func::FuncOp kernel : each_kernel(module)) {
    std::vector<Nest> nests = take_nests(kernel);
    set_row_axes(kernel, align(nests, hints_of(module)).size());
    put_nests(kernel, nests);
  }
}

const RegisteredPass kInterchange(
    "interchange", "Orders loops as memory lies, and gives a kernel's nests the same rows",
    interchange);

}  // namespace
}  // namespace plait::compiler
