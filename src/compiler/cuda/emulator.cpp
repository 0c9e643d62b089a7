// Runs mapped kernels on the CPU, to check the mapping without a GPU.
//
// Every thread is a coroutine. A warp runs alone until it reaches a barrier, and a lane until it
// reaches a shuffle, in an order that turns round from block to block. Shared memory starts as NaN.
// So a missing barrier gives wrong values, and one that some threads skip gives an error.
#include <mlir/Dialect/GPU/IR/GPUDialect.h>
#include <ucontext.h>

#include "base/error.h"
#include "compiler/cpu/jit.h"
#include "compiler/cuda/device.h"
#include "compiler/cuda/plan.h"
#include "compiler/passes.h"

namespace plait::compiler::cuda {
namespace {

class EmulatedBlock {
 public:
  EmulatedBlock(const Function& function, Code::Function* entry, std::vector<int64_t> arguments)
      : function_(function),
        entry_(entry),
        words_(std::move(arguments)),
        threads_(function.threads),
        stacks_(std::make_unique_for_overwrite<char[]>(function.threads * kStackBytes)) {
    for (const size_t bytes : function.shared_bytes) {
      words_.push_back(reinterpret_cast<int64_t>(shared_.emplace_back(bytes).data()));
    }
  }

  void run(int64_t block, int64_t blocks) {
    current = this;
    block_ = block;
    blocks_ = blocks;
    for (auto& memory : shared_) {
      std::ranges::fill(memory, 0xFF);
    }
    for (size_t at = 0; at < threads_.size(); ++at) {
      ucontext_t& context = threads_[at].context;
      getcontext(&context);
      context.uc_stack.ss_sp = &stacks_[at * kStackBytes];
      context.uc_stack.ss_size = kStackBytes;
      context.uc_link = &scheduler_;
      makecontext(&context, start, 0);
    }
    do {
      const int64_t warps = function_.threads / kWarp;
      for (int64_t turn = 0; turn < warps; ++turn) {
        run_warp(in_order(turn, warps) * kWarp);
      }
      check_together(threads_);
    } while (threads_.front().site != kEnd);
  }

 private:
  static constexpr size_t kStackBytes = 64 << 10;
  static constexpr int64_t kEnd = -1;

  struct Thread {
    ucontext_t context;
    /// The barrier or shuffle at which it waits. A barrier has no mask.
    int64_t site, mask;
    int64_t offered, received;
  };

  static void start() {
    EmulatedBlock& self = *current;
    std::vector<int64_t> words = self.words_;
    words.insert(words.end(),
                 {self.running_, self.block_, self.blocks_, reinterpret_cast<int64_t>(&wait)});
    self.entry_(words.data());
    self.threads_[self.running_].site = kEnd;
    self.threads_[self.running_].mask = 0;
  }

  static int64_t wait(int64_t site, int64_t mask, int64_t value) {
    Thread& thread = current->threads_[current->running_];
    thread.site = site;
    thread.mask = mask;
    thread.offered = value;
    swapcontext(&thread.context, &current->scheduler_);
    return thread.received;
  }

  int64_t in_order(int64_t turn, int64_t count) const {
    return block_ % 2 == 0 ? count - 1 - turn : turn;
  }

  void run_warp(int64_t first) {
    const std::span<Thread> warp(&threads_[first], kWarp);
    do {
      for (int64_t turn = 0; turn < kWarp; ++turn) {
        running_ = first + in_order(turn, kWarp);
        swapcontext(&scheduler_, &threads_[running_].context);
      }
      check_together(warp);
      for (int64_t lane = 0; lane < kWarp; ++lane) {
        warp[lane].received = warp[lane ^ warp[lane].mask].offered;
      }
    } while (warp.front().mask != 0);
  }

  void check_together(std::span<const Thread> threads) const {
    if (!llvm::all_equal(llvm::map_range(threads, [](const Thread& each) { return each.site; }))) {
      fail("compile", "The threads of block ", block_, " of ", function_.name,
           " wait at different barriers. Please report it.");
    }
  }

  static inline thread_local EmulatedBlock* current = nullptr;

  const Function& function_;
  Code::Function* entry_;
  std::vector<int64_t> words_;
  std::vector<std::vector<uint8_t>> shared_;
  std::vector<Thread> threads_;
  std::unique_ptr<char[]> stacks_;
  ucontext_t scheduler_{};
  int64_t running_ = 0, block_ = 0, blocks_ = 0;
};

class Emulator final : public Device {
 public:
  explicit Emulator(const std::string& object) : code_(object) {}

  /// So few that small tensors give each block several rows.
  int64_t resident_blocks(const Function&) override { return 3; }

  void launch(const Function& function, int64_t blocks, std::vector<int64_t> arguments,
              Host&) override {
    EmulatedBlock block(function, code_.find(function.name), std::move(arguments));
    for (int64_t number = 0; number < blocks; ++number) {
      block.run(number, blocks);
    }
  }

 private:
  Code code_;
};

/// A function of the same arguments, then the shared memory, the thread, the block, the number of
/// blocks, and the address of EmulatedBlock::wait.
void make_thread_function(mlir::gpu::GPUFuncOp kernel, mlir::ImplicitLocOpBuilder b) {
  namespace arith = mlir::arith;
  namespace gpu = mlir::gpu;
  mlir::Block& body = kernel.front();
  for (mlir::Value memory : kernel.getWorkgroupAttributions()) {
    memory.setType(mlir::MemRefType::get({mlir::ShapedType::kDynamic}, element_of(memory)));
  }
  const auto add = [&] { return body.addArgument(b.getIndexType(), b.getLoc()); };
  const mlir::Value thread = add(), block = add(), blocks = add();
  const mlir::Type word = b.getI64Type();
  const mlir::Value waiter =
      body.addArgument(b.getFunctionType({word, word, word}, {word}), b.getLoc());
  auto function = mlir::func::FuncOp::create(b, kernel.getName(),
                                             b.getFunctionType(body.getArgumentTypes(), {}));
  function.getBody().takeBody(kernel.getBody());

  int64_t sites = 0;
  const auto number = [&](int64_t value) -> mlir::Value {
    return arith::ConstantIntOp::create(b, value, 64);
  };
  const auto wait = [&](mlir::Value mask, mlir::Value value) {
    return mlir::func::CallIndirectOp::create(b, waiter,
                                              mlir::ValueRange{number(sites++), mask, value})
        .getResult(0);
  };
  function.walk([&](mlir::Operation* op) {
    if (!isa<gpu::GPUDialect>(op->getDialect())) {
      return;
    }
    b.setInsertionPoint(op);
    if (auto shuffle = dyn_cast<gpu::ShuffleOp>(op)) {
      const mlir::Type type = shuffle.getValue().getType();
      const mlir::Type bits = b.getIntegerType(type.getIntOrFloatBitWidth());
      mlir::Value value = b.createOrFold<arith::BitcastOp>(bits, shuffle.getValue());
      value = bits == word ? value : arith::ExtUIOp::create(b, word, value);
      value = wait(arith::ExtUIOp::create(b, word, shuffle.getOffset()), value);
      value = bits == word ? value : arith::TruncIOp::create(b, bits, value);
      shuffle.getShuffleResult().replaceAllUsesWith(b.createOrFold<arith::BitcastOp>(type, value));
    } else if (isa<gpu::BarrierOp>(op)) {
      wait(number(0), number(0));
    } else if (isa<gpu::ReturnOp>(op)) {
      mlir::func::ReturnOp::create(b);
    } else {
      op->getResult(0).replaceAllUsesWith(isa<gpu::ThreadIdOp>(op)  ? thread
                                          : isa<gpu::BlockIdOp>(op) ? block
                                                                    : blocks);
    }
    op->erase();
  });
}

}  // namespace

std::string emulation_of(mlir::ModuleOp module) {
  mlir::ModuleOp kernels = kernels_of(module);
  auto device = kernels.lookupSymbol<mlir::gpu::GPUModuleOp>(kDeviceModule);
  for (mlir::func::FuncOp kernel : each_kernel(module)) {
    kernel.erase();
  }
  for (const mlir::gpu::GPUFuncOp function : device.getOps<mlir::gpu::GPUFuncOp>()) {
    make_thread_function(function, {module.getLoc(), device});
  }
  device.erase();
  run_passes(module, "plait-approximate");
  return object_of(kernels);
}

std::shared_ptr<Device> emulator_running(const std::string& object) {
  return std::make_shared<Emulator>(object);
}

}  // namespace plait::compiler::cuda
