// The part of nccl.c that has NVIDIA's windows. Ranks reach each other in pairs: 0 and 1, 2 and 3.
// While STAND_IN_FAULT is `decline`, it registers none, as on devices that cannot.
#pragma once

#ifdef HAS_HEADER
typedef ncclWindow_t Window;
typedef cudaIpcMemHandle_t Exported;
_Static_assert(NCCL_WIN_COLL_SYMMETRIC == 1 && NCCL_WIN_REQUIRED_ALIGNMENT == 4096,
               "NCCL's numbers have changed.");
#else
typedef void* Window;
typedef struct {
  char reserved[64];
} Exported;
int cudaMalloc(void** memory, size_t bytes);
int cudaFree(void* memory);
int cudaIpcGetMemHandle(Exported* handle, void* memory);
int cudaIpcOpenMemHandle(void** memory, Exported handle, unsigned flags);
int cudaIpcCloseMemHandle(void* memory);
#endif

typedef struct {
  char* memory;
  size_t bytes;
  int rank;
  void* partner;
} Registered;

static Registered registered[8];
static int registrations;

/// Of a buffer in a window, which must be the same on all ranks of a collective.
static int place_of(const void* buffer) {
  for (int i = 0; i < registrations; ++i) {
    const size_t offset = (size_t)((const char*)buffer - registered[i].memory);
    if (offset < registered[i].bytes) {
      return (int)(1 + i + 8 * offset) % 65536;
    }
  }
  return 0;
}

Result ncclMemAlloc(void** memory, size_t bytes) {
  clique_note("allocate");
  return (Result)(cudaMalloc(memory, bytes) == 0 ? kSuccess : kRuntimeError);
}
Result ncclMemFree(void* memory) {
  clique_note("free");
  return (Result)(cudaFree(memory) == 0 ? kSuccess : kRuntimeError);
}

Result ncclCommWindowRegister(Handle comm, void* memory, size_t bytes, Window* window, int flags) {
  Exported all[8];
  int rank = 0;
  *window = NULL;
  if (flags != 1 || bytes % 4096 != 0 || registrations == 8 || cudaIpcGetMemHandle(all, memory)) {
    return (Result)kBadArgument;
  }
  const int status = clique_swap(comm, all, all + 1, sizeof *all, &rank);
  if (status != kSuccess || strcmp(setting("STAND_IN_FAULT"), "decline") == 0) {
    return (Result)status;
  }
  Registered* const own = &registered[registrations++];
  *own = (Registered){memory, bytes, rank, NULL};
  *window = (Window)own;
  clique_note("register");
  return (Result)(cudaIpcOpenMemHandle(&own->partner, all[1], 1) == 0 ? kSuccess : kRuntimeError);
}

Result ncclCommWindowDeregister(Handle comm, Window window) {
  Registered* const own = (Registered*)window;
  clique_note("deregister");
  own->bytes = 0;
  return (Result)(cudaIpcCloseMemHandle(own->partner) == 0 ? clique_error(comm) : kBadArgument);
}

Result ncclGetPeerDevicePointer(Window window, size_t offset, int peer, void** address) {
  const Registered* const own = (const Registered*)window;
  char* const start = peer == own->rank         ? own->memory
                      : peer == (own->rank ^ 1) ? own->partner
                                                : NULL;
  *address = start != NULL ? start + offset : NULL;
  return (Result)(offset < own->bytes ? kSuccess : kBadArgument);
}
