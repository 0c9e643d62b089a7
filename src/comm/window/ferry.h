#pragma once

#include <cstdint>
#include <deque>
#include <set>
#include <string>

#include "comm/transport.h"
#include "comm/window/dock.h"

namespace plait::comm {

/// Carries one-sided calls to and from one peer as messages, without ever waiting.
///
/// Both sides read all that arrives, and queue their answers, so neither can block the other. The
/// answer to a get is read from the window as it leaves; so that it holds nothing later, a write
/// waits until the gets before it are over.
class Ferry {
 public:
  /// `is_far` unless the transport is shared memory.
  Ferry(Transport& transport, bool is_far, int peer, std::string name, Dock& dock);

  /// Any call but a wait. It ends among the dock's finished ones.
  void add(Parcel parcel) { queued_.push_back(std::move(parcel)); }
  /// Each says whether anything happened.
  bool send();
  bool receive();

  /// Whether anything has yet to leave.
  bool has_backlog() const;
  /// Whether all that the peer will ever send has been read.
  bool has_ended() const { return transport_.has_ended(lane_, peer_); }
  /// Rises with each message.
  uint64_t progress() const { return messages_; }
  /// Rises while the peer puts much, which may be why its signal is late.
  uint64_t long_writes() const { return long_writes_; }
  /// The call that the others wait for, if there is any.
  Parcel* oldest();
  /// Hands all calls to the dock as they are.
  void abandon();

  bool peer_has_freed(const Window& window) const { return freed_.contains(window.number()); }
  /// Tells the peer that this rank has freed it.
  void forget(const Window& window);
  /// Asks the peer to confirm all writes, and confirms its own, for a rank that is leaving.
  void settle_up();
  bool is_settled() const { return confirmed_ == written_ && !has_backlog(); }

 private:
  enum class Word : uint16_t {
    kWrite,
    kStore,
    kRead,
    kAsk,      // For a kConfirm.
    kData,     // These two answer a kRead.
    kDeny,     //
    kConfirm,  // Its offset counts the writes and stores that were handled.
    kDropped,  // One of them met a freed window.
    kFreed,
    kRaise,  // A write that only adds its payload to a counter.
  };

  // A message, or as an answer a run of them.
  struct Slip {
    Word word = Word::kAsk;
    uint32_t window = 0;
    uint64_t offset = 0;
    size_t bytes = 0;
    int signal = kNoSignal;
    bool asks = false;  // A write that is a kAsk too.

    bool operator==(const Slip&) const = default;
  };

  bool post(const Slip& slip, const Source& payload = {});
  bool send_answer();
  bool send_call();
  bool send_write(Parcel& parcel);
  bool retire();
  void answer(const Slip& slip);
  void accept(const Slip& slip, const std::byte* payload);
  void accept_call(const Slip& slip, const std::byte* payload);
  void accept_data(const Slip& slip, const std::byte* payload);
  void finish(std::deque<Parcel>& parcels, bool is_refused);
  void expect(bool makes_sense) const;

  Transport& transport_;
  const Lane lane_;
  const size_t fragment_;
  const int peer_;
  const std::string name_;
  Dock& dock_;

  std::deque<Parcel> queued_;
  std::deque<Parcel> gets_;    // Asked for.
  std::deque<Parcel> posted_;  // Writes that have yet to leave, and flushes.
  std::deque<Slip> answers_;
  uint64_t written_ = 0;  // These three count this rank's writes,
  uint64_t asked_ = 0;
  uint64_t confirmed_ = 0;
  uint64_t handled_ = 0;  // and this the peer's.
  uint64_t messages_ = 0;
  uint64_t calls_since_flush_ = 0;   // Those that write,
  uint64_t calls_before_flush_ = 0;  // and as many before the last flush.
  uint64_t long_writes_ = 0;
  std::set<uint32_t> freed_;    // By the peer, of the windows that this rank still has.
  std::set<uint32_t> dropped_;  // Those of them that have missed a write.
};

}  // namespace plait::comm
