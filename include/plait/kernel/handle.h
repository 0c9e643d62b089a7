// The host's side of plait/kernel.h, for C99 and later. The rules of plait/comm.h hold here too.
#ifndef PLAIT_KERNEL_HANDLE_H_
#define PLAIT_KERNEL_HANDLE_H_

// NOLINTBEGIN(modernize-*): this is C.
#include "plait/window.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/// Numbers the layout of a handle and of all that it points to, which is compiled into kernels.
/// The library serves every layout up to its own.
#define PLAIT_KERNEL_LAYOUT 1

typedef struct plait_kernel_team {
  const int32_t* members;
  int32_t size;
  int32_t rank;
  int32_t number;
  int32_t needs_proxy;
} plait_kernel_team_t;

/// A window as kernels see it. Pass it to them by value. Its fields are private.
typedef struct plait_kernel_handle {
  uint32_t layout;
  uint32_t spins;
  uint64_t id;
  uint64_t bytes;
  const void* routes;
  void* desk;
  const void* vendor;  ///< What a vendor's device API needs, or null.
  plait_kernel_team_t teams[3];
} plait_kernel_handle_t;

/// Not a collective: a peer that runs no kernel needs no handle. `layout` is PLAIT_KERNEL_LAYOUT.
/// The handle is for kernels on the window's device or, if it has none, for CPU threads. A window
/// has one at a time, whose copies any number of kernels may use at once. An error leaves `handle`
/// as it was.
plait_status_t plait_kernel_open(plait_window_t window, int layout, plait_kernel_handle_t* handle);
/// Waits until the proxy has made all calls so far. Then returns what ended all calls, a failure or
/// the freeing of the window, or else the first usage error since this was last asked.
plait_status_t plait_kernel_error(const plait_kernel_handle_t* handle);
/// Waits likewise, and zeroes `handle`. No kernel may use a copy of it any more. It may come after
/// the window was freed. A zeroed handle is ignored. It closes the handle even if it returns an
/// error of its kernels, which it does if plait_kernel_error has not.
plait_status_t plait_kernel_close(plait_kernel_handle_t* handle);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*)

#endif  // PLAIT_KERNEL_HANDLE_H_
