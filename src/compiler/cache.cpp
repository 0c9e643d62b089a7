// An entry is a line with the format's version and a checksum of its key and code, and the code.
#include "compiler/cache.h"

#include <dlfcn.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/MemoryBuffer.h>
#include <llvm/Support/raw_ostream.h>

#include <tuple>

#include "base/checksum.h"
#include "base/error.h"
#include "base/file.h"

namespace plait::compiler {
namespace {

/// Tells one build of the library around `function` from another.
template <class Function>
std::string build_of(Function* function) {
  Dl_info library = {};
  llvm::sys::fs::file_status file;
  dladdr(reinterpret_cast<void*>(function), &library);
  std::ignore = llvm::sys::fs::status(library.dli_fname, file);
  return concat(file.getSize(), ' ', file.getLastModificationTime().time_since_epoch().count());
}

// Read as the library is loaded, in case its file is replaced later.
const std::string kCompilerBuild = build_of(&cached) + ' ' + build_of(&llvm::errs);

}  // namespace

std::string cached(const std::string& folder, const std::string& key,
                   const std::function<std::string()>& build) {
  if (folder.empty()) {
    return build();
  }
  const std::string whole_key = kCompilerBuild + key;
  const std::string path = concat(folder, '/', in_hex(checksum(whole_key)), ".kernels");
  const auto heading = [&](llvm::StringRef code) {
    return "plait kernels 1 " + in_hex(checksum(code, checksum(whole_key, 1)));
  };
  if (const auto file = llvm::MemoryBuffer::getFile(path, /*IsText=*/false,
                                                    /*RequiresNullTerminator=*/false,
                                                    /*IsVolatile=*/true)) {
    if (const auto [first, code] = (*file)->getBuffer().split('\n'); first == heading(code)) {
      return code.str();
    }
  }
  std::string code = build();
  std::ignore =
      llvm::sys::fs::create_directories(folder, /*IgnoreExisting=*/true, llvm::sys::fs::owner_all);
  try {  // It needs no sync, since the checksum tells an entry that a crash cut short.
    const Draft draft(path);
    draft.write(heading(code) + '\n' + code);
    draft.publish();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next process builds it again.
  }
  return code;
}

}  // namespace plait::compiler
