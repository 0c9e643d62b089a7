// The part of shaped.c that CUDA has in its driver. A launch runs Plait's kernels, built for the
// host.
#pragma once

#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#if defined(HAS_HEADERS) && defined(IS_cuda)
typedef CUresult Result;
typedef CUdeviceptr Address;
typedef CUmodule Module;
typedef CUfunction Function;
typedef CUmemRangeHandleType HandleType;
typedef CUdevice_attribute Attribute;
#else
typedef Status Result;
typedef void* Address;
typedef int HandleType;
typedef int Attribute;
#ifdef HAS_HEADERS
typedef hipModule_t Module;
typedef hipFunction_t Function;
#else
typedef void* Module;
typedef void* Function;
#define cuMemGetAddressRange cuMemGetAddressRange_v2
#define cuStreamWaitValue64 cuStreamWaitValue64_v2
#endif
#endif

#ifdef IS_cuda
#define DRIVER(name) cu##name
#define LAUNCH cuLaunchKernel
#else
#define DRIVER(name) OWN(name)
#define LAUNCH hipModuleLaunchKernel
#endif

static void* pointer_to(Address address) {
  void* pointer = NULL;
  memcpy((void*)&pointer, (const void*)&address, sizeof pointer);
  return pointer;
}

Result DRIVER(DeviceGet)(int* device, int index) { return *device = index, kFine; }
Result DRIVER(DeviceGetName)(char* name, int size, int device) {
  return snprintf(name, size, "Stand-in %d", device) < size ? kFine : kInvalid;
}
Result DRIVER(MemGetAddressRange)(Address* start, size_t* bytes, Address memory) {
  return machine_range((void**)start, bytes, pointer_to(memory));
}

#ifdef IS_cuda
#ifndef HAS_HEADERS
typedef int CUmoduleLoadingMode;
#endif
Result cuModuleGetLoadingMode(CUmoduleLoadingMode* mode) {
  const char* const setting = getenv("CUDA_MODULE_LOADING");
  return *mode = setting != NULL && strcmp(setting, "LAZY") == 0 ? 2 : 1, kFine;
}
#endif

#if !defined(HIP_VERSION_MAJOR) || HIP_VERSION_MAJOR < 7
#define RANGE_HANDLE_TYPE HandleType
#else
#define RANGE_HANDLE_TYPE hipMemRangeHandleType
#endif
Result DRIVER(MemGetHandleForAddressRange)(void* file, Address start, size_t bytes,
                                           RANGE_HANDLE_TYPE type, unsigned long long flags) {
  return type == 1 && flags == 0 ? machine_export_file(file, pointer_to(start), bytes) : kInvalid;
}

#ifndef IS_maca
Status OWN(DeviceGetStreamPriorityRange)(int* least, int* greatest) {
  return *least = 0, *greatest = -1, kFine;
}
Status OWN(StreamCreateWithPriority)(Stream* stream, unsigned flags, int priority) {
  return priority >= -1 && priority <= 0 ? OWN(StreamCreateWithFlags)(stream, flags) : kInvalid;
}

#ifdef IS_cuda
Result cuDeviceGetAttribute(int* value, Attribute attribute, int device) {
  *value = attribute == 75 ? 9 : attribute == 17 && getenv("STAND_IN_WATCHDOG");
  return (attribute == 17 || attribute == 75 || attribute == 76) && device < kDevices
             ? kFine
             : kUnsupported;
}
Result cuStreamWaitValue64(Stream stream, Address word, uint64_t value, unsigned flags) {
  return flags == 0 ? machine_wait_for_word(stream, pointer_to(word), value) : kUnsupported;
}
#else
#ifndef HAS_HEADERS
enum { hipDeviceMallocFinegrained = 1 };
#endif
void* stand_in_fine_grained;  // The last such memory.
Status hipExtMallocWithFlags(void** memory, size_t bytes, unsigned flags) {
  if (flags == hipDeviceMallocFinegrained) {
    const int status = machine_allocate(memory, bytes);
    return stand_in_fine_grained = *memory, status;
  }
  return flags == 2 && bytes == 8 ? machine_allocate_pinned(memory, bytes) : kInvalid;
}
Status hipStreamWaitValue64(Stream stream, void* word, uint64_t value, unsigned flags,
                            uint64_t mask) {
  return flags == 0 && ~mask == 0 ? machine_wait_for_word(stream, word, value) : kUnsupported;
}
#endif

static _Thread_local struct {
  unsigned x;
} blockIdx, blockDim, threadIdx;

// NOLINTBEGIN(bugprone-reserved-identifier): the kernels call them by these names.
#define __nanosleep(nanoseconds) usleep(100)
#define __threadfence_system() atomic_thread_fence(memory_order_seq_cst)
// NOLINTEND(bugprone-reserved-identifier)

#include "comm/device/formula.h"
#include "comm/device/kernel.h"
// It uses what those two define.
#include "adaptors/device/wait.h"

struct Grid {
  unsigned blocks, threads;
  char* buffers[kBuffers];
  struct Formula formula;
};

static void run_grid(void* argument) {
  const struct Grid* const grid = argument;
  char* const* const b = grid->buffers;
  blockDim.x = grid->threads;
  for (blockIdx.x = grid->blocks; blockIdx.x-- > 0;) {
    for (threadIdx.x = 0; threadIdx.x < grid->threads; ++threadIdx.x) {
      plait_reduce(b[0], b[1], b[2], b[3], b[4], b[5], b[6], b[7], b[8], grid->formula);
    }
  }
  free(argument);
}

struct Wait {
  const Bits* word;
  Bits value;
};

static void run_wait(void* argument) {
  const struct Wait* const wait = argument;
  plait_wait(wait->word, wait->value);
  free(argument);
}

/// How many were launched, for the tests.
_Atomic int stand_in_waiting_kernels;

static int launch_wait(Stream stream, void** arguments) {
  const struct Wait wait = {(Bits*)machine_reach(*(void**)arguments[0], sizeof(Bits)),
                            *(Bits*)arguments[1]};
  ++stand_in_waiting_kernels;
  if (wait.word && getenv("STAND_IN_LAUNCH_BLOCKING")) {
    plait_wait(wait.word, wait.value);
  }
  return wait.word ? machine_call(stream, run_wait, memcpy(malloc(sizeof wait), &wait, sizeof wait))
                   : kInvalid;
}

int launch_all_reduce(void* stream, unsigned blocks, void** arguments);

/// A module, and its functions, belong to the device that loaded them.
static const char* const kFunctions[] = {"plait_reduce", "plait_wait", "plait_all_reduce_kernel"};
static char modules[kDevices][3];

Result DRIVER(ModuleLoadData)(Module* module, const void* image) {
  *module = (Module)modules[machine_current()];
  return memcmp(image, "\177ELF", 4) == 0 ? kFine : kInvalid;
}
Result DRIVER(ModuleUnload)(Module module) {
  return module == (Module)modules[machine_current()] ? kFine : kBadHandle;
}
Result DRIVER(ModuleGetFunction)(Function* function, Module module, const char* name) {
  size_t which = 0;
  while (which < sizeof *modules && strcmp(name, kFunctions[which]) != 0) {
    ++which;
  }
  *function = (Function)((char*)module + which);
  return which < sizeof *modules ? kFine : kInvalid;
}

Result LAUNCH(Function function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
              unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
              Stream stream, void** arguments, void** extra) {
  const uintptr_t which = (uintptr_t)function - (uintptr_t)modules[machine_current()];
  if (which >= sizeof *modules || !machine_is_own_stream(stream)) {
    return kBadHandle;
  }
  int is_valid = blocks > 0 && threads > 0 && threads <= 1024 && shared_bytes == 0 && !extra &&
                 blocks_y * blocks_z * threads_y * threads_z == 1;
  if (which == 2) {
    return is_valid ? launch_all_reduce(stream, blocks, arguments) : kInvalid;
  }
  if (which == 1) {
    return is_valid && blocks * threads == 1 ? launch_wait(stream, arguments) : kInvalid;
  }
  struct Grid grid = {blocks, threads, .formula = *(const struct Formula*)arguments[kBuffers]};
  const struct Formula* const f = &grid.formula;
  for (int i = 0; i < kBuffers && f->count > 0; ++i) {
    if (i < f->sources || i == kTargetBuffer) {
      const size_t size = f->wide >> i & 1 ? f->wide_bytes : f->bytes;
      grid.buffers[i] = machine_reach(*(void**)arguments[i], f->count * size);
      is_valid &= grid.buffers[i] != NULL && (uintptr_t)grid.buffers[i] % size == 0;
    }
  }
  return is_valid ? machine_call(stream, run_grid, memcpy(malloc(sizeof grid), &grid, sizeof grid))
                  : kInvalid;
}
#endif
