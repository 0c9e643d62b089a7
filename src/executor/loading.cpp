#include "executor/loading.h"

#include <dlfcn.h>

#include <filesystem>

#include "base/shared_object.h"

namespace plait::executor {

compiler::Compile& loaded_compiler() {
  static compiler::Compile* const compile = [] {
    static constexpr char kFile[] = "libplait_compiler.so";
    Dl_info here{};
    dladdr(kFile, &here);
    const SharedObject library(
        {kFile, std::filesystem::path(here.dli_fname).replace_filename(kFile)},
        "The compiler needs MLIR 22. Install it, with `apt install libmlir-22-dev mlir-22-tools "
        "llvm-22-dev` or `conda install -c conda-forge mlir=22`, and run `make setup` again.");
    compiler::Compile* (*entry)() = nullptr;
    library.bind(entry, compiler::kCompileSymbol);
    return entry();
  }();
  return *compile;
}

}  // namespace plait::executor
