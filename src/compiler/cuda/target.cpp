#include "compiler/target.h"

#include <mlir/Dialect/GPU/IR/GPUDialect.h>

#include <algorithm>
#include <fstream>

#include "compiler/cpu/jit.h"
#include "compiler/cuda/device.h"

namespace plait::compiler::cuda {
namespace {

/// A gpu.func, by the attributes in device.h.
struct Grid {
  explicit Grid(mlir::gpu::GPUFuncOp op)
      : function{op.getName().str(), op.getKnownBlockSize()->front(), {}},
        teams(op->getAttrOfType<mlir::IntegerAttr>(kTeams).getInt()),
        rows(product_of(op->getAttrOfType<SizesAttr>(kRows).getSizes())),
        workspace(op->getAttrOfType<SizesAttr>(kWorkspace).getSizes()),
        buffers(op->getAttrOfType<mlir::DenseI32ArrayAttr>(kBuffers).asArrayRef()) {
    if (op->hasAttr(kGrain)) {
      grain = op->getAttrOfType<mlir::IntegerAttr>(kGrain).getInt();
      work = op->getAttrOfType<SizesAttr>(kWork).getSizes().front();
    }
    for (const mlir::Value memory : op.getWorkgroupAttributions()) {
      const auto type = cast<mlir::MemRefType>(memory.getType());
      function.shared_bytes.push_back(type.getNumElements() * type.getElementTypeBitWidth() / 8);
    }
  }

  Function function;
  int64_t teams, grain = 0;
  Size rows, work;
  Sizes workspace;
  std::vector<int32_t> buffers;
};

class GpuKernel final : public Kernel {
 public:
  GpuKernel(std::shared_ptr<Device> device, std::vector<Grid> grids, size_t symbols)
      : device_(std::move(device)), grids_(std::move(grids)), symbols_(symbols) {}

  void run(std::span<void* const> buffers, std::span<const int64_t> symbols,
           Host& host) const override {
    constexpr int64_t kAlignment = 128;
    std::vector<int64_t> sizes(symbols.begin(), symbols.begin() + symbols_);
    sizes.resize(symbols_ + 2, 1);
    int64_t &copies = sizes[symbols_], &blocks = sizes.back();

    // The workspace is asked for once, so every launch is sized before the first starts.
    std::vector<std::pair<int64_t, int64_t>> shapes;
    std::vector<int64_t> offsets;
    int64_t bytes = 0;
    for (const Grid& grid : grids_) {
      const int64_t resident = device_->resident_blocks(grid.function);
      int64_t rows = grid.rows.at(sizes);
      if (grid.grain != 0) {
        const int64_t useful = (grid.work.at(sizes) + grid.grain - 1) / grid.grain;
        copies = std::max<int64_t>(
            std::min(resident * grid.teams / std::max<int64_t>(rows, 1), useful), 1);
        rows *= copies;
      }
      blocks = std::min((rows + grid.teams - 1) / grid.teams, resident);
      shapes.emplace_back(copies, blocks);
      for (const Size& size : grid.workspace) {
        offsets.push_back(bytes);
        bytes += (size.at(sizes) + kAlignment - 1) / kAlignment * kAlignment;
      }
    }
    const auto workspace = reinterpret_cast<int64_t>(bytes > 0 ? host.workspace(bytes) : nullptr);

    for (const auto [grid, shape] : llvm::zip(grids_, shapes)) {
      std::tie(copies, blocks) = shape;
      std::vector<int64_t> arguments;
      arguments.reserve(grid.buffers.size() + sizes.size());
      for (const size_t buffer : grid.buffers) {
        arguments.push_back(buffer < buffers.size() ? reinterpret_cast<int64_t>(buffers[buffer])
                                                    : workspace + offsets[buffer - buffers.size()]);
      }
      arguments.insert(arguments.end(), sizes.begin(), sizes.end() - 1);
      if (blocks > 0) {
        device_->launch(grid.function, blocks, std::move(arguments), host);
      }
    }
  }

 private:
  std::shared_ptr<Device> device_;
  std::vector<Grid> grids_;
  size_t symbols_;
};

class CudaTarget final : public Target {
 public:
  explicit CudaTarget(Options options) : options_(std::move(options)) {
    if (options_.processor.empty() && is_emulated()) {
      options_.processor = "sm_90";
    }
  }

  std::vector<std::string> schedule(mlir::ModuleOp) const override {
    return {"plait-map-to-threads", "canonicalize", "cse"};
  }

  std::string processor() const override {
    return is_emulated() ? host_processor() : options_.processor;
  }

  std::string build(mlir::ModuleOp module) const override {
    std::string ptx;
    if (!is_emulated() || !options_.dump_folder.empty()) {
      ptx = ptx_of(module, options_.processor);
    }
    if (!options_.dump_folder.empty()) {
      std::ofstream(options_.dump_folder + "/kernels.ptx") << ptx;
    }
    return is_emulated() ? emulation_of(module) : ptx;
  }

  std::vector<std::shared_ptr<const Kernel>> load(mlir::ModuleOp module,
                                                  const std::string& code) const override {
    const auto device = is_emulated() ? emulator_running(code) : gpu_running(code, options_.device);
    std::vector<std::shared_ptr<const Kernel>> kernels;
    for (const mlir::func::FuncOp kernel : each_kernel(module)) {
      auto functions = kernels_of(module).lookupSymbol<mlir::gpu::GPUModuleOp>(kDeviceModule);
      std::vector<Grid> grids;
      for (const mlir::Attribute name : kernel->getAttrOfType<mlir::ArrayAttr>(kLaunches)) {
        grids.emplace_back(
            functions.lookupSymbol<mlir::gpu::GPUFuncOp>(cast<mlir::StringAttr>(name)));
      }
      kernels.push_back(std::make_shared<GpuKernel>(device, grids, hints_of(module).size()));
    }
    return kernels;
  }

 private:
  bool is_emulated() const { return options_.device == "cpu"; }

  Options options_;
};

const RegisteredTarget kCuda("cuda", [](const Options& options) -> std::unique_ptr<Target> {
  return std::make_unique<CudaTarget>(options);
});

}  // namespace
}  // namespace plait::compiler::cuda
