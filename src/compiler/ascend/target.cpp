// The target "ascend". With the device "cpu", threads take the place of vector cores.
#include "compiler/target.h"

#include <fstream>

#include "base/arithmetic.h"
#include "base/error.h"
#include "compiler/ascend/cann.h"
#include "compiler/ascend/tile.h"
#include "compiler/cpu/jit.h"
#include "compiler/passes.h"

namespace plait::compiler::ascend {
namespace {

/// The arguments of tile.h, but for the number of the core.
struct Call {
  std::vector<int64_t> buffers, indices, scratch;
};

using Launcher = std::function<void(const Call& call, Host& host)>;

Launcher on_threads(const std::shared_ptr<const Code>& code, const std::string& name) {
  return [code, function = code->find(name)](const Call& call, Host& host) {
    host.in_parallel(call.indices.back(), [&](int64_t core) {
      std::vector<int64_t> words = call.buffers;
      llvm::append_range(words, call.indices);
      words.push_back(core);
      llvm::append_range(words, call.scratch);
      function(words.data());
    });
  };
}

Launcher on_device(const std::string& binary, const std::string& name) {
  return [function = std::make_shared<DeviceFunction>(name, binary)](const Call& call, Host& host) {
    std::vector<int64_t> words;
    // A descriptor has two addresses, an offset, a size that nothing reads, and a stride.
    const auto describe = [&](int64_t at) { words.insert(words.end(), {at, at, 0, 0, 1}); };
    std::ranges::for_each(call.buffers, describe);
    llvm::append_range(words, call.indices);
    std::ranges::for_each(call.scratch, describe);
    function->launch(call.indices.back(), words, host.stream());
  };
}

Sizes sizes_named(mlir::Operation* op, llvm::StringRef name) {
  return op->getAttrOfType<SizesAttr>(name).getSizes();
}

struct TiledKernel final : Kernel {
  struct Stage {
    Sizes extents, steps;
    Launcher launch;
  };

  void run(std::span<void* const> buffers, std::span<const int64_t> symbols,
           Host& host) const override {
    const auto cores_for = [&](const Stage& stage) {
      int64_t tasks = 1;
      for (const auto [extent, step] : llvm::zip(stage.extents, stage.steps)) {
        tasks *= ceil_div(extent.at(symbols), step.at(symbols));
      }
      return std::clamp<int64_t>(tasks, 1, cores);
    };
    const int64_t copies = cores_for(stages.front());
    Call call{{}, {symbols.begin(), symbols.end()}, {}};
    call.indices.insert(call.indices.end(), {copies, 0});
    for (void* buffer : buffers) {
      call.buffers.push_back(reinterpret_cast<int64_t>(buffer));
    }
    for (const Size& bytes : scratch) {
      call.scratch.push_back(reinterpret_cast<int64_t>(host.workspace(copies * bytes.at(symbols))));
    }
    for (const Stage& stage : stages) {
      call.indices.back() = cores_for(stage);
      stage.launch(call, host);
    }
  }

  int64_t cores = 1;
  Sizes scratch;
  std::vector<Stage> stages;
};

class AscendTarget final : public Target {
 public:
  explicit AscendTarget(Options options) : options_(std::move(options)) {}

  std::vector<std::string> schedule(mlir::ModuleOp /*module*/) const override {
    return {"plait-tile-for-ascend", "cse"};
  }

  std::string processor() const override {
    return is_emulated() ? host_processor() : compiler_stamp() + ' ' + chip();
  }

  /// For a device, each function's binary after a line that has its length.
  std::string build(mlir::ModuleOp module) const override {
    std::string code;
    for (auto function : kernels_of(module).getOps<mlir::func::FuncOp>()) {
      if (!options_.dump_folder.empty()) {
        dump(function);
      }
      if (!is_emulated()) {
        const std::string binary = binary_of(hivm_text_of(function), chip());
        code += std::to_string(binary.size()) + '\n' + binary;
      }
    }
    if (!is_emulated()) {
      return code;
    }
    run_passes(module, "plait-approximate");
    return object_of(kernels_of(module));
  }

  std::vector<std::shared_ptr<const Kernel>> load(mlir::ModuleOp module,
                                                  const std::string& code) const override {
    const auto object = is_emulated() ? std::make_shared<const Code>(code) : nullptr;
    llvm::StringRef rest = code;
    const auto next_binary = [&] {
      size_t length = 0;
      rest.consumeInteger(10, length);
      return std::exchange(rest, rest.substr(1 + length)).substr(1, length).str();
    };
    std::vector<std::shared_ptr<const Kernel>> kernels;
    for (const mlir::func::FuncOp first : each_kernel(module)) {
      const auto kernel = std::make_shared<TiledKernel>();
      kernel->cores = is_emulated() ? kMostCores : vector_cores();
      kernel->scratch = sizes_named(first, kScratch);
      for (mlir::func::FuncOp function : functions_of(first)) {
        const std::string name = function.getName().str();
        kernel->stages.push_back(
            {sizes_named(function, kExtents), sizes_named(function, kSteps),
             is_emulated() ? on_threads(object, name) : on_device(next_binary(), name)});
      }
      kernels.push_back(kernel);
    }
    return kernels;
  }

 private:
  /// The CPU also runs what vector cores cannot, so that is no error yet.
  void dump(mlir::func::FuncOp function) const {
    std::ofstream file(options_.dump_folder + '/' + function.getName().str() + ".hivm.mlir");
    try {
      file << hivm_text_of(function);
    } catch (const Error& error) {
      file << "// " << error.what() << '\n';
    }
  }
  bool is_emulated() const { return options_.device == "cpu"; }
  std::string chip() const { return options_.processor.empty() ? chip_name() : options_.processor; }

  Options options_;
};

const RegisteredTarget kAscendTarget("ascend", [](const Options& options) {
  return std::unique_ptr<Target>(std::make_unique<AscendTarget>(options));
});

}  // namespace
}  // namespace plait::compiler::ascend
