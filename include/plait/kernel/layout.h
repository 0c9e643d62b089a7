// What kernels and their proxy share in host memory. It is private, but built programs rely on it:
// any change needs a new PLAIT_KERNEL_LAYOUT.
#ifndef PLAIT_KERNEL_LAYOUT_H_
#define PLAIT_KERNEL_LAYOUT_H_

#include "plait/kernel/handle.h"

namespace plait::kernel {

/// Of a window: for each peer, for each team, and for each peer and direction.
inline constexpr int kSignals = 64;
inline constexpr int kBarriers = 48;
inline constexpr int kChannels = 16;
inline constexpr int kAllPeers = -1;

namespace layout {

// The counters that a rank has for a peer: the signals, each team's barriers, then the channels.
// A rank signals itself in a barrier too, and so counts those that it has entered.
inline constexpr int kTeams = 3;
inline constexpr int kFirstBarrier = kSignals;
inline constexpr int kFirstChannel = kFirstBarrier + kTeams * kBarriers;
/// A receiver adds its offset to kPlace, which the sender clears, and then its size plus 1 to
/// kSize. The sender adds 1 to kVerdict, or if its own size differs, that plus 2. The reader of
/// either keeps what it last saw in the next counter.
enum ChannelCounter : int { kPlace, kSize, kSizeSeen, kVerdict, kVerdictSeen, kChannelCounters };
inline constexpr int kCounters = kFirstChannel + kChannels * kChannelCounters;

struct Route {
  char* data;               ///< Null, like the next, if only the proxy reaches the peer.
  uint64_t* outgoing;       ///< The peer's counters for this rank.
  uint64_t* incoming;       ///< This rank's for the peer.
  const uint64_t* is_open;  ///< 0 once the peer is known to have freed the window.
};

enum class Call : uint32_t {
  kPut,
  kGet,
  kPutValue,
  kSignal,
  kPutSignal,
  kWaitSignal,
  kFlush,
  kBarrier,  ///< As an order: a flush of what was put or got in the team numbered `peer`.
  kSend,
  kRecv,
  kPointer,
  kSignalCount
};

/// A call that the proxy makes for a kernel.
struct Order {
  Call call;
  int32_t peer;
  int32_t counter;
  const void* memory;
  uint64_t bytes;
  uint64_t offset;
  uint64_t value;  ///< What is stored, or added to the counter.
};

struct alignas(64) Slot {
  uint64_t turn;     ///< Its order's ticket plus 1, once that is written.
  uint64_t refused;  ///< Likewise, of its last order that was waited for and had a usage error.
  Order order;
};

/// A wait that has become long.
struct Watch {
  uint64_t state;  ///< 0 if it is free, 1 while it is written, then a number of its own.
  uint64_t peer;
  uint64_t counter;
  uint64_t count;
};

enum class Fault : uint32_t {
  kPeer,
  kSignal,  ///< `first` is the number, as in the next two.
  kBarrier,
  kChannel,
  kBounds,     ///< `first` bytes at the offset `second`.
  kAlignment,  ///< Of the offset `first`.
  kNull,       ///< A buffer of `first` bytes.
  kFreed,      ///< By `peer`.
  kSizes       ///< This rank's are `first` bytes, and the peer's `second`.
};

struct Mistake {
  Call call;
  Fault fault;
  int32_t peer;
  uint64_t first;
  uint64_t second;
};

inline constexpr int kSlots = 256;
inline constexpr int kWatches = 64;

/// It starts as zeros.
struct Desk {
  alignas(64) uint64_t failure;  ///< The status with which all calls end from now on.
  alignas(64) uint64_t served;   ///< All orders with a lower ticket are done.
  alignas(64) uint64_t tickets;
  uint64_t watched;
  uint32_t is_asleep;                  ///< The proxy's futex.
  alignas(64) uint64_t mistake_state;  ///< 0 if there is none, 1 while it is written, then 2.
  Mistake mistake;
  Watch watches[kWatches];
  Slot slots[kSlots];
};

}  // namespace layout
}  // namespace plait::kernel

#endif  // PLAIT_KERNEL_LAYOUT_H_
