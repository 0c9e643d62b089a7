// Stands in for NCCL and those shaped like it. With HAS_HEADER, NVIDIA's declarations check these.
#ifdef HAS_HEADER
#include <nccl.h>
#endif
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "adaptors/library/nccl_calls.h"
#include "adaptors/library/shaped_runtime.h"

#ifdef HAS_HEADER
typedef ncclUniqueId Id;
typedef ncclConfig_t Config;
_Static_assert(ncclUint8 == 1 && ncclUint64 == 5 && ncclFloat16 == 6 && ncclFloat64 == 8 &&
                   ncclBfloat16 == 9 && ncclProd == 1 && ncclMin == 3 && ncclInProgress == 7,
               "NCCL's numbers have changed.");
#else
typedef struct {
  char internal[128];
} Id;
typedef struct {
  size_t size;
  unsigned magic, version;
  int blocking, cgaClusterSize, minCTAs, maxCTAs;
} Config;
#endif

static const char* setting(const char* name) { return getenv(name) ? getenv(name) : ""; }

#ifdef IS_nccl
#include "adaptors/library/nccl_windows.h"
#endif

const Make kMake = {
    .id_bytes = sizeof(Id),
#ifdef IS_tccl
    // Its numbers are not public. These are unlike NCCL's, so that a guess fails.
    .types = {kF32, kNoType, kF16, kI8, kU8, kI32},
    .unreduced = ~0U,
#else
    .types = {kI8, kU8, kI32, kU32, kI64, kU64, kF16, kF32, kF64, kBf16},
#endif
#if defined(IS_eccl)
    .unreduced = 1 << kI64 | 1 << kU64 | 1 << kF64,
    .has_pure_groups = 1,
#elif defined(IS_musaccl)
    .unreduced = 1 << kBf16,
#endif
#if !defined(IS_nccl) && !defined(IS_rccl)
    .saturates = 1,
#endif
#ifdef IS_nccl
    .place_of = place_of,
#endif
};

static Result submit(Handle comm, Stream stream, Call call) {
  return clique_call(comm, stream, call);
}

Result OWN(CommGetAsyncError)(Handle comm, Result* error) {
  return *error = clique_error(comm), (Result)kSuccess;
}

static Result join(Handle* comm, int ranks, const Id* id, int rank, int channels) {
  char note[128];
  snprintf(note, sizeof note, " algorithm=%s protocol=%s channels=%d", setting(SETTINGS "_ALGO"),
           setting(SETTINGS "_PROTO"), channels);
  Result status = clique_join((void*)comm, id, ranks, rank, note);
#ifdef IS_nccl
  // As in NVIDIA's, this goes through the loader, where a preloaded library would get it.
  if (status == (Result)kSuccess && ncclCommGetAsyncError(*comm, &status) != (Result)kSuccess) {
    return (Result)kBadArgument;
  }
#endif
  return status;
}

Result OWN(GetVersion)(int* version) { return *version = VERSION, (Result)kSuccess; }
const char* OWN(GetErrorString)(Result status) { return clique_words(status); }
Result OWN(GetUniqueId)(Id* id) { return clique_make_id(id); }
Result OWN(CommDestroy)(Handle comm) { return clique_leave(comm, 0); }
Result OWN(CommAbort)(Handle comm) { return clique_leave(comm, 1); }

Result OWN(CommInitRank)(Handle* comm, int ranks, Id id, int rank) {
  return join(comm, ranks, &id, rank, 0);
}

#if VERSION >= 21700
Result OWN(CommInitRankConfig)(Handle* comm, int ranks, Id id, int rank, Config* config) {
  const int is_sound = config->magic == 0xcafebeef && config->version >= 21700 &&
                       config->size >= offsetof(Config, maxCTAs) + sizeof(int) &&
                       config->blocking == INT_MIN && config->minCTAs == config->maxCTAs;
  return is_sound ? join(comm, ranks, &id, rank, config->maxCTAs) : (Result)kBadArgument;
}
#endif
