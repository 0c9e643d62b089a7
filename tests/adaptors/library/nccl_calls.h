// The calls of a library that orders their arguments as NCCL does. Their names begin with PREFIX.
#pragma once

#include "adaptors/library/clique.h"

#define OWN(name) JOIN(PREFIX, name)

#ifdef HAS_HEADER
typedef ncclResult_t Result;
typedef ncclDataType_t Number;
typedef ncclRedOp_t Reduction;
typedef ncclComm_t Handle;
typedef cudaStream_t Stream;
#else
typedef int Result, Number, Reduction;
typedef void *Handle, *Stream;
#endif

/// The vendor's status for the call.
static Result submit(Handle comm, Stream stream, Call call);

Result OWN(Send)(const void* input, size_t count, Number type, int peer, Handle comm,
                 Stream stream) {
  return submit(comm, stream, (Call){kSend, input, NULL, count, type_numbered(type), 0, peer});
}
Result OWN(Recv)(void* output, size_t count, Number type, int peer, Handle comm, Stream stream) {
  return submit(comm, stream, (Call){kRecv, NULL, output, count, type_numbered(type), 0, peer});
}
Result OWN(Broadcast)(const void* input, void* output, size_t count, Number type, int root,
                      Handle comm, Stream stream) {
  return submit(comm, stream,
                (Call){kBroadcast, input, output, count, type_numbered(type), 0, root});
}
Result OWN(AllGather)(const void* input, void* output, size_t count, Number type, Handle comm,
                      Stream stream) {
  return submit(comm, stream, (Call){kAllGather, input, output, count, type_numbered(type), 0, 0});
}
Result OWN(Reduce)(const void* input, void* output, size_t count, Number type, Reduction how,
                   int root, Handle comm, Stream stream) {
  return submit(comm, stream,
                (Call){kReduce, input, output, count, type_numbered(type), how, root});
}
Result OWN(AllReduce)(const void* input, void* output, size_t count, Number type, Reduction how,
                      Handle comm, Stream stream) {
  return submit(comm, stream,
                (Call){kAllReduce, input, output, count, type_numbered(type), how, 0});
}
Result OWN(ReduceScatter)(const void* input, void* output, size_t count, Number type, Reduction how,
                          Handle comm, Stream stream) {
  return submit(comm, stream,
                (Call){kReduceScatter, input, output, count, type_numbered(type), how, 0});
}
Result OWN(GroupStart)(void) { return clique_group_start(); }
Result OWN(GroupEnd)(void) { return clique_group_end(); }
