// Stands in for Cambricon's runtime.
#include "adaptors/device/machine.h"

const char* cnrtGetErrorStr(int status) { return machine_words(status); }
int cnrtGetDeviceCount(unsigned* count) { return *count = kDevices, kFine; }
int cnrtGetDevice(int* device) { return *device = machine_current(), kFine; }
int cnrtSetDevice(int device) { return machine_select(device); }
int cnrtDeviceGetPCIBusId(char* text, int size, int device) {
  return machine_pci(text, size, device);
}

int cnrtMalloc(void** memory, size_t bytes) { return machine_allocate(memory, bytes); }
int cnrtFree(void* memory) { return machine_free(memory); }
int cnrtHostMalloc(void** memory, size_t bytes) { return machine_allocate_pinned(memory, bytes); }
int cnrtFreeHost(void* memory) { return machine_free_pinned(memory); }

int cnrtAcquireMemHandle(uint64_t* handle, void* memory) { return machine_export(handle, memory); }
int cnrtMapMemHandle(void** memory, uint64_t handle, int flags) {
  return flags == 0 ? machine_import(memory, handle) : kInvalid;
}
int cnrtUnMapMemHandle(void* memory) { return machine_close_import(memory); }

int cnrtQueueCreate(void** queue) { return machine_create_stream(queue); }
int cnrtQueueDestroy(void* queue) { return machine_destroy_stream(queue); }
int cnrtQueueSync(void* queue) { return machine_synchronize(queue); }
int cnrtInvokeHostFunc(void* queue, void (*function)(void*), void* argument) {
  return machine_call(queue, function, argument);
}
int cnrtMemcpyAsync_V2(void* to, void* from, size_t bytes, void* queue, unsigned direction) {
  static const int kDirections[] = {kHostToDevice, kDeviceToDevice, kDeviceToHost, kHostToHost};
  return direction < 4 ? machine_copy(queue, to, from, bytes, kDirections[direction]) : kInvalid;
}

int cnrtNotifierCreate(void** notifier) { return machine_create_event(notifier); }
int cnrtNotifierDestroy(void* notifier) { return machine_destroy_event(notifier); }
int cnrtPlaceNotifier(void* notifier, void* queue) { return machine_record(notifier, queue); }
int cnrtQueryNotifier(void* notifier) {
  const int status = machine_query(notifier);
  return status == kNotReady ? 1 : status;
}
