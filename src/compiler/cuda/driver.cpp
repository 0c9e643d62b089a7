// Runs PTX through CUDA's driver, which is called by name so that Plait builds without its headers.
#include <array>
#include <mutex>

#include "base/error.h"
#include "base/shared_object.h"
#include "compiler/cuda/device.h"

namespace plait::compiler::cuda {
namespace {

using Handle = void*;

/// The types of the arguments given to a function are taken for those of its parameters.
class Driver {
 public:
  static const Driver& get() {
    static const Driver driver;
    return driver;
  }

  template <class... Arguments>
  int status_of(const char* function, Arguments... arguments) const {
    return reinterpret_cast<int (*)(Arguments...)>(library_.get(function))(arguments...);
  }
  template <class... Arguments>
  void call(const char* function, Arguments... arguments) const {
    check(function, status_of(function, arguments...));
  }
  void check(std::string_view what, int status, std::string_view remedy = {}) const {
    if (status != 0) {
      const char *name = nullptr, *text = nullptr;
      status_of("cuGetErrorName", status, &name);
      status_of("cuGetErrorString", status, &text);
      fail("compile", what, " failed with ", name ? name : "an unknown error", " (", status,
           "): ", text ? text : "no reason given", ".", remedy);
    }
  }

  // These two run at every launch, so they are looked up once.
  int (*current_context)(Handle*) = nullptr;
  int (*launch)(Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                Handle, void**, void**) = nullptr;

 private:
  Driver() : library_({"libcuda.so.1"}, "Install NVIDIA's driver.") {
    library_.bind(current_context, "cuCtxGetCurrent");
    library_.bind(launch, "cuLaunchKernel");
    call("cuInit", 0U);
  }

  SharedObject library_;
};

/// Its modules stay loaded, because a stream or a captured graph may still name their functions.
class Gpu final : public Device {
 public:
  Gpu(std::string ptx, int ordinal) : ptx_(std::move(ptx)), ordinal_(ordinal) {}

  int64_t resident_blocks(const Function& function) override { return find(function).resident; }

  void launch(const Function& function, int64_t blocks, std::vector<int64_t> arguments,
              Host& host) override {
    std::vector<void*> addresses;
    addresses.reserve(arguments.size());
    for (int64_t& argument : arguments) {
      addresses.push_back(&argument);
    }
    const Driver& driver = Driver::get();
    const int status = driver.launch(find(function).handle, blocks, 1, 1, function.threads, 1, 1, 0,
                                     host.stream(), addresses.data(), nullptr);
    if (status != 0) {
      driver.check(concat("Launching ", function.name, " on ", blocks, " blocks"), status,
                   " An earlier kernel may be the cause: CUDA_LAUNCH_BLOCKING=1 finds it.");
    }
  }

 private:
  struct Loaded {
    Handle handle = nullptr;
    int64_t resident = 0;
  };
  struct Module {
    Handle handle = nullptr;
    std::map<std::string, Loaded> functions;
  };

  /// A thread that has not used CUDA's runtime yet, such as one of autograd's, has no context.
  Handle context(const Driver& driver) const {
    Handle context = nullptr;
    driver.check("cuCtxGetCurrent", driver.current_context(&context));
    if (context == nullptr) {
      int device = 0;
      driver.call("cuDeviceGet", &device, ordinal_);
      driver.call("cuDevicePrimaryCtxRetain", &context, device);
      driver.call("cuCtxSetCurrent", context);
    }
    return context;
  }

  Handle load_module(const Driver& driver) const {
    constexpr int kErrorLog = 5, kErrorLogBytes = 6;  // Of CUjit_option.
    std::array<char, 2048> log{};
    std::array options{kErrorLog, kErrorLogBytes};
    std::array<uintptr_t, 2> values{reinterpret_cast<uintptr_t>(log.data()), log.size() - 1};
    Handle module = nullptr;
    const int status = driver.status_of("cuModuleLoadDataEx", &module, ptx_.c_str(), 2U,
                                        options.data(), values.data());
    driver.check(
        "Loading the kernels' PTX", status,
        concat(log[0] ? " " : "", log.data(), " Update NVIDIA's driver, or do not compile."));
    return module;
  }

  Loaded find(const Function& function) {
    const Driver& driver = Driver::get();
    const std::scoped_lock lock(mutex_);
    Module& module = modules_[context(driver)];
    if (module.handle == nullptr) {
      module.handle = load_module(driver);
    }
    Loaded& loaded = module.functions[function.name];
    if (loaded.resident == 0) {
      constexpr int kMultiprocessors = 16;  // Of CUdevice_attribute.
      int device = 0, multiprocessors = 0, each = 0;
      driver.call("cuModuleGetFunction", &loaded.handle, module.handle, function.name.c_str());
      driver.call("cuCtxGetDevice", &device);
      driver.call("cuDeviceGetAttribute", &multiprocessors, kMultiprocessors, device);
      driver.call("cuOccupancyMaxActiveBlocksPerMultiprocessor", &each, loaded.handle,
                  function.threads, size_t{0});
      loaded.resident = std::max(multiprocessors * each, 1);
    }
    return loaded;
  }

  const std::string ptx_;
  const int ordinal_;
  std::mutex mutex_;
  std::map<Handle, Module> modules_;  ///< By context.
};

}  // namespace

std::shared_ptr<Device> gpu_running(std::string ptx, const std::string& name) {
  int ordinal = 0;
  llvm::StringRef(name).split(':').second.getAsInteger(10, ordinal);
  return std::make_shared<Gpu>(std::move(ptx), ordinal);
}

}  // namespace plait::compiler::cuda
