#include "comm/handover.h"

#include <cstring>

namespace plait::comm {
namespace {

// A long read must not look like a stall to the sender.
constexpr auto kBetweenReports = std::chrono::milliseconds(50);

}  // namespace

Handover::Handover(const Fabric& fabric, int peer)
    : fabric_(fabric),
      peer_(peer),
      transport_(fabric.to(peer)),
      memory_(*transport_.remote_memory()),
      fetch_(fabric) {}

Handover::Fate Handover::fate_of(const Task& send) {
  if (!fate_) {
    const size_t bytes = send.call.bytes();
    auto [registration, location] =
        send.call.collective == Collective::kSend && bytes >= RemoteMemory::kLeastBytes
            ? memory_.directory().find(send.input, bytes, send.on_device)
            : Directory::Found();
    offered_ = std::move(registration);
    fate_ = offered_ ? Fate::kPending : Fate::kDeclined;
    if (offered_) {
      notes_.push_back({{Note::kOffer, send.call, location}, send.tag});
    }
  }
  return *fate_;
}

void Handover::end_send() {
  memory_.calls += fate_ == Fate::kTaken ? 1 : 0;
  fate_.reset();
  offered_.reset();
}

bool Handover::hear(const Header& header, const std::byte* payload) {
  Note note = {};
  std::memcpy(&note, payload, std::min<size_t>(sizeof note, header.bytes));
  if (header.bytes != sizeof note || note.kind > Note::kTaken ||
      (note.kind == Note::kOffer ? into_ != nullptr : fate_ != Fate::kPending)) {
    fail("receive", "A note from ", fabric_.group().name(peer_), " makes no sense. Give every ",
         "rank the same build of Plait.");
  }
  if (note.kind == Note::kOffer) {
    offer_ = note;
  } else if (note.kind != Note::kReading) {
    fate_ = note.kind == Note::kTaken ? Fate::kTaken : Fate::kDeclined;
  }
  return note.kind == Note::kOffer;
}

bool Handover::take(const Task& receive) {
  const Call& call = receive.call;
  const size_t bytes = call.bytes();
  if (call.type == offer_.call.type && call.count == offer_.call.count &&
      !fabric_.status(peer_).failure) {
    into_ = memory_.directory().find(receive.output, bytes, receive.on_device).registration;
  }
  if (into_) {
    fetch_.add(peer_, offer_.location, *into_, static_cast<std::byte*>(receive.output), bytes);
    reported_ = Clock::now();
  }
  return into_ != nullptr;
}

// A sender that fails gets its buffer back, and not every network can stop a read. So the data
// counts only if the sender was still well after the last of it had landed.
bool Handover::has_received() {
  if (!is_closing() || !notes_.empty()) {
    return false;
  }
  const Status status = fabric_.status(peer_);
  if (status.failure ||
      (status.presence == Status::Presence::kPresent &&
       (status.as_of < reported_ || !transport_.is_flushed(Lane::kPointToPoint, peer_)))) {
    return false;
  }
  into_.reset();
  ++memory_.calls;
  return true;
}

bool Handover::advance() {
  bool moved = !fetch_.is_done() && fetch_.advance(name_of(Collective::kReceive));
  if (moved && (fetch_.is_done() || Clock::now() >= reported_ + kBetweenReports)) {
    say(fetch_.is_done() ? Note::kTaken : Note::kReading);
    reported_ = Clock::now();
    if (fetch_.is_done()) {
      transport_.ask(peer_);
    }
  }
  const std::span peers(&peer_, 1);
  for (; !notes_.empty() && transport_.reserve(Lane::kPointToPoint, peers, sizeof(Note)) != nullptr;
       notes_.pop_front()) {
    const auto& [note, tag] = notes_.front();
    transport_.post(Lane::kPointToPoint, peers,
                    {{Collective::kReceive}, static_cast<uint32_t>(tag), sizeof note},
                    reinterpret_cast<const std::byte*>(&note));
    moved = true;
  }
  return moved;
}

}  // namespace plait::comm
