// Stands in for Huawei's runtime, in which a thread has no device until it sets one.
#include "adaptors/device/machine.h"

enum { kStartedAlready = 100002, kNotStarted = 100001, kNoContext = 107002 };

static int is_started;
static char contexts[kDevices];
static _Thread_local int has_context;

#define IN_CONTEXT(status) (has_context ? (status) : kNoContext)

int aclInit(const char* configuration) {
  return configuration ? kInvalid : is_started++ ? kStartedAlready : kFine;
}
const char* aclrtGetSocName(void) { return "Stand-in"; }
int aclrtGetDeviceCount(uint32_t* count) {
  return *count = kDevices, is_started ? kFine : kNotStarted;
}
int aclrtGetDevice(int32_t* device) { return *device = machine_current(), IN_CONTEXT(kFine); }
int aclrtSetDevice(int32_t device) { return has_context = 1, machine_select(device); }
int aclrtGetCurrentContext(void** context) {
  return *context = contexts + machine_current(), IN_CONTEXT(kFine);
}
int aclrtSetCurrentContext(void* context) {
  return context ? aclrtSetDevice((int32_t)((char*)context - contexts)) : kNoContext;
}

int aclrtMalloc(void** memory, size_t bytes, unsigned policy) {
  return IN_CONTEXT(policy < 6 ? machine_allocate(memory, bytes) : kInvalid);
}
int aclrtFree(void* memory) { return IN_CONTEXT(machine_free(memory)); }
int aclrtMallocHost(void** memory, size_t bytes) {
  return IN_CONTEXT(machine_allocate_pinned(memory, bytes));
}
int aclrtFreeHost(void* memory) { return IN_CONTEXT(machine_free_pinned(memory)); }

int aclrtCreateStream(void** stream) { return IN_CONTEXT(machine_create_stream(stream)); }
int aclrtDestroyStream(void* stream) { return IN_CONTEXT(machine_destroy_stream(stream)); }
int aclrtSynchronizeStream(void* stream) { return IN_CONTEXT(machine_synchronize(stream)); }
int aclrtLaunchHostFunc(void* stream, void (*function)(void*), void* argument) {
  return IN_CONTEXT(machine_call(stream, function, argument));
}
int aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t bytes, int kind,
                     void* stream) {
  return IN_CONTEXT(bytes <= room && kind != kHostToHost && machine_is_own_stream(stream)
                        ? machine_copy(stream, to, from, bytes, kind)
                        : kInvalid);
}

int aclrtCreateEventExWithFlag(void** event, uint32_t flags) {
  return IN_CONTEXT(flags == 2 ? machine_create_event(event) : kInvalid);
}
int aclrtDestroyEvent(void* event) { return IN_CONTEXT(machine_destroy_event(event)); }
int aclrtRecordEvent(void* event, void* stream) {
  return IN_CONTEXT(machine_record(event, stream));
}
int aclrtQueryEventStatus(void* event, int* is_complete) {
  const int status = machine_query(event);
  *is_complete = status == kFine;
  return IN_CONTEXT(status == kNotReady ? kFine : status);
}
