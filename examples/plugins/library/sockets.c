// A collective library for the ranks of one host, over Unix sockets. It has only sends and
// receives, from which Plait builds the rest. Use it with PLAIT_LIBRARY=path/to/sockets.so.

#include <errno.h>
#include <plait/library_adaptor.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

typedef struct {
  int socket;
  int is_waiting[2];  // Whether an earlier send, or receive, is unfinished.
} peer_t;

typedef struct {
  int rank;
  int ranks;
  struct sockaddr_un address;
  plait_library_call_t* calls;  // What is left of each.
  size_t count;
  peer_t peers[];  // This rank's own socket listens.
} library_t;

static plait_failure_t load(const plait_adaptor_t* self) {
  (void)self;
  return NULL;
}

static void close_library(void* handle) {
  library_t* library = handle;
  for (int peer = 0; peer < library->ranks; ++peer) {
    if (library->peers[peer].socket >= 0) {
      close(library->peers[peer].socket);
    }
  }
  free(library->calls);
  free(library);
}

static plait_failure_t open_library(const plait_adaptor_t* self, const plait_cluster_t* cluster,
                                    plait_bytes_t* address, void** handle) {
  (void)self;
  library_t* library = calloc(1, sizeof(library_t) + (cluster->ranks * sizeof(peer_t)));
  if (library == NULL) {
    return "There is no memory left.";
  }
  library->rank = cluster->rank;
  library->ranks = cluster->ranks;
  for (int peer = 0; peer < library->ranks; ++peer) {
    library->peers[peer].socket = -1;
  }
  // Given only the family, Linux chooses a name.
  library->address.sun_family = AF_UNIX;
  struct sockaddr* own = (struct sockaddr*)&library->address;
  socklen_t size = sizeof library->address;
  const int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  library->peers[library->rank].socket = listener;
  if (bind(listener, own, sizeof(sa_family_t)) != 0 || listen(listener, library->ranks) != 0 ||
      getsockname(listener, own, &size) != 0) {
    close_library(library);
    return "Cannot listen on a Unix socket.";
  }
  *address = (plait_bytes_t){own, size};
  *handle = library;
  return NULL;
}

// Each rank calls the lower ones, and says who it is. This may block: Plait keeps the time.
static plait_failure_t connect_library(void* handle, const plait_bytes_t* addresses) {
  library_t* library = handle;
  for (int peer = 0; peer < library->rank; ++peer) {
    const int line = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    library->peers[peer].socket = line;
    if (connect(line, (const struct sockaddr*)addresses[peer].data, addresses[peer].size) != 0 ||
        send(line, &library->rank, sizeof(int), MSG_NOSIGNAL) != sizeof(int)) {
      return "Cannot reach a rank. The cluster must be on one host.";
    }
  }
  for (int callers = library->ranks - 1 - library->rank; callers > 0; --callers) {
    const int line = accept4(library->peers[library->rank].socket, NULL, NULL, SOCK_CLOEXEC);
    struct ucred caller;
    socklen_t size = sizeof caller;
    int peer = -1;
    if (getsockopt(line, SOL_SOCKET, SO_PEERCRED, &caller, &size) != 0 || caller.uid != geteuid() ||
        recv(line, &peer, sizeof peer, MSG_WAITALL) != sizeof peer || peer < 0 ||
        peer >= library->ranks || library->peers[peer].socket >= 0) {
      close(line);
      return "A caller is no rank of this cluster.";
    }
    library->peers[peer].socket = line;
  }
  return NULL;
}

static int supports(void* handle, plait_operation_t operation, plait_type_t type, int reduction) {
  (void)handle, (void)type, (void)reduction;
  return operation == PLAIT_SEND || operation == PLAIT_RECV;
}

static plait_failure_t start(void* handle, const plait_library_call_t* calls, size_t count,
                             void* stream) {
  (void)stream;
  library_t* library = handle;
  free(library->calls);
  library->calls = malloc(count * sizeof *calls);
  library->count = library->calls != NULL ? count : 0;
  for (size_t index = 0; index < library->count; ++index) {
    library->calls[index] = calls[index];
  }
  return library->count == count ? NULL : "There is no memory left.";
}

static plait_failure_t test(void* handle, int* done) {
  library_t* library = handle;
  for (int peer = 0; peer < library->ranks; ++peer) {
    library->peers[peer] = (peer_t){.socket = library->peers[peer].socket};
  }
  *done = 1;
  for (size_t index = 0; index < library->count; ++index) {
    plait_library_call_t* call = &library->calls[index];
    peer_t* peer = &library->peers[call->peer];
    if (call->count == 0 || peer->is_waiting[call->operation]) {
      continue;
    }
    const int is_send = call->operation == PLAIT_SEND;
    const ssize_t moved =
        is_send ? send(peer->socket, call->input, call->count, MSG_DONTWAIT | MSG_NOSIGNAL)
                : recv(peer->socket, call->output, call->count, MSG_DONTWAIT);
    if (moved == 0 || (moved < 0 && errno != EAGAIN && errno != EINTR)) {
      return "A rank has closed its socket.";
    }
    if (moved > 0) {
      call->input = is_send ? (const char*)call->input + moved : NULL;
      call->output = is_send ? NULL : (char*)call->output + moved;
      call->count -= moved;
    }
    if (call->count > 0) {
      peer->is_waiting[call->operation] = 1;
      *done = 0;
    }
  }
  return NULL;
}

const plait_adaptor_t* plait_adaptor_entry(plait_adaptor_kind_t kind, const char* name) {
  static const plait_library_adaptor_t table = {
      .head = {PLAIT_ADAPTOR_VERSION, sizeof table, "sockets"},
      .load = load,
      .open = open_library,
      .connect = connect_library,
      .close = close_library,
      .supports = supports,
      .start = start,
      .test = test,
  };
  (void)name;
  return kind == PLAIT_LIBRARY_ADAPTOR ? &table.head : NULL;
}
