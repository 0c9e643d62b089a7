#include "adaptors/device/gpu.h"

#include <algorithm>
#include <atomic>

#include "base/arithmetic.h"
#include "comm/plugins/entries.h"
#include "kernel_text.h"

namespace plait::comm {
namespace {

constexpr unsigned kAtLeast = 0;

}  // namespace

Gpu::~Gpu() {
  guarded([&] {
    for (const auto& [function, memory] : word_memory_) {
      select();
      give_back(function, memory);
    }
    if (module_ != nullptr) {
      select();
      driver_->call("ModuleUnload", module_);
    }
  });
}

void Gpu::open(plait_device_info_t& info) {
  Accelerator::open(info);
  if (const plait_failure_t failure = guarded([&] { load_kernel(); })) {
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
    wait_for(stream, idle_words_.back(), *idle_words_.back() + 1);
  };
  if (!has_words_) {
    has_words_ = driver_ && guarded(wait_for_next) == nullptr;
  } else if (*has_words_) {
    wait_for_next();
  }
  if (!*has_words_) {
    return Accelerator::close_gate(stream);
  }
  uint64_t* const word = idle_words_.back();
  idle_words_.pop_back();
  return word;
}

void Gpu::open_gate(void* gate) {
  if (!*has_words_) {
    Accelerator::open_gate(gate);
    return;
  }
  auto* const word = static_cast<uint64_t*>(gate);
  std::atomic_ref(*word).store(*word + 1);
  idle_words_.push_back(word);
}

// Loading code waits for every stream, and a runtime may put it off until the first launch.
void Gpu::load_kernel() {
  require(driver_.has_value(), "device", "Cannot load ", vendor_.driver.stem,
          ". Put it on LD_LIBRARY_PATH.");
  driver_->call("ModuleLoadData", &module_, compile().c_str());
  void* kernel = nullptr;
  driver_->call("ModuleGetFunction", &kernel, module_, kKernelName);
  const auto stream = scoped(&Accelerator::create_stream, "StreamDestroy");
  start(kernel, stream.get(), Launch());
  runtime_.call("StreamSynchronize", stream.get());
  kernel_ = kernel;
}

std::string Gpu::compile() {
  const VendorLibrary compiler(vendor_.compiler, runtime_, "CreateProgram");
  const std::vector<std::string> options = compiler_options();
  std::vector<const char*> words(options.size());
  std::ranges::transform(options, words.begin(), &std::string::c_str);
  void* program = nullptr;
  compiler.call("CreateProgram", &program, +kKernelText, "plait_reduce.cu", 0, nullptr, nullptr);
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
  driver_->call("LaunchKernel", kernel, blocks, 1U, 1U, kBlock, 1U, 1U, 0U, stream,
                arguments.data(), nullptr);
}

// Loading a kernel at its first launch waits for held streams, and may stop Plait's own launches.
void Cuda::open(plait_device_info_t& info) {
  Gpu::open(info);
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
  return {concat("--gpu-architecture=sm_", major, minor), "--fmad=false"};
}

void Cuda::add_words() {
  constexpr size_t kWords = 512;
  constexpr unsigned kMapped = 2;
  uint64_t* words = nullptr;
  runtime_.call("HostAlloc", &words, kWords * sizeof *words, kMapped);
  word_memory_.emplace_back("FreeHost", words);
  for (size_t i = 0; i < kWords; ++i) {
    words[i] = 0;
    idle_words_.push_back(words + i);
  }
}

void Cuda::wait_for(void* stream, uint64_t* word, uint64_t value) {
  driver_->call("StreamWaitValue64", stream, word, value, kAtLeast);
}

// hiprtc compiles for the current device.
std::vector<std::string> Hip::compiler_options() { return {"-O3", "-ffp-contract=off"}; }

void Hip::add_words() {
  constexpr unsigned kSignalMemory = 2;
  uint64_t* word = nullptr;
  runtime_.call("ExtMallocWithFlags", &word, sizeof *word, kSignalMemory);
  word_memory_.emplace_back("Free", word);
  *word = 0;
  idle_words_.push_back(word);
}

void Hip::wait_for(void* stream, uint64_t* word, uint64_t value) {
  driver_->call("StreamWaitValue64", stream, word, value, kAtLeast, ~uint64_t{0});
}

}  // namespace plait::comm
