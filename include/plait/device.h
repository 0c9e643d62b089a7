// Plait's collectives on the memory of a device. The rules of plait/comm.h hold here too.
#ifndef PLAIT_DEVICE_H_
#define PLAIT_DEVICE_H_

// NOLINTBEGIN(modernize-*): this is C.
#include "plait/device_adaptor.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct plait_device* plait_device_t;

/// `adaptor` is a name, such as "cuda", "hip" or "opencl", or the path of a plugin.
plait_status_t plait_device_count(const char* adaptor, int* count);
plait_status_t plait_device_open(plait_device_t* device, const char* adaptor, int index);
/// Free its memory first. Its communicators may outlive it. A null `device` is ignored.
plait_status_t plait_device_close(plait_device_t device);

/// Where the device's own runtime gives addresses, as cudaMalloc does, those serve as well.
plait_status_t plait_device_alloc(plait_device_t device, size_t bytes, void** memory);
/// A null `memory` is ignored.
plait_status_t plait_device_free(plait_device_t device, void* memory);
/// Done on return. It takes any host memory, and waits for no stream of the caller's.
plait_status_t plait_device_copy(plait_device_t device, void* to, const void* from, size_t bytes,
                                 plait_direction_t direction);
/// For all else, such as streams: the adaptor's table, and the first argument of its entries.
plait_status_t plait_device_table(plait_device_t device, const plait_device_adaptor_t** table,
                                  void** handle);

/// As plait_comm_init, but the buffers of all this rank's calls are memory of `device`. Other ranks
/// may have other kinds of device, or none. Its parts and survivors keep the device. On it
/// plait_mem_register takes device memory, for networks that read it; plait_mem_alloc gives host
/// memory, which its calls cannot use.
plait_status_t plait_comm_init_on(plait_comm_t* comm, int size, const char* id, int rank,
                                  int64_t timeout_ms, plait_device_t device);

/// What a new communicator has. Its calls then need their buffers to be ready. Null is a stream.
#define PLAIT_NO_STREAM ((void*)-1)  // NOLINT(performance-no-int-to-ptr)

/// Orders later calls on `stream`: each starts after the work that the stream has, and work that it
/// gets after the call starts after that, also if the call has a request. So a send and a receive
/// that need each other need a group, which takes the stream at its end. A failure frees the
/// stream.
plait_status_t plait_comm_set_stream(plait_comm_t comm, void* stream);

typedef int plait_counter_t;
enum {
  PLAIT_STAGED_BYTES = 0,  ///< Copied between this rank's device and the host.
  PLAIT_LIBRARY_CALLS = 1  ///< Collectives that went through its cluster's library.
};

/// Since the communicator was made.
plait_status_t plait_comm_counter(plait_comm_t comm, plait_counter_t counter, uint64_t* value);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*)

#endif  // PLAIT_DEVICE_H_
