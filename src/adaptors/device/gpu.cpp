#include "adaptors/device/gpu.h"

#include <algorithm>
#include <atomic>
#include <future>

#include "base/arithmetic.h"
#include "comm/plugins/entries.h"
#include "kernel_text.h"

namespace plait::comm {
namespace {

constexpr unsigned kAtLeast = 0;
constexpr std::chrono::seconds kTimeToLaunch(1);

}  // namespace

Gpu::~Gpu() {
  guarded([&] {
    for (const auto& [function, memory] : word_memory_) {
      select();
      give_back(function, memory);
    }
    for (const auto& [text, module] : modules_) {
      select();
      settle_debts();  // That waits for kernels whose hold was released, but which have yet to run.
      driver_->call("ModuleUnload", module);
    }
  });
}

void Gpu::load_kernels() {
  if (const plait_failure_t failure = guarded([&] { load_module(); })) {
    notify(vendor_.name, concat("Reductions on ", vendor_.name, ':', index_,
                                " will be staged through the host. ", failure));
  }
}

// Streams of one priority share a few queues of the hardware, where a held one would stop the rest.
void Gpu::create_stream(void** stream) {
  if (!runtime_.has("StreamCreateWithPriority")) {
    Accelerator::create_stream(stream);
    return;
  }
  int least = 0;
  int greatest = 0;
  runtime_.call("DeviceGetStreamPriorityRange", &least, &greatest);
  runtime_.call("StreamCreateWithPriority", stream, kNonBlocking, greatest);
}

bool Gpu::can_reduce(plait_type_t type, int reduction) const {
  return kernel_ != nullptr && formula_for(type, reduction);
}

void Gpu::reduce(void* stream, const plait_reduce_t* work) {
  kernel_ != nullptr ? start(kernel_, stream, Launch(*work)) : Accelerator::reduce(stream, work);
}

// A word only grows, so it can serve again before the stream has seen it.
void* Gpu::close_gate(void* stream) {
  const auto wait_for_next = [&] {
    if (idle_words_.empty()) {
      add_words();
    }
    const auto [on_host, on_device] = idle_words_.back();
    waiting_kernel_ != nullptr ? start_waiting(stream, on_device, *on_host + 1)
                               : wait_for(stream, on_device, *on_host + 1);
  };
  if (!has_words_) {
    has_words_ = driver_ && guarded(wait_for_next) == nullptr;
  } else if (*has_words_) {
    wait_for_next();
  }
  if (!*has_words_) {
    return Accelerator::close_gate(stream);
  }
  auto word = std::make_unique<Word>(idle_words_.back());
  idle_words_.pop_back();
  return word.release();
}

void Gpu::open_gate(void* gate) {
  if (!*has_words_) {
    Accelerator::open_gate(gate);
    return;
  }
  const std::unique_ptr<Word> word(static_cast<Word*>(gate));
  std::atomic_ref(*word->on_host).store(*word->on_host + 1);
  idle_words_.push_back(*word);
}

void Gpu::add_mapped_words(unsigned flags) {
  constexpr size_t kWords = 512;
  Word first = {};
  runtime_.call("HostAlloc", &first.on_host, kWords * sizeof(uint64_t), flags);
  word_memory_.emplace_back("FreeHost", first.on_host);
  runtime_.call("HostGetDevicePointer", &first.on_device, first.on_host, 0U);
  for (size_t i = 0; i < kWords; ++i) {
    first.on_host[i] = 0;
    idle_words_.push_back({first.on_host + i, first.on_device + i});
  }
}

// Loading code waits for every stream, and a runtime may put it off until the first launch.
void Gpu::load_module() {
  void* const module = module_of(concat(kKernelText, kWaitText));
  void* kernel = nullptr;
  driver_->call("ModuleGetFunction", &kernel, module, kKernelName);
  const auto stream = scoped(&Accelerator::create_stream, "StreamDestroy");
  start(kernel, stream.get(), Launch());
  runtime_.call("StreamSynchronize", stream.get());
  if (!has_watchdog()) {
    driver_->call("ModuleGetFunction", &waiting_kernel_, module, "plait_wait");
    if (launch_blocks(stream.get())) {
      waiting_kernel_ = nullptr;
      idle_words_.clear();
    }
  }
  kernel_ = kernel;
}

// Under CUDA_LAUNCH_BLOCKING or a profiler, a launch returns only once its kernel has ended.
bool Gpu::launch_blocks(void* stream) {
  add_words();
  const Word word = idle_words_.back();
  std::promise<void> returned;
  auto is_late = std::async(std::launch::async, [word, launched = returned.get_future()] {
    const auto status = launched.wait_for(kTimeToLaunch);
    std::atomic_ref(*word.on_host).store(1);
    return status == std::future_status::timeout;
  });
  start_waiting(stream, word.on_device, 1);
  returned.set_value();
  return is_late.get();
}

void Gpu::load_kernel(const char* source, const char* name, void** kernel) {
  void* const module = module_of(source);
  driver_->call("ModuleGetFunction", kernel, module, name);
}

void* Gpu::module_of(const std::string& text) {
  require(driver_.has_value(), "device", "Cannot load ", vendor_.driver.stem,
          ". Put it on LD_LIBRARY_PATH.");
  const std::scoped_lock lock(loading_);
  if (!modules_.contains(text)) {
    void* module = nullptr;
    driver_->call("ModuleLoadData", &module, compile(text).c_str());
    modules_[text] = module;
  }
  return modules_[text];
}

std::string Gpu::compile(const std::string& text) {
  const VendorLibrary compiler(vendor_.compiler, runtime_, "CreateProgram");
  const std::vector<std::string> options = compiler_options();
  std::vector<const char*> words(options.size());
  std::ranges::transform(options, words.begin(), &std::string::c_str);
  void* program = nullptr;
  compiler.call("CreateProgram", &program, text.c_str(), "plait_reduce.cu", 0, nullptr, nullptr);
  const std::shared_ptr<void> owner(
      &program, [&](void** made) { compiler.result_of("DestroyProgram", made); });
  const auto fetch = [&](const std::string& function) {
    size_t size = 0;
    compiler.call(function + "Size", program, &size);
    std::string bytes(size, '\0');
    compiler.call(function, program, bytes.data());
    return bytes;
  };
  const int count = static_cast<int>(words.size());
  if (compiler.result_of("CompileProgram", program, count, words.data()) != 0) {
    fail("device", "The kernel does not compile: ", fetch("GetProgramLog").c_str());
  }
  return fetch("GetCode");
}

void Gpu::start(void* kernel, void* stream, Launch launch) {
  constexpr unsigned kBlock = 256;
  constexpr size_t kMostThreads = size_t{1} << 31;
  const size_t count = std::max<size_t>(launch.formula.count, 1);
  launch.formula.run = ceil_div(count, kMostThreads);
  const auto blocks = static_cast<unsigned>(ceil_div(count, launch.formula.run * kBlock));
  std::array<void*, kBuffers + 1> arguments = {};
  for (int i = 0; i < kBuffers; ++i) {
    arguments.at(i) = static_cast<void*>(&launch.buffers.at(i));
  }
  arguments.back() = &launch.formula;
  this->launch(stream, kernel, blocks, kBlock, arguments.data());
}

void Gpu::launch(void* stream, void* kernel, int blocks, int threads, void** arguments) {
  driver_->call("LaunchKernel", kernel, static_cast<unsigned>(blocks), 1U, 1U,
                static_cast<unsigned>(threads), 1U, 1U, 0U, stream, arguments, nullptr);
}

void Gpu::start_waiting(void* stream, uint64_t* word, uint64_t value) {
  std::array<void*, 2> arguments = {static_cast<void*>(&word), &value};
  launch(stream, waiting_kernel_, 1, 1, arguments.data());
}

// Loading a kernel at its first launch waits for held streams, and may stop Plait's own launches.
void Cuda::open(plait_device_info_t& info) {
  Accelerator::open(info);
  constexpr int kLazy = 2;
  int mode = 0;
  if (driver_ && driver_->has("ModuleGetLoadingMode")) {
    driver_->call("ModuleGetLoadingMode", &mode);
  }
  info.shuns_holds = mode == kLazy ? 1 : 0;
}

// Code for this very device, which a driver older than the compiler loads too.
std::vector<std::string> Cuda::compiler_options() {
  constexpr int kMajorCapability = 75;
  int major = 0;
  int minor = 0;
  driver_->call("DeviceGetAttribute", &major, kMajorCapability, ordinal_);
  driver_->call("DeviceGetAttribute", &minor, kMajorCapability + 1, ordinal_);
  return {concat("--gpu-architecture=sm_", major, minor), "--fmad=false", "-std=c++17"};
}

// As on a GPU that drives a display.
bool Cuda::has_watchdog() {
  constexpr int kKernelTimeout = 17;
  int has = 0;
  driver_->call("DeviceGetAttribute", &has, kKernelTimeout, ordinal_);
  return has != 0;
}

void Cuda::wait_for(void* stream, uint64_t* word, uint64_t value) {
  driver_->call("StreamWaitValue64", stream, word, value, kAtLeast);
}

void Hip::allocate_coherent(size_t bytes, void** memory) {
  constexpr unsigned kFineGrained = 1;
  give_back({}, nullptr);
  runtime_.call("ExtMallocWithFlags", memory, bytes, kFineGrained);
}

// hiprtc compiles for the current device.
std::vector<std::string> Hip::compiler_options() {
  return {"-O3", "-ffp-contract=off", "-std=c++17"};
}

// A kernel needs memory that the device does not cache, and a stream one of the runtime's signals.
void Hip::add_words() {
  constexpr unsigned kCoherent = 0x40000000;
  if (waiting_kernel_ != nullptr) {
    add_mapped_words(kMapped | kCoherent);
    return;
  }
  constexpr unsigned kSignalMemory = 2;
  uint64_t* word = nullptr;
  runtime_.call("ExtMallocWithFlags", &word, sizeof *word, kSignalMemory);
  word_memory_.emplace_back("Free", word);
  *word = 0;
  idle_words_.push_back({word, word});
}

void Hip::wait_for(void* stream, uint64_t* word, uint64_t value) {
  driver_->call("StreamWaitValue64", stream, word, value, kAtLeast, ~uint64_t{0});
}

}  // namespace plait::comm
