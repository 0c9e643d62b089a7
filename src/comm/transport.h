#pragma once

#include <poll.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "comm/call.h"
#include "comm/status.h"

namespace plait::comm {

class RemoteMemory;

/// Messages keep their order within a lane, and a full lane never holds up the other.
enum class Lane : uint8_t { kCollective, kPointToPoint };
inline constexpr int kLanes = 2;

struct Header {
  Call call;
  uint32_t label = 0;  ///< The collective's number, or the tag of a send.
  uint32_t bytes = 0;  ///< Of the payload.
};

/// Null where no message has arrived. The payload is aligned to eight bytes.
struct Message {
  const Header* header = nullptr;
  const std::byte* payload = nullptr;
  bool on_device = false;

  explicit operator bool() const { return header != nullptr; }
};

/// On the collective lane a transport takes this much before any receiver has released anything:
/// bytes over all peers, where a message counts once, rounded up to 64; and messages for each peer.
inline constexpr size_t kWindowBytes = size_t{2} << 20;
inline constexpr size_t kWindowMessages = 16;
/// No payload is longer, on the collective and on the point-to-point lane.
inline constexpr size_t kLongestPayload = kWindowBytes / 2;
inline constexpr size_t kLongestFragment = size_t{64} << 10;

/// Carries messages between this rank and some of its peers, and tells how those peers are. Nothing
/// here waits, and a lost peer is no exception: its messages just stop. Bytes from a peer that make
/// no sense are one, an Error that names the peer.
///
/// The first two groups of functions are for one thread at a time, the last for any.
class Transport {
 public:
  virtual ~Transport() = default;

  /// Room for one payload to all of `peers`, aligned to eight bytes, or null if there is none now.
  /// It lasts until the next `reserve` or `post` on this transport, and need not be used. On the
  /// point-to-point lane there is one peer, and what other peers have not read does not matter.
  virtual std::byte* reserve(Lane lane, std::span<const int> peers, size_t bytes) = 0;
  /// Whether it has the next, which gives up to `kLongestPayload` in the memory of this rank's
  /// device. Only that room can then be posted, and peers may get such messages on any call.
  virtual bool reaches_devices() const { return false; }
  virtual std::byte* reserve_on_device(Lane /*lane*/, std::span<const int> /*peers*/,
                                       size_t /*bytes*/) {
    return nullptr;
  }
  /// Whether that room is best written past the caches.
  virtual bool prefers_streaming() const { return false; }
  /// Follows a successful `reserve` with the same arguments. `payload` is that room or any other
  /// memory, which is free again on return.
  virtual void post(Lane lane, std::span<const int> peers, const Header& header,
                    const std::byte* payload) = 0;
  /// Pushes posted messages on. Says whether any byte moved.
  virtual bool flush() = 0;
  /// Whether all that was posted on `lane` to `peer` is on its way and needs no more calls.
  virtual bool is_flushed(Lane lane, int peer) const = 0;
  /// The oldest message from `peer` not yet released. It stays in place until then.
  virtual Message peek(Lane lane, int peer) = 0;
  virtual void release(Lane lane, int peer) = 0;
  /// Whether `peek` has reached the end of all that `peer` will ever send on `lane`.
  virtual bool has_ended(Lane lane, int peer) = 0;

  /// Adds descriptors that become ready when a `reserve`, `flush` or `peek` that failed since the
  /// last `disarm` may succeed, or a peer announces something. The caller tries once more between
  /// `arm` and its sleep.
  virtual void arm(std::vector<pollfd>& descriptors) = 0;
  virtual void disarm() = 0;

  /// The latest that is known of `peer`.
  virtual Status status(int peer) const = 0;
  /// Asks `peer` for news, which a later `status` gives. A busy peer answers; a frozen one cannot.
  virtual void ask(int peer) = 0;
  /// Tells every peer this rank's status now. It is told once more as the transport is destroyed.
  virtual void announce() = 0;
  /// Null unless it can read its peers' registered buffers.
  virtual RemoteMemory* remote_memory() const { return nullptr; }
};

}  // namespace plait::comm
