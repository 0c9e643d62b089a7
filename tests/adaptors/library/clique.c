#include "adaptors/library/clique.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { kMostRanks = 8, kPieceBytes = 1 << 19, kPathBytes = 48 };

typedef struct {
  atomic_int is_full;
  size_t total;
  int signature;
  char piece[kPieceBytes];
} Channel;

typedef struct {
  atomic_int joined;
  atomic_int bells[kMostRanks];  // Each counts the events that concern its rank.
  Channel channels[kMostRanks][kMostRanks];
} Shared;

// Never freed, so that one that has left can be told.
typedef struct {
  Shared* shared;
  int rank, ranks, device;
  atomic_int has_left, is_aborted, error, pending;
} Comm;

typedef struct {
  char* data;
  size_t bytes, done;
  int peer, is_send, signature, is_finished;
} Transfer;

/// A call, with copies of its buffers on the host. Those of a group are a list.
typedef struct Work {
  struct Work* next;
  Comm* comm;
  void* stream;
  Call call;
  char *input, *output;
  size_t input_bytes, output_bytes;
} Work;

static char journal[4096];
static _Thread_local int group_depth;
static _Thread_local Work* group;

const char* stand_in_journal(void) { return journal; }

static void write_journal(const char* event, int device, const char* note) {
  const size_t used = strlen(journal);
  snprintf(journal + used, sizeof journal - used, "%s %d%s\n", event, device, note);
}

void clique_note(const char* event) {
  int device = 0;
  runtime_device(&device);
  write_journal(event, device, "");
}

static int is_fault(const char* name) {
  const char* const fault = getenv("STAND_IN_FAULT");
  return fault != NULL && strcmp(fault, name) == 0;
}

const char* clique_words(int status) {
  return status == kInternalError ? "internal error" : "the stand-in refuses this call";
}

static void ring(const Comm* comm, int rank) {
  ++comm->shared->bells[rank];
  syscall(SYS_futex, &comm->shared->bells[rank], FUTEX_WAKE, INT_MAX);
}

// --- Joining ---

// A path, and then a pattern, so that an id that was cut short fails.
static char id_byte(size_t index) { return (char)(1 + (index % 101)); }

int clique_make_id(void* id) {
  const int file = memfd_create("stand-in clique", MFD_CLOEXEC);
  for (size_t index = 0; index < kMake.id_bytes; ++index) {
    ((char*)id)[index] = id_byte(index);
  }
  snprintf(id, kPathBytes, "/proc/%d/fd/%d", getpid(), file);
  return ftruncate(file, sizeof(Shared)) == 0 ? kSuccess : kInternalError;
}

int clique_join(void* comm_pointer, const void* id, int ranks, int rank, const char* note) {
  int device = 0;
  for (size_t index = kPathBytes; index < kMake.id_bytes; ++index) {
    ranks = ((const char*)id)[index] == id_byte(index) ? ranks : 0;
  }
  if (rank < 0 || rank >= ranks || ranks > kMostRanks || runtime_device(&device) != 0) {
    return kBadArgument;
  }
  const int file = open(id, O_RDWR | O_CLOEXEC);
  Shared* const shared = mmap(NULL, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (shared == MAP_FAILED || (atomic_fetch_or(&shared->joined, 1 << rank) >> rank & 1)) {
    return kBadUsage;
  }
  while (shared->joined != (1 << ranks) - 1) {
    usleep(200);
  }
  Comm* const comm = calloc(1, sizeof *comm);
  *comm = (Comm){.shared = shared, .rank = rank, .ranks = ranks, .device = device};
  *(void**)comm_pointer = comm;
  write_journal("join", device, note);
  return kSuccess;
}

int clique_leave(void* handle, int aborts) {
  Comm* const comm = handle;
  if (atomic_exchange(&comm->has_left, 1)) {
    return kBadUsage;
  }
  comm->is_aborted = aborts;
  ring(comm, comm->rank);
  while (comm->pending > 0) {
    usleep(200);
  }
  write_journal(aborts ? "abort" : "leave", comm->device, "");
  return kSuccess;
}

int clique_error(void* handle) {
  const Comm* const comm = handle;
  return comm->has_left ? kBadUsage : comm->error;
}

// --- On the stream ---

// A send is finished only once its last piece has been taken. Returns whether anything happened.
static int advance(Comm* comm, Transfer* own) {
  Channel* const channel = own->is_send ? &comm->shared->channels[comm->rank][own->peer]
                                        : &comm->shared->channels[own->peer][comm->rank];
  if (channel->is_full == own->is_send) {
    return 0;
  }
  const size_t piece = own->bytes - own->done < kPieceBytes ? own->bytes - own->done : kPieceBytes;
  if (own->is_send && piece == 0) {
    return own->is_finished = 1;
  }
  if (own->is_send) {
    memcpy(channel->piece, own->data + own->done, piece);
    channel->total = own->bytes;
    channel->signature = own->signature;
  } else if (channel->total == own->bytes && channel->signature == own->signature) {
    memcpy(own->data + own->done, channel->piece, piece);
  } else {
    return comm->error = kBadUsage;
  }
  own->done += piece;
  own->is_finished = !own->is_send && own->done == own->bytes;
  channel->is_full = own->is_send;
  ring(comm, own->peer);
  return 1;
}

static void exchange(Comm* comm, Transfer* transfers, size_t count) {
  for (int is_waiting = 1; is_waiting && !comm->is_aborted;) {
    const int bell = comm->shared->bells[comm->rank];
    int has_moved = 0;
    int is_taken[kMostRanks][2] = {0};
    is_waiting = 0;
    for (Transfer* own = transfers; own < transfers + count; ++own) {
      if (!own->is_finished && !is_taken[own->peer][own->is_send]++) {
        is_waiting = 1;
        has_moved |= comm->error == kSuccess && advance(comm, own);
      }
    }
    if (is_waiting && !has_moved && !comm->is_aborted) {
      syscall(SYS_futex, &comm->shared->bells[comm->rank], FUTEX_WAIT, bell, NULL);
    }
  }
}

static Transfer transfer_of(Call call, int is_send, int peer, char* data) {
  const int place = kMake.place_of && call.kind == kAllReduce ? kMake.place_of(call.input) : 0;
  const int signature =
      call.kind <= kRecv
          ? (int)call.type
          : (int)(call.type + 16 * call.kind) + 256 * (call.reduction + 4 * call.peer + 32 * place);
  return (Transfer){data, call.count * width_of(call.type), 0, peer, is_send, signature, 0};
}

// Every rank that has something sends it to every rank that needs it.
static void run_collective(const Work* work) {
  const Call call = work->call;
  const int rank = work->comm->rank;
  const size_t bytes = call.count * width_of(call.type);
  const size_t stride = call.kind == kReduceScatter ? bytes : 0;
  char* const parts = malloc(bytes * work->comm->ranks);
  Transfer transfers[2 * kMostRanks];
  size_t count = 0;
  for (int peer = 0; peer < work->comm->ranks; ++peer) {
    if (work->input_bytes > 0 && (call.kind != kReduce || peer == call.peer)) {
      transfers[count++] = transfer_of(call, 1, peer, work->input + (peer * stride));
    }
    if (work->output_bytes > 0 && (call.kind != kBroadcast || peer == call.peer)) {
      const int part = call.kind == kBroadcast ? 0 : peer;
      transfers[count++] = transfer_of(call, 0, peer, parts + (part * bytes));
    }
  }
  exchange(work->comm, transfers, count);
  memcpy(work->output, parts, work->output_bytes);
  const int folds = call.kind > kReduce || (call.kind == kReduce && call.peer == rank);
  for (int peer = 1; folds && peer < work->comm->ranks; ++peer) {
    fold(call, work->output, parts + (peer * bytes));
  }
  free(parts);
}

static void run(void* list) {
  const Work* const first = list;
  size_t count = 0;
  Transfer* transfers = NULL;
  if (is_fault("die")) {
    raise(SIGKILL);
  }
  first->comm->error |= is_fault("late") ? kInternalError : kSuccess;
  for (const Work* work = first; work != NULL; work = work->next) {
    if (work->call.kind > kRecv) {
      run_collective(work);
      continue;
    }
    const int is_send = work->call.kind == kSend;
    transfers = reallocarray(transfers, count + 1, sizeof *transfers);
    transfers[count++] =
        transfer_of(work->call, is_send, work->call.peer, is_send ? work->input : work->output);
  }
  exchange(first->comm, transfers, count);
  free(transfers);
}

static void finish(void* list) {
  Comm* const comm = ((Work*)list)->comm;
  for (Work *work = list, *next = NULL; work != NULL; work = next) {
    next = work->next;
    free(work->input);
    free(work->output);
    free(work);
  }
  --comm->pending;
}

// --- Queuing ---

static int launch(Work* list) {
  int failed = 0;
  ++list->comm->pending;
  for (Work* work = list; work != NULL; work = work->next) {
    failed |= work->input_bytes > 0 &&
              runtime_copy(list->stream, work->input, work->call.input, work->input_bytes, 0);
  }
  failed |= runtime_call(list->stream, run, list);
  for (Work* work = list; work != NULL; work = work->next) {
    failed |= work->output_bytes > 0 &&
              runtime_copy(list->stream, work->call.output, work->output, work->output_bytes, 1);
  }
  failed |= runtime_call(list->stream, finish, list);
  return failed ? kRuntimeError : kSuccess;
}

static int is_spoiled(const Comm* comm) {
  while (is_fault("block") && !comm->is_aborted) {
    usleep(1000);
  }
  return is_fault("refuse") || comm->is_aborted;
}

int clique_swap(void* handle, void* own, void* other, size_t bytes, int* rank) {
  Comm* const comm = handle;
  Transfer both[] = {{.data = own, .bytes = bytes, .peer = comm->rank ^ 1, .is_send = 1},
                     {.data = other, .bytes = bytes, .peer = comm->rank ^ 1}};
  *rank = comm->rank;
  if (is_fault("die")) {
    raise(SIGKILL);
  }
  if (is_spoiled(comm)) {
    return kInternalError;
  }
  exchange(comm, both, 2);
  return comm->is_aborted ? kInternalError : comm->error;
}

int clique_call(void* handle, void* stream, Call call) {
  Comm* const comm = handle;
  int device = 0;
  if (comm->has_left || runtime_device(&device) != 0 || device != comm->device ||
      (group != NULL && kMake.has_pure_groups && group->call.kind != call.kind)) {
    return kBadUsage;
  }
  if (call.type == kNoType || call.reduction < kSum || call.reduction > kMin || call.peer < 0 ||
      call.peer >= comm->ranks || (call.kind >= kReduce && (kMake.unreduced >> call.type & 1))) {
    return kBadArgument;
  }
  if (is_spoiled(comm)) {
    return kInternalError;
  }
  const size_t bytes = call.count * width_of(call.type);
  const int is_root = call.peer == comm->rank;
  const size_t inputs = call.kind == kReduceScatter ? comm->ranks
                        : call.kind == kBroadcast   ? is_root
                                                    : call.kind != kRecv;
  const size_t outputs = call.kind == kAllGather ? comm->ranks
                         : call.kind == kReduce  ? is_root
                                                 : call.kind != kSend;
  Work* const work = malloc(sizeof *work);
  *work = (Work){
      NULL,           comm,           stream, call, malloc(inputs * bytes), malloc(outputs * bytes),
      inputs * bytes, outputs * bytes};
  if (group_depth == 0) {
    return launch(work);
  }
  Work** end = &group;
  while (*end != NULL) {
    end = &(*end)->next;
  }
  *end = work;
  return kSuccess;
}

int clique_group_start(void) { return ++group_depth, kSuccess; }

int clique_group_end(void) {
  if (group_depth == 0) {
    return kBadUsage;
  }
  Work* const list = --group_depth == 0 ? group : NULL;
  group = list != NULL ? NULL : group;
  return list != NULL ? launch(list) : kSuccess;
}
