// The imitation of a collective library behind every stand-in. Data goes from the device to shared
// memory and back, in the order of a stream. As in the real ones, a send waits for its receive,
// half types are rounded at each step, and minimum and maximum lose a NaN.
//
// STAND_IN_FAULT spoils each call while it is set: `refuse` returns an error, `late` reports one
// from the stream, `block` does not return until an abort, and `die` kills the process there.
#pragma once

#include <stddef.h>

#define PASTE(prefix, name) prefix##name
#define JOIN(prefix, name) PASTE(prefix, name)

/// A line for each time that this process joined, left or aborted, and for each note.
const char* stand_in_journal(void);

#pragma GCC visibility push(hidden)

/// As in NCCL.
enum { kSuccess = 0, kRuntimeError = 1, kInternalError = 3, kBadArgument = 4, kBadUsage = 5 };
typedef enum { kNoType, kI8, kU8, kI16, kI32, kU32, kI64, kU64, kF16, kBf16, kF32, kF64 } Type;
enum { kSum, kProduct, kMax, kMin };
typedef enum { kSend, kRecv, kBroadcast, kAllGather, kReduce, kAllReduce, kReduceScatter } Kind;

typedef struct {
  Kind kind;
  const void* input;
  void* output;
  size_t count;
  Type type;
  int reduction;
  int peer;  ///< Or the root.
} Call;

typedef struct {
  size_t id_bytes;
  Type types[64];       ///< By the vendor's numbers.
  unsigned unreduced;   ///< A bit for each Type that it only moves.
  int saturates;        ///< In sums and products of 8 and 16 bits.
  int has_pure_groups;  ///< Of one Kind.
  /// If it has windows: a number below 2^16, which all ranks' inputs to an all-reduce must share.
  int (*place_of)(const void* buffer);
} Make;

// Each stand-in defines these.
extern const Make kMake;
int runtime_device(int* device);
int runtime_call(void* stream, void (*function)(void*), void* argument);
int runtime_copy(void* stream, void* to, const void* from, size_t bytes, int to_device);

static inline Type type_numbered(int number) {
  return number >= 0 && number < 64 ? kMake.types[number] : kNoType;
}

const char* clique_words(int status);
int clique_make_id(void* id);
/// `note` goes to the journal.
int clique_join(void* comm_pointer, const void* id, int ranks, int rank, const char* note);
int clique_leave(void* comm, int aborts);
int clique_error(void* comm);
int clique_call(void* comm, void* stream, Call call);
/// Blocks until this `rank` and rank ^ 1 have each other's bytes.
int clique_swap(void* comm, void* own, void* other, size_t bytes, int* rank);
void clique_note(const char* event);
int clique_group_start(void);
int clique_group_end(void);

size_t width_of(Type type);
/// Folds `other` into `result`.
void fold(Call call, void* result, const void* other);

#pragma GCC visibility pop
