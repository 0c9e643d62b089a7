// A libcuda.so.1 that prints what it is asked, and a caller of one compiled kernel. NVIDIA's header
// checks the stand-in's signatures and constants.
#include <cuda.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <exception>

#include "compiler/program.h"

namespace {

using namespace plait::compiler;

char contexts[2];
CUcontext current = nullptr;
CUresult load_status = CUDA_SUCCESS, launch_status = CUDA_SUCCESS;

constexpr const char* kColumnSums = R"(
!x = !graph.tensor<float32, [s0, 64], [64, 1], 0, "cuda:1">
!sums = !graph.tensor<float32, [1, 64], [64, 1], 0, "cuda:1">
module attributes {graph.hints = array<i64: 5000>} {
  func.func @graph(%x: !x) -> !sums {
    %y = graph.map "mul"(%x, %x) in "float32" : (!x, !x) -> !x
    %s = graph.reduce "sum" %y : (!x) -> !sums
    return %s : !sums
  }
})";

void* address(intptr_t number) { return reinterpret_cast<void*>(number); }

struct PrintingHost : Host {
  int threads() const override { return 1; }
  void in_parallel(int64_t, const std::function<void(int64_t)>&) override {}
  void* workspace(size_t bytes) override {
    std::printf("workspace of %zu\n", bytes);
    return address(3000);
  }
  void* stream() override { return address(77); }
};

}  // namespace

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuGetErrorName(CUresult status, const char** name) {
  *name = status == CUDA_ERROR_INVALID_PTX ? "INVALID_PTX" : "ILLEGAL_ADDRESS";
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "its text";
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = reinterpret_cast<char*>(current) - contexts;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  std::printf("context of device %d\n", device);
  *context = reinterpret_cast<CUcontext>(&contexts[device]);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = 10;
  return attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? CUDA_SUCCESS
                                                               : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int threads, size_t) {
  *blocks = 2048 / threads;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count,
                            CUjit_option* options, void** values) {
  std::printf("load %.13s\n", std::strstr(static_cast<const char*>(image), ".target"));
  if (count == 2 && options[0] == CU_JIT_ERROR_LOG_BUFFER &&
      options[1] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES && load_status != CUDA_SUCCESS) {
    std::snprintf(static_cast<char*>(values[0]), reinterpret_cast<size_t>(values[1]), "Its log.");
    return load_status;
  }
  *module = static_cast<CUmodule>(const_cast<void*>(image));
  return CUDA_SUCCESS;
}

/// A function is where its name stands in the PTX.
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const std::string entry = std::string(".entry ") + name + "(";
  *function =
      reinterpret_cast<CUfunction>(std::strstr(reinterpret_cast<char*>(module), entry.c_str()));
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

/// Prints an argument for each parameter in the PTX.
CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void** arguments, void** extra) {
  if (grid_y * grid_z * block_y * block_z != 1 || shared != 0 || extra != nullptr) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const char* entry = reinterpret_cast<char*>(function);
  std::printf("launch %u x %u on %zu:", blocks, threads, reinterpret_cast<size_t>(stream));
  const char* end = std::strchr(entry, ')');
  while ((entry = std::strstr(entry + 1, ".param .u64")) && entry < end) {
    std::printf(" %zu", *static_cast<size_t*>(*arguments++));
  }
  std::printf("\n");
  return launch_status;
}

extern "C" void drive(Compile* (*entry)()) {
  const Program program = entry()(kColumnSums, {"cuda:1", "cuda", "sm_99", "", ""});
  std::printf("compiled\n");
  const auto run = [&](int64_t rows) {
    void* const buffers[] = {address(1000), address(2000)};
    PrintingHost host;
    try {
      program.steps.back().kernel->run(buffers, {&rows, 1}, host);
    } catch (const std::exception& error) {
      std::printf("%s\n", error.what());
    }
  };
  run(5000);
  launch_status = CUDA_ERROR_ILLEGAL_ADDRESS;
  run(2);
  current = reinterpret_cast<CUcontext>(&contexts[0]);
  load_status = CUDA_ERROR_INVALID_PTX;
  run(2);
  std::fflush(stdout);
}
