// The table for a collective library, which moves data among the ranks of one cluster.
//
// Plait checks that the ranks agree before it starts a call, notices lost ranks, and times out. It
// builds what a library lacks from its sends and receives. One thread at a time uses a `library`,
// though not always the same one; a process may have several, on several threads.
#ifndef PLAIT_LIBRARY_ADAPTOR_H_
#define PLAIT_LIBRARY_ADAPTOR_H_

// NOLINTBEGIN(modernize-*): this is C.
#include "plait/device_adaptor.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct plait_cluster {
  int rank;   ///< Within the cluster, as are all ranks here.
  int ranks;  ///< At least 2.
  int64_t timeout_ms;
  const char* interface;  ///< The network interface that reaches the cluster's other ranks.
  const char* variant;    ///< One that `variant` lists, or "" for the library's own defaults.
  /// For a library of device memory: this rank's device, open for as long as the library is.
  const plait_device_adaptor_t* device_adaptor;
  void* device;
  int device_index;
} plait_cluster_t;

typedef int plait_operation_t;
enum {
  PLAIT_SEND = 0,
  PLAIT_RECV = 1,
  PLAIT_BROADCAST = 2,
  PLAIT_REDUCE = 3,
  PLAIT_ALL_REDUCE = 4,
  PLAIT_ALL_GATHER = 5,
  PLAIT_REDUCE_SCATTER = 6
};

/// With the meaning of plait/comm.h's function, in place too. A buffer that only the root uses may
/// be null elsewhere. What is only moved has the type PLAIT_UINT8.
typedef struct plait_library_call {
  const void* input;
  void* output;
  size_t count;  ///< Positive, and below 2^31.
  plait_operation_t operation;
  plait_type_t type;
  int reduction;  ///< Never an average or a scaled sum.
  int peer;       ///< Or the root. No rank sends to itself.
} plait_library_call_t;

/// What a library made of a window's memory. It starts as zeros, but for `peers`.
typedef struct plait_library_window {
  /// For each rank, where this one's device can load and store its buffer, or null. Ranks that
  /// reach each other reach the same others.
  void** peers;
  void* communicator;  ///< The library's own, such as an ncclComm_t.
  void* handle;        ///< Likewise, such as an ncclWindow_t. Null if it declined.
} plait_library_window_t;

typedef struct plait_library_adaptor {
  plait_adaptor_t head;
  /// The name of the device adaptor whose memory the calls take. Null for host memory.
  const char* device;

  /// `self` is this table. Reports a library that is missing. It has no timeout, so any wait must
  /// be brief and bounded. It comes before the other entries, and may come again.
  plait_failure_t (*load)(const plait_adaptor_t* self);
  /// Joining takes these two steps, each of which every rank of the cluster takes, on a thread that
  /// Plait abandons at the timeout. `addresses` has what each rank gave as its `address`.
  plait_failure_t (*open)(const plait_adaptor_t* self, const plait_cluster_t* cluster,
                          plait_bytes_t* address, void** library);
  plait_failure_t (*connect)(void* library, const plait_bytes_t* addresses);
  /// Waits for no other rank. Calls that are under way must touch no buffer after it returns.
  void (*close)(void* library);

  /// Whether the library has exactly this collective. The same on every rank. Every library has
  /// sends and receives. Only sums of half types may round otherwise than plait_reduce_t says.
  int (*supports)(void* library, plait_operation_t operation, plait_type_t type, int reduction);
  /// Starts the calls without waiting, after the work that `stream` has, which is null on the host.
  /// Collectives come first, in the same order on every rank. No send or receive may block another;
  /// those of one pair match in their order. Earlier calls have finished, and none of these uses
  /// what another writes. `calls` lasts only until this returns.
  plait_failure_t (*start)(void* library, const plait_library_call_t* calls, size_t count,
                           void* stream);
  /// Moves the calls on, and does not wait. They are done once they are finished or on the stream.
  /// It is called until the stream is idle too, so it can report their failure.
  plait_failure_t (*test)(void* library, int* done);

  /// Optional: the settings among which the tuner searches, such as "ALGO=Ring PROTO=LL". Null
  /// beyond the last.
  const char* (*variant)(const plait_adaptor_t* self, int index);

  /// Optional, as a group, for a library of device memory that has windows. In a collective, all
  /// ranks give the same place in a window, or none does.
  ///
  /// `memory` is null if this release has none. It may outlive `library`, so any thread frees it.
  plait_failure_t (*allocate_window)(void* library, size_t bytes, void** memory);
  void (*free_window)(const plait_adaptor_t* self, void* memory);
  /// A collective, with one size on all ranks. As with `start`, `test` says when it is done.
  plait_failure_t (*start_window)(void* library, void* memory, size_t bytes);
  plait_failure_t (*find_window)(void* library, const void* memory, plait_library_window_t* window);
  /// Waits for no other rank, but all close the same windows in one order. `close` ends the rest.
  plait_failure_t (*close_window)(void* library, const void* memory);
} plait_library_adaptor_t;

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*)

#endif  // PLAIT_LIBRARY_ADAPTOR_H_
