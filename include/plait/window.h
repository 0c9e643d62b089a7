// Symmetric windows, and one-sided calls on them. The rules of plait/comm.h hold here too, but
// sizes and offsets are in bytes.
//
// A window is one buffer on each rank, all of one size. Any rank reads and writes any other's,
// which need not make a call. One rank's calls for one window and peer take effect in their order,
// so a signal never arrives before what was put there earlier.
#ifndef PLAIT_WINDOW_H_
#define PLAIT_WINDOW_H_

// NOLINTBEGIN(modernize-*): this is C.
#include "plait/comm.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/// Never 0, and never given out twice: the use of a freed one is a usage error.
typedef uint64_t plait_window_t;

// --- Opening and freeing ---
//
// Opening is a collective. If any rank cannot, or the sizes differ, all get a usage error. A rank
// with a device has its window, and the buffers of its calls, in that device's memory.

/// The memory is zeroed.
plait_status_t plait_window_alloc(plait_comm_t comm, size_t bytes, void** memory,
                                  plait_window_t* window);
/// The caller's memory keeps its address and contents. No thread may write it during this call or
/// plait_window_free. Other ranks can map it only if it is whole pages of private host memory.
plait_status_t plait_window_register(plait_comm_t comm, void* memory, size_t bytes,
                                     plait_window_t* window);
/// Waits until this rank's started calls on it have finished or failed. It is no collective, and
/// may come after the communicator was destroyed. No peer touches the memory afterwards: one that
/// tries gets a usage error, at the latest from its next flush. No other thread may be using the
/// window. 0 is ignored.
plait_status_t plait_window_free(plait_window_t window);
/// Where this rank can load and store the buffer of `peer`, or null if it cannot.
plait_status_t plait_window_peer(plait_window_t window, int peer, void** memory);
/// If the cluster's library made the window, that library's own communicator and window, such as an
/// ncclComm_t and an ncclWindow_t, else nulls. Use them only while no call of Plait's is under way.
plait_status_t plait_window_native(plait_window_t window, void** communicator, void** handle);

// --- One-sided calls ---
//
// `peer` may be the caller. `request` and the communicator's stream work as for a collective, but
// these calls run beside collectives, and are refused inside a group.

/// Done when `input` may be changed, which may be before it has landed.
plait_status_t plait_put(const void* input, size_t bytes, plait_window_t window, int peer,
                         size_t offset, plait_request_t* request);
/// Done when `output` is filled.
plait_status_t plait_get(void* output, size_t bytes, plait_window_t window, int peer, size_t offset,
                         plait_request_t* request);
/// Stores 8 bytes, at a multiple of 8. In aligned host memory nobody can see half of them.
plait_status_t plait_put_value(uint64_t value, plait_window_t window, int peer, size_t offset,
                               plait_request_t* request);

/// In each window, a rank has this many counters for each peer. They start at 0, and only rise.
#define PLAIT_SIGNALS 64

/// Adds 1 to the counter `signal` that `peer` has for this rank.
plait_status_t plait_signal(plait_window_t window, int peer, int signal, plait_request_t* request);
/// A put and then a signal, as one message.
plait_status_t plait_put_signal(const void* input, size_t bytes, plait_window_t window, int peer,
                                size_t offset, int signal, plait_request_t* request);
/// Done when `peer` has given `signal` at least `count` times in all. With a request it holds up no
/// later call, except through a stream.
plait_status_t plait_wait_signal(plait_window_t window, int peer, int signal, uint64_t count,
                                 plait_request_t* request);

enum { PLAIT_ALL_PEERS = -1 };

/// Done when all of this rank's earlier calls for `peer`, or for PLAIT_ALL_PEERS, have taken
/// effect.
plait_status_t plait_flush(plait_window_t window, int peer, plait_request_t* request);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*)

#endif  // PLAIT_WINDOW_H_
