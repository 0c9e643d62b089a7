// Stands in for Huawei's library.
#include <stdint.h>

#include "adaptors/library/clique.h"

int aclrtGetDevice(int32_t* device);
int aclrtLaunchHostFunc(void* stream, void (*function)(void*), void* argument);
int aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t bytes, int kind, void* stream);

typedef struct {
  int is_receive;
  void* buffer;
  uint64_t count;
  int type;
  uint32_t peer;
} Item;

const Make kMake = {
    .id_bytes = 4108,
    .types = {kI8, kI16, kI32, kF16, kF32, kI64, kU64, kU8, kNoType, kU32, kF64, kBf16},
    .unreduced = ~(1U << kI8 | 1U << kI32 | 1U << kF16 | 1U << kF32),
    .saturates = 1};

int runtime_device(int* device) { return aclrtGetDevice(device); }

int runtime_call(void* stream, void (*function)(void*), void* argument) {
  return aclrtLaunchHostFunc(stream, function, argument);
}

int runtime_copy(void* stream, void* to, const void* from, size_t bytes, int to_device) {
  return aclrtMemcpyAsync(to, bytes, from, bytes, to_device ? 1 : 2, stream);
}

static int collective(void* comm, void* stream, Call call) {
  return call.input && call.output ? clique_call(comm, stream, call) : kBadArgument;
}

const char* HcclGetErrorString(int status) { return clique_words(status); }
int HcclGetRootInfo(void* id) { return clique_make_id(id); }
int HcclCommDestroy(void* comm) { return clique_leave(comm, 1); }
int HcclGetCommAsyncError(void* comm, int* error) { return *error = clique_error(comm), kSuccess; }

int HcclCommInitRootInfo(uint32_t ranks, const void* id, uint32_t rank, void** comm) {
  return clique_join((void*)comm, id, (int)ranks, (int)rank, "");
}
int HcclBroadcast(void* buffer, uint64_t count, int type, uint32_t root, void* comm, void* stream) {
  return collective(comm, stream,
                    (Call){kBroadcast, buffer, buffer, count, type_numbered(type), 0, (int)root});
}
int HcclAllGather(void* input, void* output, uint64_t count, int type, void* comm, void* stream) {
  return collective(comm, stream,
                    (Call){kAllGather, input, output, count, type_numbered(type), 0, 0});
}
int HcclReduce(void* input, void* output, uint64_t count, int type, int how, uint32_t root,
               void* comm, void* stream) {
  return collective(comm, stream,
                    (Call){kReduce, input, output, count, type_numbered(type), how, (int)root});
}
int HcclAllReduce(void* input, void* output, uint64_t count, int type, int how, void* comm,
                  void* stream) {
  return collective(comm, stream,
                    (Call){kAllReduce, input, output, count, type_numbered(type), how, 0});
}
int HcclReduceScatter(void* input, void* output, uint64_t count, int type, int how, void* comm,
                      void* stream) {
  return collective(comm, stream,
                    (Call){kReduceScatter, input, output, count, type_numbered(type), how, 0});
}

// It takes one buffer for each peer and direction.
int HcclBatchSendRecv(Item* items, uint32_t count, void* comm, void* stream) {
  uint64_t seen = 0;
  int status = clique_group_start();
  for (const Item* item = items; item < items + count && status == kSuccess; ++item) {
    const uint64_t own = (uint64_t)1 << ((2 * item->peer + item->is_receive) % 64);
    const Call call = {item->is_receive ? kRecv : kSend,
                       item->buffer,
                       item->buffer,
                       item->count,
                       type_numbered(item->type),
                       0,
                       (int)item->peer};
    status = seen & own ? kBadArgument : clique_call(comm, stream, call);
    seen |= own;
  }
  const int launched = clique_group_end();
  return status != kSuccess ? status : launched;
}
