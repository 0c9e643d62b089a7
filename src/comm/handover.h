#pragma once

#include <deque>
#include <optional>

#include "comm/fetch.h"
#include "comm/task.h"

namespace plait::comm {

/// Sends and receives between registered buffers, with one peer on another host.
///
/// The sender offers its buffer in the place of the first fragment. If a receive with a registered
/// buffer is open, the peer reads into that and then says so. Otherwise it declines, and the send
/// streams as usual.
class Handover {
 public:
  enum class Fate : uint8_t { kPending, kDeclined, kTaken };

  Handover(const Fabric& fabric, int peer);

  /// Of the oldest send, which the first call offers if it can.
  Fate fate_of(const Task& send);
  void end_send();

  static bool is_note(const Header& header) {
    return header.call.collective == Collective::kReceive;
  }
  /// Says whether it is an offer, which one of the next two must answer.
  bool hear(const Header& header, const std::byte* payload);
  /// False if the receive does not fit the offer, its buffer is not registered, or the peer has
  /// failed.
  bool take(const Task& receive);
  void decline() { say(Note::kDeclined); }
  /// True once, when the receive that was taken has finished.
  bool has_received();

  /// Says whether anything happened.
  bool advance();
  /// Whether the lane must be read.
  bool listens() const { return fate_ == Fate::kPending || into_; }
  /// Whether sends must wait. A fragment that the peer leaves unread would hold a note up.
  bool holds_lane() const { return !notes_.empty() || is_closing(); }
  /// Whether all is read, and the lane must be left alone until the peer has been told.
  bool is_closing() const { return into_ && fetch_.is_done(); }

 private:
  struct Note {
    enum Kind : uint64_t { kOffer, kDeclined, kReading, kTaken };

    Kind kind;
    Call call = {};
    Location location = {};
  };

  void say(Note::Kind kind) { notes_.push_back({{kind}, 0}); }

  const Fabric& fabric_;
  const int peer_;
  Transport& transport_;
  RemoteMemory& memory_;
  std::deque<std::pair<Note, int>> notes_;  // To be posted, with their tags.

  std::optional<Fate> fate_;
  std::shared_ptr<const Registration> offered_;

  Note offer_ = {};
  std::shared_ptr<const Registration> into_;
  Fetch fetch_;
  Clock::time_point reported_;
};

}  // namespace plait::comm
