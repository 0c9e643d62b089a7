// What runs a kernel's launches: a GPU, or the CPU in its place.
#pragma once

#include <mlir/IR/BuiltinOps.h>

#include "compiler/program.h"

namespace plait::compiler::cuda {

/// The module of gpu.func inside @kernels, which plait-map-to-threads makes.
inline constexpr llvm::StringLiteral kDeviceModule = "device";
/// Of a kernel: the names of its gpu.func, in order.
inline constexpr llvm::StringLiteral kLaunches = "launches";
/// Of a gpu.func: the teams in a block, its rows without the copies, and `work` and `grain` as in
/// plan.h; the bytes of each buffer that it adds to the kernel's; and which of them all it takes.
/// After those it takes the graph's symbols, and the number of copies.
inline constexpr llvm::StringLiteral kTeams = "teams", kRows = "rows", kWork = "work",
                                     kGrain = "grain", kWorkspace = "workspace",
                                     kBuffers = "buffers";

struct Function {
  std::string name;
  int threads = 0;
  std::vector<size_t> shared_bytes;
};

class Device {
 public:
  virtual ~Device() = default;

  /// How many blocks run at once.
  virtual int64_t resident_blocks(const Function& function) = 0;
  virtual void launch(const Function& function, int64_t blocks, std::vector<int64_t> arguments,
                      Host& host) = 0;
};

/// The PTX of the outermost module's mapped kernels. `processor` is like "sm_90".
std::string ptx_of(mlir::ModuleOp module, const std::string& processor);
/// Does not touch the driver before its first use. `name` is like "cuda:1".
std::shared_ptr<Device> gpu_running(std::string ptx, const std::string& name);

/// The host's code for one thread of each gpu.func. It uses the module up.
std::string emulation_of(mlir::ModuleOp module);
std::shared_ptr<Device> emulator_running(const std::string& object);

}  // namespace plait::compiler::cuda
