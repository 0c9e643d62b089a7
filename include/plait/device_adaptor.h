// The table for a kind of device.
//
// Device memory has addresses, to which Plait adds offsets but which it never reads or writes
// itself. A stream is the runtime's own, such as a cudaStream_t, so users can pass theirs.
// Null is the device's default stream.
//
// Any thread may call any entry, so each must select its device first, and may leave it selected.
// Several may do so at once, but not with the same stream or event.
#ifndef PLAIT_DEVICE_ADAPTOR_H_
#define PLAIT_DEVICE_ADAPTOR_H_

// NOLINTBEGIN(modernize-*): this is C.
#include "plait/adaptor.h"

#ifdef __cplusplus
extern "C" {
#endif

/// It starts as zeros.
typedef struct plait_device_info {
  char model[128];
  char pci[32];     ///< Such as "0000:3b:00.0", if it is known.
  int has_ipc;      ///< Whether export_memory works on this device.
  int has_dmabuf;   ///< Likewise export_dmabuf.
  int shuns_holds;  ///< Whether holding a user's stream could hang this process, so none is held.
} plait_device_info_t;

typedef int plait_direction_t;
enum { PLAIT_TO_DEVICE = 0, PLAIT_TO_HOST = 1, PLAIT_WITHIN_DEVICE = 2 };

#define PLAIT_IPC_HANDLE_BYTES 256
#define PLAIT_MOST_SOURCES 8
/// In a plait_reduce_t only: a sum, in which the sources marked `scaled` are multiplied by
/// `factor`.
enum { PLAIT_SCALED_SUM = 5 };

/// Combines element i of the sources, from first to last, into element i of the target, which may
/// be one of them. All are aligned to their elements.
///
/// Values accumulate in the *wide* type. That is float32 for float16 and bfloat16. For an average
/// it is int32 for 8 and 16 bits, and the 64-bit type of the same sign for 32. Otherwise it is the
/// type itself. Narrowing rounds to nearest even, integers wrap, minimum and maximum keep a NaN,
/// and no product is fused with a sum. Of bool, sum and maximum are `or`, product and minimum
/// `and`. Which NaN a result is may differ from one kind of device to another.
typedef struct plait_reduce {
  const void* sources[PLAIT_MOST_SOURCES];
  void* target;
  size_t count;
  double factor;          ///< Converted to the wide type first; for integers through int64.
  uint32_t wide_sources;  ///< Bit i says that source i holds the wide type.
  uint32_t scaled;        ///< Likewise. No source is both.
  int source_count;       ///< From 1.
  int is_target_wide;
  int divisor;  ///< An average is the sum divided by this; of integers, rounded towards zero.
  plait_type_t type;
  int reduction;
} plait_reduce_t;

typedef struct plait_device_adaptor {
  plait_adaptor_t head;

  /// `self` is this table. These two report a runtime that is missing.
  plait_failure_t (*count)(const plait_adaptor_t* self, int* devices);
  plait_failure_t (*open)(const plait_adaptor_t* self, int index, plait_device_info_t* info,
                          void** device);
  void (*close)(void* device);

  /// `bytes` is positive. Both are aligned to at least 64 bytes.
  plait_failure_t (*allocate)(void* device, size_t bytes, void** memory);
  void (*free)(void* device, void* memory);
  /// Host memory that the device copies to and from at its best speed.
  plait_failure_t (*allocate_pinned)(void* device, size_t bytes, void** memory);
  void (*free_pinned)(void* device, void* memory);

  /// The work of a stream runs in order, and waits for that of no other stream unless told to.
  plait_failure_t (*create_stream)(void* device, void** stream);
  void (*destroy_stream)(void* device, void* stream);
  /// Only queues the copy. `bytes` is positive, the two do not overlap, and host memory is pinned.
  plait_failure_t (*copy)(void* device, void* stream, void* to, const void* from, size_t bytes,
                          plait_direction_t direction);

  plait_failure_t (*create_event)(void* device, void** event);
  void (*destroy_event)(void* device, void* event);
  /// From now on, the event is done once all that `stream` has been given so far is.
  plait_failure_t (*record)(void* device, void* event, void* stream);
  /// Does not wait. Reports work that failed.
  plait_failure_t (*test)(void* device, void* event, int* done);

  // The rest is optional, a group at a time.

  /// What `stream` is given later waits until the one call of `release`, from any thread. Without
  /// these, a call on a stream blocks its caller instead. No entry may wait for a stream that is
  /// held, as runtimes do that free memory or load a kernel.
  plait_failure_t (*hold)(void* device, void* stream, void** gate);
  void (*release)(void* device, void* gate);

  /// `reduce` only queues the kernel. What a device cannot reduce is staged through the host.
  int (*can_reduce)(void* device, plait_type_t type, int reduction);
  plait_failure_t (*reduce)(void* device, void* stream, const plait_reduce_t* work);

  /// Lets another process of this host use all of what `allocate` gave, from any of its devices.
  plait_failure_t (*export_memory)(void* device, void* memory, size_t bytes,
                                   char handle[PLAIT_IPC_HANDLE_BYTES]);
  plait_failure_t (*import_memory)(void* device, const char handle[PLAIT_IPC_HANDLE_BYTES],
                                   size_t bytes, void** memory);
  void (*close_import)(void* device, void* memory);

  /// A DMA-BUF in which `memory` starts at `offset`, for a NIC. The caller closes it.
  plait_failure_t (*export_dmabuf)(void* device, void* memory, size_t bytes, int* descriptor,
                                   uint64_t* offset);

  /// For a runtime whose kernels take no addresses: the object, such as a cl_mem, that holds this.
  plait_failure_t (*find_buffer)(void* device, const void* memory, void** buffer, size_t* offset);

  /// Pins whole pages of the host's, private or shared, which kernels then find at `address`. While
  /// one runs, it and the host can see each other's stores. No page is mapped twice at a time.
  /// `unmap_host` may wait for every stream, and never comes while Plait holds one.
  plait_failure_t (*map_host)(void* device, void* memory, size_t bytes, void** address);
  void (*unmap_host)(void* device, void* memory);

  /// For a device that compiles CUDA's or HIP's C++17, without fusing products with sums. `source`
  /// includes no file, and `name` is that of an extern "C" kernel in it, which lasts until `close`.
  /// Loading may wait for every stream. `launch` only queues it, and `arguments` point to its own.
  plait_failure_t (*load_kernel)(void* device, const char* source, const char* name, void** kernel);
  plait_failure_t (*launch)(void* device, void* stream, void* kernel, int blocks, int threads,
                            void** arguments);

  /// As `allocate`, where that gives memory in which a running kernel may miss the writes of other
  /// devices and of copies. Windows use it. `free` and the exports take it too.
  plait_failure_t (*allocate_coherent)(void* device, size_t bytes, void** memory);
} plait_device_adaptor_t;

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*)

#endif  // PLAIT_DEVICE_ADAPTOR_H_
