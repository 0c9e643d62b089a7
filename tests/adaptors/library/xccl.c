// Stands in for Kunlunxin's library, less its reductions. Its numbers and the size of its id are
// not public. These are unlike NCCL's, so that a guess fails.
#include "adaptors/library/shaped_runtime.h"

const Make kMake = {.id_bytes = 200, .types = {kF32, kF16, kF64, kI32, kI64, kU8}};

int bkcl_get_unique_id(void* id) { return clique_make_id(id); }
int bkcl_destroy_context(void* comm) { return clique_leave(comm, 0); }
int bkcl_comm_abort(void* comm) { return clique_leave(comm, 1); }
int bkcl_group_start(void) { return clique_group_start(); }
int bkcl_group_end(void) { return clique_group_end(); }

int bkcl_init_rank(void** comm, int rank, int ranks, const void* id) {
  return clique_join((void*)comm, id, ranks, rank, "");
}
int bkcl_send(void* comm, const void* input, size_t count, int peer, int type, void* stream) {
  return clique_call(comm, stream, (Call){kSend, input, NULL, count, type_numbered(type), 0, peer});
}
int bkcl_recv(void* comm, void* output, size_t count, int peer, int type, void* stream) {
  return clique_call(comm, stream,
                     (Call){kRecv, NULL, output, count, type_numbered(type), 0, peer});
}
int bkcl_broadcast(void* comm, const void* input, void* output, size_t count, int type, int root,
                   void* stream) {
  return clique_call(comm, stream,
                     (Call){kBroadcast, input, output, count, type_numbered(type), 0, root});
}
int bkcl_all_gather(void* comm, const void* input, size_t count, void* output, int type,
                    void* stream) {
  return clique_call(comm, stream,
                     (Call){kAllGather, input, output, count, type_numbered(type), 0, 0});
}
