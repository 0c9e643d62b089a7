// The imitation of an accelerator behind every stand-in runtime. Its memory faults when the host
// touches it, and each stream is a thread. Statuses are numbered as in CUDA.
#pragma once

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

enum { kDevices = 8 };
enum {
  kFine = 0,
  kInvalid = 1,
  kNoMemory = 2,
  kNoSuchDevice = 101,
  kBadHandle = 400,
  kNotReady = 600,
  kUnsupported = 801
};
enum { kHostToHost, kHostToDevice, kDeviceToHost, kDeviceToDevice, kAnyDirection };

const char* machine_words(int status);
/// A thread starts on device 0.
int machine_select(int device);
int machine_current(void);
int machine_pci(char* text, int size, int device);

int machine_allocate(void** memory, size_t bytes);
int machine_allocate_pinned(void** memory, size_t bytes);
/// As with real runtimes, these two and machine_close_import first wait for every stream.
int machine_free(void* memory);
int machine_free_pinned(void* memory);
int machine_is_pinned(const void* memory);
/// Pins whole pages, none of them twice. Unregistering first waits for every stream.
int machine_register(void* memory, size_t bytes);
int machine_unregister(void* memory);
/// Where kernels find pinned memory. The host cannot touch it there.
int machine_map(void** address, void* memory);
/// Where the host finds `bytes` that the current device can reach. Null if it has none there.
char* machine_reach(const void* memory, size_t bytes);
int machine_range(void** start, size_t* bytes, const void* memory);

/// A handle is one number.
int machine_export(uint64_t* handle, void* memory);
int machine_import(void** memory, uint64_t handle);
int machine_close_import(void* memory);
/// A file to map, of whole pages from the start of an allocation.
int machine_export_file(int* file, const void* memory, size_t bytes);

/// A null stream is the current device's default one.
int machine_create_stream(void** made);
int machine_destroy_stream(void* stream);
int machine_is_own_stream(void* stream);
int machine_synchronize(void* stream);
int machine_call(void* stream, void (*function)(void*), void* argument);
int machine_wait_for_word(void* stream, const uint64_t* word, uint64_t value);
int machine_copy(void* stream, void* to, const void* from, size_t bytes, int direction);

int machine_create_event(void** made);
int machine_destroy_event(void* event);
int machine_record(void* event, void* stream);
int machine_query(void* event);
int machine_wait_for_event(void* stream, const void* event);

#pragma GCC visibility pop
