#include "nccl/runtime.h"

#include <dlfcn.h>

#include "adaptors/device/vendor_library.h"
#include "base/settings.h"
#include "nccl/boundary.h"

namespace plait::nccl {
namespace {

using comm::VendorLibrary;

/// A program with a runtime linked into it has loaded the driver, whose memory is not the host's.
bool driver_has_gpus() {
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  void* const count = driver != nullptr ? dlsym(driver, "cuDeviceGetCount") : nullptr;
  int gpus = 0;
  return count != nullptr && reinterpret_cast<int (*)(int*)>(count)(&gpus) == 0 && gpus > 0;
}

const VendorLibrary* load_cuda() {
  static constexpr comm::LibraryNames kNames = {
      "libcudart", "cuda", {".so", ".so.13", ".so.12", ".so.11.0"}};
  try {
    auto loaded = std::make_unique<VendorLibrary>(kNames, "the CUDA runtime");
    int gpus = 0;
    loaded->call("GetDeviceCount", &gpus);
    return gpus > 0 ? loaded.release() : nullptr;
  } catch (const Error& error) {
    if (driver_has_gpus() || text_setting("PLAIT_DEVICE_RUNTIME")) {
      refuse(kCudaError, error.message());
    }
    return nullptr;
  }
}

/// Null without a GPU.
const VendorLibrary* cuda() {
  static const VendorLibrary* const runtime = load_cuda();
  return runtime;
}

template <class... Arguments>
void call_cuda(std::string_view function, Arguments... arguments) {
  try {
    cuda()->call(function, arguments...);
  } catch (const Error& error) {
    refuse(kCudaError, error.message());
  }
}

}  // namespace

int current_gpu() {
  int index = kNoGpu;
  if (cuda() != nullptr) {
    call_cuda("GetDevice", &index);
  }
  return index;
}

plait_device_t open_gpu(int index) {
  static auto& open = *new std::map<int, plait_device_t>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (open[index] == nullptr) {
    check(plait_device_open(&open[index], "cuda", index));
  }
  return open[index];
}

bool is_on_gpu(const void* memory) {
  constexpr int kDevice = 2;
  constexpr int kManaged = 3;
  struct {
    int type;
    uint64_t rest[31];  ///< Far more than any release fills.
  } attributes = {};
  if (cuda()->result_of("PointerGetAttributes", &attributes, memory) != 0) {
    cuda()->forget_error();  // Before CUDA 11, this is the answer for plain host memory.
  }
  return attributes.type == kDevice || attributes.type == kManaged;
}

bool is_captured(void* stream) {
  int status = 0;
  call_cuda("StreamIsCapturing", stream, &status);
  return status != 0;
}

void wait_for_event(void* stream, void* event) { call_cuda("StreamWaitEvent", stream, event, 0U); }

KeptGpu::~KeptGpu() {
  answer("nccl", [&] {
    if (current_gpu() != index_) {
      call_cuda("SetDevice", index_);
    }
  });
}

}  // namespace plait::nccl
