#include "compiler/ascend/cann.h"

#include <llvm/ADT/ScopeExit.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/Program.h>

#include <chrono>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <list>
#include <thread>

#include "base/error.h"
#include "base/shared_object.h"

namespace plait::compiler::ascend {
namespace {

constexpr std::chrono::seconds kCompileDeadline(600);
constexpr const char* kCannRemedy = "Install Huawei's CANN, and source its set_env.sh.";

template <class... Arguments>
void call_runtime(const char* name, Arguments... arguments) {
  static const SharedObject runtime({"libruntime.so"}, kCannRemedy);
  int32_t (*function)(Arguments...) = nullptr;
  runtime.bind(function, name);
  if (const int32_t status = function(arguments...); status != 0) {
    fail("ascend", name, " failed with error ", status, ". CANN's log has the cause.");
  }
}

std::string compiler_path() {
  const auto path = llvm::sys::findProgramByName("bishengir-compile");
  require(static_cast<bool>(path), "ascend", "bishengir-compile is not on PATH. ", kCannRemedy);
  return *path;
}

std::string contents_of(const std::string& path) {
  return concat(std::ifstream(path, std::ios::binary).rdbuf());
}

/// Returns its exit status, which is negative if it crashed or did not start.
int run_compiler(llvm::ArrayRef<llvm::StringRef> command, const std::string& log) {
  std::string why;
  const std::optional<llvm::StringRef> streams[] = {"", log, log};
  const auto child = llvm::sys::ExecuteNoWait(command[0], command, std::nullopt, streams, 0, &why);
  if (child.Pid == 0) {
    fail("ascend", "cannot start ", command[0].str(), ": ", why, ". ", kCannRemedy);
  }
  // LLVM's own deadline would take over the process's alarm.
  const auto deadline = std::chrono::steady_clock::now() + kCompileDeadline;
  while (std::chrono::steady_clock::now() < deadline) {
    if (const auto ended = llvm::sys::Wait(child, 0); ended.Pid != 0) {
      return ended.ReturnCode;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  kill(child.Pid, SIGKILL);
  llvm::sys::Wait(child, std::nullopt);
  fail<Timeout>("ascend", "bishengir-compile did not end in ", kCompileDeadline.count(),
                " seconds. Run this function without compiling.");
}

}  // namespace

std::string chip_name() {
  char name[64] = {};
  call_runtime("rtGetSocVersion", name, uint32_t{sizeof name - 1});
  return name;
}

int64_t vector_cores() {
  uint32_t cores = 0;
  call_runtime("rtGetAiCoreCount", &cores);
  return 2 * int64_t{cores};  // Each has two, beside its cube core.
}

std::string compiler_stamp() {
  const std::filesystem::path path = std::filesystem::canonical(compiler_path());
  return concat(path, " ", file_size(path), " ", last_write_time(path).time_since_epoch().count());
}

std::string binary_of(const std::string& hivm, const std::string& chip) {
  llvm::SmallString<128> made;
  if (const auto error = llvm::sys::fs::createUniqueDirectory("plait-ascend", made)) {
    fail("ascend", "cannot make a temporary folder: ", error.message(), ". Set TMPDIR.");
  }
  const std::string folder(made), source = folder + "/kernel.mlir", output = folder + "/kernel.o";
  const llvm::scope_exit removal([&] { std::ignore = llvm::sys::fs::remove_directories(folder); });
  std::ofstream(source) << hivm;

  // Every memref is then passed as a descriptor, as those of dynamic size always are.
  // No kernel uses the cube cores. One of the passes that pair them with vector cores,
  // cv-pipelining, can spin for ever in version 1.2.0 on a loop that loads what it has stored.
  const int status =
      run_compiler({compiler_path(), source, "-enable-hfusion-compile=false",
                    "-enable-hivm-compile=true", "-enable-static-bare-ptr=false",
                    "-disable-auto-cv-work-space-manage=true", "-target=" + chip, "-o", output},
                   folder + "/log");
  std::string binary = contents_of(output);
  if (status != 0 || binary.empty()) {
    fail("ascend", "bishengir-compile ",
         status < 0   ? "crashed"
         : status > 0 ? concat("failed with status ", status)
                      : "wrote nothing",
         ". Run this function without compiling. It said:\n", contents_of(folder + "/log"));
  }
  return binary;
}

void DeviceFunction::launch(int64_t cores, std::span<int64_t> words, void* stream) const {
  std::call_once(registration_, [&] {
    // The runtime keeps these addresses, and knows a function by a name that no other has.
    static std::mutex mutex;
    static auto& kept = *new std::list<std::string>;
    const std::scoped_lock lock(mutex);
    const std::string& code = kept.emplace_back(binary_);
    const char* name = kept.emplace_back(name_).c_str();
    const char* stub = kept.emplace_back(concat("plait_", kept.size(), "_", name_)).c_str();
    const struct {
      uint32_t magic, version;
      const void* data;
      uint64_t length;
    } binary{0x41415246, 0, code.data(), code.size()};  // RT_DEV_BINARY_MAGIC_ELF_AIVEC
    void* handle = nullptr;
    call_runtime("rtDevBinaryRegister", &binary, &handle);
    call_runtime("rtFunctionRegister", handle, stub, stub, name, uint32_t{0});
    stub_ = stub;
  });
  call_runtime("rtKernelLaunch", stub_, static_cast<uint32_t>(cores), words.data(),
               static_cast<uint32_t>(words.size_bytes()), static_cast<void*>(nullptr), stream);
}

}  // namespace plait::compiler::ascend
