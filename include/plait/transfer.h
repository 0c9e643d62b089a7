// Transfers between processes that come and go, with no communicator. The rules of plait/comm.h
// hold here too, but sizes and offsets are in bytes, and a failure concerns only its own peer.
#ifndef PLAIT_TRANSFER_H_
#define PLAIT_TRANSFER_H_

// NOLINTBEGIN(modernize-*): this is C.
#include "plait/device.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

// --- Engines ---

/// Listens, and has a thread that serves its peers.
typedef struct plait_engine* plait_engine_t;

/// `name` is what peers' errors call it: up to 64 printable ASCII characters, or null for its host
/// and process. A peer that owes an answer and is silent for `timeout_ms` loses its connection.
plait_status_t plait_engine_create(plait_engine_t* engine, const char* name, plait_reach_t reach,
                                   int64_t timeout_ms);
/// Fails the transfers under way, and deregisters all memory. No other thread may be using
/// `engine`. A null one is ignored.
plait_status_t plait_engine_destroy(plait_engine_t engine);
/// One printable word, which lasts as long as the engine. Whoever has it can connect.
plait_status_t plait_engine_address(plait_engine_t engine, const char** address);

// --- Regions ---

/// Random. A peer that has it can read and write the region.
typedef struct {
  uint8_t bytes[16];
} plait_key_t;

/// `device` is null for host memory.
plait_status_t plait_engine_register(plait_engine_t engine, void* memory, size_t bytes,
                                     plait_device_t device, plait_key_t* key);
/// Waits for no peer, and none touches the memory afterwards. Transfers that still need it fail.
plait_status_t plait_engine_deregister(plait_engine_t engine, const plait_key_t* key);

// --- Peers ---

/// One end of a connection, on which both ends can start transfers. Never 0, and never given out
/// twice by one engine.
typedef uint64_t plait_peer_t;

plait_status_t plait_engine_connect(plait_engine_t engine, const char* address, plait_peer_t* peer);
/// Fails the connection's transfers under way. A connection that has ended needs no such call.
plait_status_t plait_engine_disconnect(plait_engine_t engine, plait_peer_t peer);
/// Returns the failure that ended the connection, if it has ended.
plait_status_t plait_engine_check(plait_engine_t engine, plait_peer_t peer);

// --- Transfers ---
//
// These calls return at once, and one end's transfers take effect in their order. If a piece has a
// wrong key or leaves its region, no piece is moved: plait_transfer_wait returns a usage error, and
// the connection stays usable.

#define PLAIT_MOST_PIECES 65536
#define PLAIT_LONGEST_NOTICE 1048576

/// Bytes of this process, and their place in a peer's region. They need no registration, but must
/// be ready, and be left alone until the transfer is done.
typedef struct {
  void* memory;
  size_t bytes;
  plait_device_t device;  ///< Null for host memory.
  plait_key_t key;
  uint64_t offset;
} plait_piece_t;

typedef struct plait_transfer* plait_transfer_t;

/// Done when all pieces have landed. Then, and only then, the peer gets the notice, unless that is
/// empty. `pieces` and `notice` are copied before the call returns, and may be null if empty.
plait_status_t plait_engine_write(plait_engine_t engine, plait_peer_t peer,
                                  const plait_piece_t* pieces, size_t count, const void* notice,
                                  size_t notice_bytes, plait_transfer_t* transfer);
plait_status_t plait_engine_read(plait_engine_t engine, plait_peer_t peer,
                                 const plait_piece_t* pieces, size_t count,
                                 plait_transfer_t* transfer);
/// The notice, of at least one byte, arrives once every earlier transfer is done or has failed.
plait_status_t plait_engine_notify(plait_engine_t engine, plait_peer_t peer, const void* notice,
                                   size_t bytes, plait_transfer_t* transfer);

/// Takes the oldest notice, which lasts until this thread asks again. `*peer` is its sender, or 0
/// if none came within `timeout_ms`, which may be 0. An empty notice tells that a connection has
/// ended, if this engine made it or has had a notice on it.
plait_status_t plait_engine_receive(plait_engine_t engine, int64_t timeout_ms, plait_peer_t* peer,
                                    const void** notice, size_t* bytes);

/// Sets `done` to 1 if plait_transfer_wait would return at once, and otherwise to 0.
plait_status_t plait_transfer_test(plait_transfer_t transfer, int* done);
/// Waits for `transfer`, frees it and returns its status. Every transfer needs exactly one such
/// call, which may come after its engine was destroyed.
plait_status_t plait_transfer_wait(plait_transfer_t transfer);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*)

#endif  // PLAIT_TRANSFER_H_
