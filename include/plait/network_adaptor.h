// The table for a network between hosts.
//
// A *port* is one interface of this host, and a *link* carries packets between a port and one of a
// peer's. Plait retransmits, spreads traffic over links, and notices dead links and lost peers, so
// an adaptor need do none of that. No entry waits for a peer.
//
// One thread at a time uses a port and its links, though not always the same one. A process may
// open an interface several times, on several threads. A forked child calls nothing.
#ifndef PLAIT_NETWORK_ADAPTOR_H_
#define PLAIT_NETWORK_ADAPTOR_H_

// NOLINTBEGIN(modernize-*): this is C.
#include "plait/adaptor.h"

#ifdef __cplusplus
extern "C" {
#endif

/// Of an address or a key.
#define PLAIT_MOST_ADDRESS_BYTES 65536

/// It starts as zeros.
typedef struct plait_link_info {
  size_t longest_packet;  ///< At least 512. Plait sends none above 65536.
  int is_reliable;        ///< Whether packets arrive once and in order while the link works.
} plait_link_info_t;

/// What Plait sleeps on. It starts as zeros.
typedef struct plait_watch {
  int descriptor;  ///< Readable once the link has work. Links may share one.
  int wants_room;  ///< Whether it also has work once the descriptor is writable.
  int is_ready;    ///< Whether it has work now that the descriptor may not show.
} plait_watch_t;

typedef struct plait_memory {
  void* address;
  size_t bytes;        ///< Positive.
  const char* device;  ///< The name of its device adaptor. Null for host memory.
  int dmabuf;          ///< A descriptor that is lent for the call, or -1.
  uint64_t offset;     ///< Of `address` in that.
} plait_memory_t;

typedef struct plait_read {
  void* to;
  void* registration;  ///< That holds `to`, on the link's port.
  uint64_t from;       ///< An address of the peer's.
  plait_bytes_t key;   ///< That the port at the other end gave for it.
  size_t bytes;        ///< Positive, and at most 2^30.
} plait_read_t;

typedef struct plait_network_adaptor {
  plait_adaptor_t head;

  /// `self` is this table. `interface` is such as "ib0", and `ip` its address in digits. Reports a
  /// library or a NIC that is missing.
  plait_failure_t (*open)(const plait_adaptor_t* self, const char* interface, const char* ip,
                          void** port);
  /// Its links are closed and its memory is deregistered.
  void (*close)(void* port);

  /// Both ends take these two steps, link by link in the same order, and neither sends before both
  /// are done. `address` goes to the peer over `connection`, a non-blocking TCP socket between the
  /// two ports on which the peer has shown the group's token. To keep that, duplicate it.
  plait_failure_t (*open_link)(void* port, int is_for_memory, plait_bytes_t* address, void** link);
  plait_failure_t (*connect)(void* link, plait_bytes_t address, int connection,
                             plait_link_info_t* info);
  /// Reads on it, by either end, must touch no memory of this process afterwards.
  void (*close_link)(void* link);

  // A failure of `send`, `receive`, `read` or `test` ends the link for good. An empty one says that
  // the peer has closed it.

  /// Copies the packet, or sets `*taken` to 0. The link then has work once there is room.
  plait_failure_t (*send)(void* link, plait_bytes_t packet, int* taken);
  /// Does the link's work. Gives the next whole packet, which lasts until the link's next
  /// `receive`, or leaves `packet` null.
  plait_failure_t (*receive)(void* link, plait_bytes_t* packet);
  /// Is called often, and changes nothing.
  void (*watch)(void* link, plait_watch_t* watch);

  // The rest is optional, a group at a time.

  /// With these, each link has a twin that `is_for_memory`. It carries reads and no packets.
  /// Registered memory may be read by peers that have its `key`, and be written by `read`.
  plait_failure_t (*register_memory)(void* port, const plait_memory_t* memory, plait_bytes_t* key,
                                     void** registration);
  void (*deregister_memory)(void* port, void* registration);
  /// Only starts it. A link has at most PLAIT_MOST_READS unfinished.
  plait_failure_t (*read)(void* link, const plait_read_t* read);
  /// Does the link's work, and counts its oldest reads that have finished since the last call.
  plait_failure_t (*test)(void* link, int* finished);
} plait_network_adaptor_t;

#define PLAIT_MOST_READS 8

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*)

#endif  // PLAIT_NETWORK_ADAPTOR_H_
