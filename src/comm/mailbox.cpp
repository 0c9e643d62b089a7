#include "comm/mailbox.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace plait::comm {
namespace {

constexpr Lane kLane = Lane::kPointToPoint;
// Fragments for each peer in one `advance`, so that a long message holds up nothing else.
constexpr int kTurn = 4;

Target output_of(const Task& receive, size_t offset) {
  return {.data = static_cast<std::byte*>(receive.output) + offset, .on_device = receive.on_device};
}

bool is_from(const Task& receive, int peer) {
  return receive.call.root == peer || receive.call.root == kAnyRank;
}

bool wants(const Task& receive, int peer, uint32_t tag) {
  return is_from(receive, peer) && std::bit_cast<uint32_t>(receive.tag) == tag;
}

}  // namespace

Mailbox::Mailbox(const Fabric& fabric) : fabric_(fabric), peers_(fabric.group().ranks) {
  for (int peer = 0; peer < fabric.group().ranks; ++peer) {
    if (peer != fabric.group().rank && fabric.to(peer).remote_memory() != nullptr) {
      peers_[peer].handover = std::make_unique<Handover>(fabric, peer);
    }
  }
}

void Mailbox::begin(Task& task, Request& owner) {
  fabric_.journal().record(task.call);
  ++open_;
  const Transfer transfer{.task = &task, .owner = &owner};
  if (is_outgoing(task.call.collective)) {
    peers_[task.call.root].sends.push_back(transfer);
    return;
  }
  const auto early = std::ranges::find_if(arrivals_, [&](const Arrival& arrival) {
    return arrival.receive.task == nullptr && wants(task, arrival.peer, arrival.tag);
  });
  if (early == arrivals_.end()) {
    receives_.push_back(transfer);
  } else {
    deliver(early, transfer);
    settle(early);
  }
}

bool Mailbox::advance() {
  bool moved = false;
  for (int peer = 0; peer < fabric_.group().ranks; ++peer) {
    for (int turn = 0; turn < kTurn && send_to(peer); ++turn) {
      moved = true;
    }
    for (int turn = 0; turn < kTurn && receive_from(peer); ++turn) {
      moved = true;
    }
    moved |= peers_[peer].handover && hand_over(peer);
  }
  return moved;
}

bool Mailbox::send_to(int peer) {
  auto& sends = peers_[peer].sends;
  if (sends.empty()) {
    return false;
  }
  Transfer& send = sends.front();
  const Task& task = *send.task;
  const bool to_self = peer == fabric_.group().rank;
  Handover* const handover = peers_[peer].handover.get();
  const auto fate = handover == nullptr      ? Handover::Fate::kDeclined
                    : handover->holds_lane() ? Handover::Fate::kPending
                                             : handover->fate_of(task);
  if (fate == Handover::Fate::kPending ||
      (send.posted && !to_self && !fabric_.to(peer).is_flushed(kLane, peer))) {
    return false;
  }
  if (send.posted || fate == Handover::Fate::kTaken) {
    if (handover != nullptr) {
      handover->end_send();
    }
    finish(send);
    sends.pop_front();
    return true;
  }
  const size_t left = task.call.bytes() - send.done;
  const bool stays_on_device =
      task.on_device && left > 0 && (to_self || fabric_.to(peer).reaches_devices());
  const size_t bytes = std::min(stays_on_device ? kLongestPayload : kLongestFragment, left);
  const Header header{task.call, static_cast<uint32_t>(task.tag), static_cast<uint32_t>(bytes)};
  const Source payload = {.data = static_cast<const std::byte*>(task.input) + send.done,
                          .on_device = task.on_device};
  if (to_self) {
    accept(peer, header, payload);
  } else {
    Transport& transport = fabric_.to(peer);
    std::byte* const room = stays_on_device ? transport.reserve_on_device(kLane, {&peer, 1}, bytes)
                                            : transport.reserve(kLane, {&peer, 1}, bytes);
    if (room == nullptr) {
      return false;
    }
    if (task.on_device) {
      fabric_.copy(payload, {.data = room, .on_device = stays_on_device}, bytes);
    }
    transport.post(kLane, {&peer, 1}, header, task.on_device ? room : payload.data);
  }
  send.done += bytes;
  send.posted = send.done == task.call.bytes();
  return true;
}

bool Mailbox::listens_to(int peer) const {
  if (const auto& handover = peers_[peer].handover; handover && handover->listens()) {
    return !handover->is_closing();
  }
  const auto& arriving = peers_[peer].arriving;
  return (arriving && (*arriving)->receive.task != nullptr) ||
         std::ranges::any_of(receives_,
                             [&](const Transfer& receive) { return is_from(*receive.task, peer); });
}

bool Mailbox::receive_from(int peer) {
  if (peer == fabric_.group().rank || !listens_to(peer)) {
    return false;
  }
  const Message message = fabric_.to(peer).peek(kLane, peer);
  if (message) {
    accept(peer, *message.header, {.data = message.payload, .on_device = message.on_device});
    fabric_.to(peer).release(kLane, peer);
  }
  return static_cast<bool>(message);
}

void Mailbox::accept_note(int peer, const Header& header, const std::byte* payload) {
  Handover& handover = *peers_[peer].handover;
  if (!handover.hear(header, payload)) {
    return;
  }
  const auto receive = std::ranges::find_if(
      receives_, [&](const Transfer& open) { return wants(*open.task, peer, header.label); });
  if (receive == receives_.end() || !handover.take(*receive->task)) {
    return handover.decline();
  }
  receive->task->call.root = peer;
  peers_[peer].reading = *receive;
  receives_.erase(receive);
}

bool Mailbox::hand_over(int peer) {
  const bool moved = peers_[peer].handover->advance();
  if (!peers_[peer].handover->has_received()) {
    return moved;
  }
  finish(std::exchange(peers_[peer].reading, {}));
  return true;
}

void Mailbox::accept(int peer, const Header& header, const Source& payload) {
  if (Handover::is_note(header) && peers_[peer].handover) {
    return accept_note(peer, header, payload.data);
  }
  auto& arriving = peers_[peer].arriving;
  if (!arriving && header.call.is_valid()) {
    arriving = arrivals_.insert(arrivals_.end(), {peer, header.call, header.label});
    const auto receive = std::ranges::find_if(
        receives_, [&](const Transfer& open) { return wants(*open.task, peer, header.label); });
    if (receive != receives_.end()) {
      deliver(*arriving, *receive);
      receives_.erase(receive);
    }
  }
  if (!arriving || header.call != (*arriving)->call ||
      header.bytes > header.call.bytes() - (*arriving)->arrived) {
    fail("receive", "A fragment from ", fabric_.group().name(peer), " does not fit its message. ",
         "Give every rank the same build of Plait.");
  }
  const auto arrival = *arriving;
  if (arrival->receive.task == nullptr) {
    arrival->kept.resize(arrival->arrived + header.bytes);
    fabric_.copy(payload, {arrival->kept.data() + arrival->arrived}, header.bytes);
  } else {
    fabric_.copy(payload, output_of(*arrival->receive.task, arrival->arrived), header.bytes);
  }
  arrival->arrived += header.bytes;
  if (arrival->arrived == arrival->call.bytes()) {
    arriving.reset();
    settle(arrival);
  }
}

void Mailbox::deliver(Arrivals::iterator arrival, const Transfer& receive) {
  Call& call = receive.task->call;
  if (call.type != arrival->call.type || call.count != arrival->call.count) {
    throw Disagreement(fabric_.group(), call, arrival->peer, arrival->call);
  }
  call.root = arrival->peer;
  fabric_.copy({arrival->kept.data()}, output_of(*receive.task, 0), arrival->kept.size());
  arrival->kept = std::vector<std::byte>();
  arrival->receive = receive;
}

void Mailbox::settle(Arrivals::iterator arrival) {
  if (arrival->receive.task != nullptr && arrival->arrived == arrival->call.bytes()) {
    finish(arrival->receive);
    arrivals_.erase(arrival);
  }
}

void Mailbox::finish(const Transfer& transfer) {
  --open_;
  finished_.push_back(transfer.owner);
}

void Mailbox::describe(Stall& stall) const {
  for (const Transfer& receive : receives_) {
    stall.transfers.push_back(receive.task->call);
  }
  for (const Peer& peer : peers_) {
    if (peer.arriving && (*peer.arriving)->receive.task != nullptr) {
      stall.transfers.push_back((*peer.arriving)->receive.task->call);
    }
    if (peer.reading.task != nullptr) {
      stall.transfers.push_back(peer.reading.task->call);
    }
    if (!peer.sends.empty()) {
      stall.transfers.push_back(peer.sends.front().task->call);
    }
  }
}

void Mailbox::abandon() {
  peers_ = std::vector<Peer>(peers_.size());
  receives_.clear();
  arrivals_.clear();
  finished_.clear();
  open_ = 0;
}

}  // namespace plait::comm
