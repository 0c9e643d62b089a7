// A runtime shaped like CUDA's, whose names begin with PREFIX. With HAS_HEADERS, the vendor's own
// declarations check these.
#include <stdio.h>
#include <string.h>

#include "adaptors/device/machine.h"

#define PASTE(prefix, name) prefix##name
#define JOIN(prefix, name) PASTE(prefix, name)
#define OWN(name) JOIN(PREFIX, name)

#if defined(HAS_HEADERS) && defined(IS_cuda)
#include <cuda.h>
#include <cuda_runtime_api.h>
#elif defined(HAS_HEADERS)
#include <hip/hip_runtime_api.h>
#else
typedef int OWN(Error_t);
typedef void* OWN(Stream_t);
typedef void* OWN(Event_t);
typedef struct {
  char reserved[64];
} OWN(IpcMemHandle_t);
enum OWN(MemcpyKind) { OWN(MemcpyDefault) = kAnyDirection };
#if defined(IS_cuda) || defined(IS_musa) || defined(IS_hip)
enum { OWN(IpcMemLazyEnablePeerAccess) = 1 };
#else
enum { OWN(IpcMemLazyEnablePeerAccess) = 0 };
#endif
#endif

typedef OWN(Error_t) Status;
typedef OWN(Stream_t) Stream;
typedef OWN(Event_t) Event;
typedef enum OWN(MemcpyKind) Direction;

const char* OWN(GetErrorString)(Status status) { return machine_words((int)status); }
Status OWN(GetDeviceCount)(int* count) { return *count = kDevices, kFine; }
Status OWN(GetDevice)(int* device) { return *device = machine_current(), kFine; }
Status OWN(SetDevice)(int device) { return machine_select(device); }

Status OWN(Malloc)(void** memory, size_t bytes) { return machine_allocate(memory, bytes); }
#ifdef IS_hip
// Signal memory is the host's, yet goes back this way.
Status hipFree(void* memory) {
  return machine_is_pinned(memory) ? machine_free_pinned(memory) : machine_free(memory);
}
#else
Status OWN(Free)(void* memory) { return machine_free(memory); }
#endif

#if defined(IS_hip) || defined(IS_tops)
#define ALLOCATE_PINNED HostMalloc
Status OWN(HostFree)(void* memory) { return machine_free_pinned(memory); }
#else
Status OWN(FreeHost)(void* memory) { return machine_free_pinned(memory); }
#ifdef IS_maca
#define ALLOCATE_PINNED MallocHost
#else
#define ALLOCATE_PINNED HostAlloc
#endif
#endif

Status OWN(StreamDestroy)(Stream stream) { return machine_destroy_stream(stream); }
Status OWN(StreamSynchronize)(Stream stream) { return machine_synchronize(stream); }
Status OWN(LaunchHostFunc)(Stream stream, void (*function)(void*), void* argument) {
  return machine_call(stream, function, argument);
}
Status OWN(MemcpyAsync)(void* to, const void* from, size_t bytes, Direction kind, Stream stream) {
  return machine_copy(stream, to, from, bytes, (int)kind);
}
Status OWN(Memcpy)(void* to, const void* from, size_t bytes, Direction kind) {
  const int status = machine_copy(NULL, to, from, bytes, (int)kind);
  return status != kFine ? status : machine_synchronize(NULL);
}

Status OWN(EventDestroy)(Event event) { return machine_destroy_event(event); }
Status OWN(EventRecord)(Event event, Stream stream) { return machine_record(event, stream); }

#ifdef IS_cuda
#ifndef HAS_HEADERS
struct cudaPointerAttributes {
  int type;
};
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone };
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal };
#endif
Status cudaPointerGetAttributes(struct cudaPointerAttributes* attributes, const void* memory) {
  void* start = NULL;
  size_t bytes = 0;
  attributes->type = machine_range(&start, &bytes, memory) == kFine ? 2 : machine_is_pinned(memory);
  return kFine;
}
Status cudaStreamWaitEvent(Stream stream, Event event, unsigned flags) {
  return flags == 0 ? machine_wait_for_event(stream, event) : kInvalid;
}

// It only remembers the stream, and captures nothing.
static Stream captured;
Status cudaStreamBeginCapture(Stream stream, enum cudaStreamCaptureMode mode) {
  return captured = stream, mode == cudaStreamCaptureModeGlobal ? kFine : kUnsupported;
}
Status cudaStreamIsCapturing(Stream stream, enum cudaStreamCaptureStatus* status) {
  return *status = stream != NULL && stream == captured, kFine;
}
#endif

#ifdef IS_tx
Status txMallocHost(void** memory, size_t bytes) { return machine_allocate_pinned(memory, bytes); }
Status txStreamCreate(Stream* stream) { return machine_create_stream((void**)stream); }
Status txEventCreate(Event* event) { return machine_create_event((void**)event); }
// The real statuses are in this range.
Status txEventQuery(Event event) {
  const int status = machine_query(event);
  return status == kFine ? status : 0x46000000 + status;
}
#else
Status OWN(ALLOCATE_PINNED)(void** memory, size_t bytes, unsigned flags) {
#ifdef IS_hip
  flags &= ~0x40000000U;  // Coherent.
#endif
  return flags <= 3 ? machine_allocate_pinned(memory, bytes) : kInvalid;
}
Status OWN(HostRegister)(void* memory, size_t bytes, unsigned flags) {
  return flags == 2 || flags == 3 ? machine_register(memory, bytes) : kInvalid;
}
Status OWN(HostUnregister)(void* memory) { return machine_unregister(memory); }
Status OWN(HostGetDevicePointer)(void** address, void* memory, unsigned flags) {
  return flags == 0 ? machine_map(address, memory) : kInvalid;
}
// One without the flag would wait for the default stream, which this does not imitate.
Status OWN(StreamCreateWithFlags)(Stream* stream, unsigned flags) {
  return flags == 1 ? machine_create_stream((void**)stream) : kInvalid;
}
Status OWN(EventCreateWithFlags)(Event* event, unsigned flags) {
  return flags <= 3 ? machine_create_event((void**)event) : kInvalid;
}
Status OWN(EventQuery)(Event event) { return machine_query(event); }
Status OWN(DeviceGetPCIBusId)(char* text, int size, int device) {
  return machine_pci(text, size, device);
}

// The number is at the end, so that a handle that was cut short fails.
enum { kNumberAt = sizeof(OWN(IpcMemHandle_t)) - sizeof(uint64_t) };

Status OWN(IpcGetMemHandle)(OWN(IpcMemHandle_t) * handle, void* memory) {
  uint64_t number = 0;
  const int status = machine_export(&number, memory);
  memcpy(handle->reserved + kNumberAt, &number, sizeof number);
  return status;
}
Status OWN(IpcOpenMemHandle)(void** memory, OWN(IpcMemHandle_t) handle, unsigned flags) {
  uint64_t number = 0;
  memcpy(&number, handle.reserved + kNumberAt, sizeof number);
  return flags == OWN(IpcMemLazyEnablePeerAccess) ? machine_import(memory, number) : kInvalid;
}
Status OWN(IpcCloseMemHandle)(void* memory) { return machine_close_import(memory); }
#endif

#if defined(IS_cuda) || defined(IS_hip) || defined(IS_maca)
#include "adaptors/device/driver.h"
#endif
