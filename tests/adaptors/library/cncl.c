// Stands in for Cambricon's library.
#define PREFIX cncl
#include "adaptors/library/nccl_calls.h"

int cnrtGetDevice(int* device);
int cnrtInvokeHostFunc(void* queue, void (*function)(void*), void* argument);
int cnrtMemcpyAsync_V2(void* to, const void* from, size_t bytes, void* queue, unsigned direction);

enum { kInProgress = 0x06, kAsyncError = 0x16 };

const Make kMake = {.id_bytes = 136,
                    .types = {[0x10] = kF16,
                              kBf16,
                              kF32,
                              [0x20] = kI8,
                              kI16,
                              kI32,
                              kI64,
                              [0x30] = kU8,
                              [0x32] = kU32,
                              kU64},
                    .saturates = 1};

int runtime_device(int* device) { return cnrtGetDevice(device); }

int runtime_call(void* stream, void (*function)(void*), void* argument) {
  return cnrtInvokeHostFunc(stream, function, argument);
}

int runtime_copy(void* stream, void* to, const void* from, size_t bytes, int to_device) {
  return cnrtMemcpyAsync_V2(to, from, bytes, stream, to_device ? 0 : 2);
}

// Nothing says that a buffer which only the root uses may be null.
static Result submit(Handle comm, Stream stream, Call call) {
  return call.kind <= kRecv || (call.input && call.output) ? clique_call(comm, stream, call)
                                                           : kBadArgument;
}

const char* cnclGetErrorStr(int status) {
  return clique_words(status == kAsyncError ? kInternalError : status);
}
int cnclGetCliqueId(void* id) { return clique_make_id(id); }
int cnclAbortComm(void* comm) { return clique_leave(comm, 1); }
int cnclGetCommAsyncError(void* comm) { return clique_error(comm) ? kAsyncError : kInProgress; }

int cnclInitComms(void** comms, int count, const int* devices, const int* own, int ranks,
                  const void* id) {
  int device = -1;
  runtime_device(&device);
  return count == 1 && *devices == device ? clique_join((void*)comms, id, ranks, *own, "")
                                          : kBadArgument;
}

int cnclDestroyComms(void** comms, int count) {
  return count == 1 ? clique_leave(*comms, 0) : kBadArgument;
}
