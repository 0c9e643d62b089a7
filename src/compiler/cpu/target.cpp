#include "compiler/target.h"

#include <cmath>

#include "base/arithmetic.h"
#include "compiler/cpu/jit.h"
#include "compiler/cpu/schedule.h"

namespace plait::compiler {
namespace {

constexpr int64_t kElementsPerThread = 16384;  // Fewer are not worth waking it for.
constexpr int64_t kItemsPerSum = 32;
constexpr int64_t kMostWorkspace = 8 << 20;

class CpuKernel final : public Kernel {
 public:
  CpuKernel(mlir::func::FuncOp kernel, const std::shared_ptr<const Code>& code)
      : code_(code),
        run_(code->find(kernel.getName().str())),
        finish_(code->find(kernel.getName().str() + kFinishSuffix)),
        work_(kernel->getAttrOfType<SizesAttr>(kWork).getSizes()) {}

  void run(std::span<void* const> buffers, std::span<const int64_t> symbols,
           Host& host) const override {
    const auto work = [&](int index) { return work_[index].at(symbols); };
    const int64_t items = work(0) * ceil_div(work(1), work(2)), bytes = work(4);
    const int64_t threads = std::max<int64_t>(
        1, std::min<int64_t>({work(3) / kElementsPerThread, items, host.threads()}));
    int64_t shares = threads;
    if (finish_ != nullptr) {  // Sums of short sums lose fewer bits than one long sum.
      const auto most = static_cast<int64_t>(std::sqrt(items));
      shares = round_up(
          std::max(threads, std::min({most, items / kItemsPerSum, kMostWorkspace / bytes})),
          threads);
    }
    const auto workspace =
        reinterpret_cast<int64_t>(bytes > 0 ? host.workspace(shares * bytes) : nullptr);
    const auto call = [&](Code::Function* function, int64_t begin, int64_t end, int64_t memory) {
      llvm::SmallVector<int64_t, 32> words;
      for (void* buffer : buffers) {
        words.push_back(reinterpret_cast<int64_t>(buffer));
      }
      words.append(symbols.begin(), symbols.end());
      words.append({begin, end, memory});
      function(words.data());
    };
    const auto run_shares = [&](int64_t thread) {
      for (int64_t share = thread * shares / threads; share < (thread + 1) * shares / threads;
           ++share) {
        call(run_, items * share / shares, items * (share + 1) / shares, workspace + share * bytes);
      }
    };
    if (threads == 1) {
      run_shares(0);
    } else {
      host.in_parallel(threads, run_shares);
    }
    if (finish_ != nullptr) {
      call(finish_, 0, shares, workspace);
    }
  }

 private:
  std::shared_ptr<const Code> code_;
  Code::Function* run_;
  Code::Function* finish_;
  Sizes work_;
};

class CpuTarget final : public Target {
 public:
  std::vector<std::string> schedule(mlir::ModuleOp /*module*/) const override {
    return {"plait-tile", "plait-vectorize", "plait-approximate"};
  }

  std::string processor() const override { return host_processor(); }

  std::string build(mlir::ModuleOp module) const override { return object_of(kernels_of(module)); }

  std::vector<std::shared_ptr<const Kernel>> load(mlir::ModuleOp module,
                                                  const std::string& object) const override {
    const auto code = std::make_shared<const Code>(object);
    std::vector<std::shared_ptr<const Kernel>> kernels;
    for (const mlir::func::FuncOp kernel : each_kernel(module)) {
      kernels.push_back(std::make_shared<CpuKernel>(kernel, code));
    }
    return kernels;
  }
};

const RegisteredTarget kCpuTarget("cpu", [](const Options&) -> std::unique_ptr<Target> {
  return std::make_unique<CpuTarget>();
});

}  // namespace
}  // namespace plait::compiler
