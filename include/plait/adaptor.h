// What all adaptors share. An adaptor is a C table that joins Plait to a kind of device, a
// collective library or a network; see device_adaptor.h, library_adaptor.h and network_adaptor.h.
//
// A plugin is a shared library that exports plait_adaptor_entry. It need not link to Plait, and is
// never unloaded. One that was built against this header works with every later release: tables
// only gain optional entries, at their end, and no other structure ever changes. Constants may be
// added, so an adaptor must deny a type, reduction or operation that it does not know.
#ifndef PLAIT_ADAPTOR_H_
#define PLAIT_ADAPTOR_H_

// NOLINTBEGIN(modernize-*): this is C.
#include "plait/comm.h"

#ifdef __cplusplus
extern "C" {
#endif

#define PLAIT_ADAPTOR_VERSION 1

typedef int plait_adaptor_kind_t;
enum { PLAIT_DEVICE_ADAPTOR = 0, PLAIT_LIBRARY_ADAPTOR = 1, PLAIT_NETWORK_ADAPTOR = 2 };

/// The start of every table.
typedef struct plait_adaptor {
  uint32_t version;  ///< PLAIT_ADAPTOR_VERSION
  uint32_t bytes;    ///< The size of the whole table.
  const char* name;  ///< One word. Ranks take adaptors with one name to work together.
} plait_adaptor_t;

/// What an entry returns: null, or a sentence that names the cause of its failure. The text must
/// last until the same thread next calls the adaptor.
typedef const char* plait_failure_t;

/// Bytes that one rank's adaptor tells another's, such as an address. They belong to their author,
/// and are copied before it is next called.
typedef struct plait_bytes {
  const void* data;
  size_t size;
} plait_bytes_t;

/// The plugin's table of that `kind`, or null if it has none. `name` tells apart the adaptors of a
/// plugin that has several, and is "" if the user gave a path.
__attribute__((visibility("default"))) const plait_adaptor_t* plait_adaptor_entry(
    plait_adaptor_kind_t kind, const char* name);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*)

#endif  // PLAIT_ADAPTOR_H_
