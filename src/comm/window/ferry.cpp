#include "comm/window/ferry.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace plait::comm {
namespace {

constexpr size_t kFarFragment = size_t{512} << 10;
// Messages in one `send` or `receive`, so that a long call holds up no other peer.
constexpr int kFerryTurn = 16;
// A label holds the word, this, and the signal plus one.
constexpr uint32_t kAsksBit = 1 << 15;

}  // namespace

// The collective lane takes longer messages. In shared memory a slow peer would fill it for all.
Ferry::Ferry(Transport& transport, bool is_far, int peer, std::string name, Dock& dock)
    : transport_(transport),
      lane_(is_far ? Lane::kCollective : Lane::kPointToPoint),
      fragment_(is_far ? kFarFragment : kLongestFragment),
      peer_(peer),
      name_(std::move(name)),
      dock_(dock) {}

bool Ferry::post(const Slip& slip, const Source& payload) {
  std::byte* const room = transport_.reserve(lane_, {&peer_, 1}, slip.bytes);
  if (room == nullptr) {
    return false;
  }
  if (payload.on_device && dock_.staging) {
    carry(payload, {room}, slip.bytes, &*dock_.staging);
  }
  const Header header{.call = {.root = static_cast<int32_t>(slip.window), .count = slip.offset},
                      .label = static_cast<uint32_t>(slip.word) << 16 | (slip.asks ? kAsksBit : 0) |
                               static_cast<uint32_t>(slip.signal + 1),
                      .bytes = static_cast<uint32_t>(slip.bytes)};
  transport_.post(lane_, {&peer_, 1}, header,
                  payload.on_device || slip.bytes == 0 ? room : payload.data);
  ++messages_;
  return true;
}

bool Ferry::send() {
  // Answers may keep the lane full for long, and then only the peer can tell that a write has left.
  if (!answers_.empty() && !posted_.empty() && asked_ < posted_.front().ticket &&
      post({.word = Word::kAsk})) {
    asked_ = written_;
  }
  bool moved = false;
  for (int turn = 0; turn < kFerryTurn; ++turn) {
    const bool answered = !answers_.empty() && send_answer();
    const bool called = !queued_.empty() && send_call();
    if (!answered && !called) {
      break;
    }
    moved = true;
  }
  return retire() || moved;
}

bool Ferry::send_answer() {
  Slip& answer = answers_.front();
  Slip slip = answer;
  Source payload;
  if (slip.word == Word::kData) {
    if (const Window* const window = dock_.find(slip.window)) {
      slip.bytes = std::min(slip.bytes, fragment_);
      payload = {.data = window->data() + slip.offset, .on_device = window->on_device()};
    } else {
      slip = answer = {.word = Word::kDeny};
    }
  }
  if (!post(slip, payload)) {
    return false;
  }
  answer.offset += slip.bytes;
  answer.bytes -= slip.bytes;
  if (answer.bytes == 0) {
    answers_.pop_front();
  }
  return true;
}

bool Ferry::send_call() {
  Parcel& parcel = queued_.front();
  const Access& access = parcel.access;
  const auto move_to = [&](std::deque<Parcel>& parcels) {
    parcel.ticket = written_;
    parcels.push_back(std::move(parcel));
    queued_.pop_front();
    return true;
  };
  if (access.kind != Access::Kind::kFlush && peer_has_freed(*parcel.window)) {
    finish(queued_, true);
    return true;
  }
  if (access.kind == Access::Kind::kGet) {
    const uint64_t bytes = access.bytes;
    return post({Word::kRead, parcel.window->number(), access.offset, sizeof bytes},
                {reinterpret_cast<const std::byte*>(&bytes)}) &&
           move_to(gets_);
  }
  if (!gets_.empty()) {
    return false;
  }
  if (access.writes()) {
    return send_write(parcel) && (parcel.done < access.bytes || move_to(posted_));
  }
  if (asked_ < written_ && !post({.word = Word::kAsk})) {
    return false;
  }
  asked_ = written_;
  if (calls_since_flush_ > 0) {
    calls_before_flush_ = std::exchange(calls_since_flush_, 0);
  }
  return move_to(posted_);
}

bool Ferry::send_write(Parcel& parcel) {
  const Access& access = parcel.access;
  const bool is_raise = access.kind == Access::Kind::kSignal && access.value != 1;
  const bool is_store = access.kind == Access::Kind::kPutValue || is_raise;
  const size_t left = is_raise ? sizeof access.value : access.bytes - parcel.done;
  const size_t bytes = std::min(left, fragment_);
  const auto* const input = static_cast<const std::byte*>(is_store ? &access.value : access.input);
  // Programs repeat themselves, so a flush may follow, which then needs no message of its own.
  const bool asks = bytes == left && calls_since_flush_ + 1 == calls_before_flush_;
  if (!post({is_raise   ? Word::kRaise
             : is_store ? Word::kStore
                        : Word::kWrite,
             parcel.window->number(), access.offset + parcel.done, bytes,
             bytes == left ? access.counter : kNoSignal, asks},
            {.data = input + parcel.done, .on_device = access.on_device && !is_store})) {
    return false;
  }
  ++written_;
  asked_ = asks ? written_ : asked_;
  calls_since_flush_ += bytes == left;
  parcel.done += bytes;
  return true;
}

// A write that is done must land even if this process then exits.
bool Ferry::retire() {
  const size_t before = posted_.size();
  const bool has_left = before > 0 && transport_.is_flushed(lane_, peer_);
  for (size_t turn = 0; turn < before; ++turn) {
    Parcel& parcel = posted_.front();
    const bool is_write = parcel.access.writes();
    if (parcel.ticket <= confirmed_ || (is_write && has_left)) {
      finish(posted_, !is_write && dropped_.contains(parcel.window->number()));
    } else if (has_left) {
      posted_.push_back(std::move(parcel));
      posted_.pop_front();
    } else {
      break;
    }
  }
  return posted_.size() < before;
}

bool Ferry::receive() {
  int turn = 0;
  for (; turn < kFerryTurn; ++turn) {
    const Message message = transport_.peek(lane_, peer_);
    if (!message) {
      break;
    }
    const Header& header = *message.header;
    const Slip slip{static_cast<Word>(header.label >> 16),
                    static_cast<uint32_t>(header.call.root),
                    header.call.count,
                    header.bytes,
                    static_cast<int>(header.label % kAsksBit) - 1,
                    (header.label & kAsksBit) != 0};
    accept(slip, message.payload);
    if (slip.asks) {
      accept({.word = Word::kAsk}, nullptr);
    }
    transport_.release(lane_, peer_);
    ++messages_;
    if (slip.asks || slip.word == Word::kAsk || slip.word == Word::kConfirm ||
        slip.word == Word::kRead) {
      return true;  // Someone waits for this, and another look may cost a system call.
    }
  }
  return turn > 0;
}

void Ferry::accept(const Slip& slip, const std::byte* payload) {
  switch (slip.word) {
    case Word::kWrite:
    case Word::kStore:
    case Word::kRaise:
    case Word::kRead:
      return accept_call(slip, payload);
    case Word::kAsk:
      return answer({.word = Word::kConfirm, .offset = handled_});
    case Word::kData:
    case Word::kDeny:
      return accept_data(slip, payload);
    case Word::kConfirm:
      expect(slip.offset <= written_);
      confirmed_ = slip.offset;
      return;
    case Word::kDropped:
    case Word::kFreed:
      if (dock_.find(slip.window) != nullptr) {
        (slip.word == Word::kFreed ? freed_ : dropped_).insert(slip.window);
      }
      return;
  }
  expect(false);
}

void Ferry::accept_call(const Slip& slip, const std::byte* payload) {
  uint64_t word = 0;
  if (slip.word != Word::kWrite) {
    expect(slip.bytes == sizeof word);
    std::memcpy(&word, payload, sizeof word);
  }
  const size_t bytes = slip.word == Word::kRead ? word : slip.word == Word::kRaise ? 0 : slip.bytes;
  Window* const window = dock_.find(slip.window);
  expect(window == nullptr || (slip.offset <= window->bytes() &&
                               bytes <= window->bytes() - slip.offset && slip.signal < kSignals));
  if (slip.word == Word::kRead) {
    answers_.push_back({Word::kData, slip.window, slip.offset, bytes});
    return;
  }
  ++handled_;
  long_writes_ += slip.bytes == fragment_;
  if (window == nullptr) {
    return answer({Word::kDropped, slip.window});
  }
  apply(slip.word == Word::kStore   ? Access::put_value(word, peer_, slip.offset)
        : slip.word == Word::kRaise ? Access::signal(peer_, slip.signal, word)
                                    : Access::put(payload, bytes, peer_, slip.offset, slip.signal),
        window->data(), *window->board_of(window->rank()), peer_, staging_for(*window, dock_));
}

void Ferry::accept_data(const Slip& slip, const std::byte* payload) {
  expect(!gets_.empty() && slip.bytes <= gets_.front().access.bytes - gets_.front().done);
  Parcel& get = gets_.front();
  carry({payload},
        {.data = static_cast<std::byte*>(get.access.output) + get.done,
         .on_device = get.access.on_device},
        slip.bytes, staging_for(*get.window, dock_));
  get.done += slip.bytes;
  if (slip.word == Word::kDeny || get.done == get.access.bytes) {
    finish(gets_, slip.word == Word::kDeny);
  }
}

// For what says nothing new when it is repeated.
void Ferry::answer(const Slip& slip) {
  if (answers_.empty() || answers_.back() != slip) {
    answers_.push_back(slip);
  }
}

void Ferry::finish(std::deque<Parcel>& parcels, bool is_refused) {
  Parcel& parcel = parcels.front();
  if (is_refused) {
    parcel.refusal = parcel.window->refusal_of(parcel.access);
  }
  dock_.finished.push_back(std::move(parcel));
  parcels.pop_front();
}

void Ferry::expect(bool makes_sense) const {
  if (!makes_sense) {
    fail("window", "A message from ", name_, " makes no sense. ",
         "Give every rank the same build of Plait.");
  }
}

bool Ferry::has_backlog() const {
  return !answers_.empty() || !transport_.is_flushed(lane_, peer_);
}

Parcel* Ferry::oldest() {
  for (auto* const parcels : {&posted_, &gets_, &queued_}) {
    if (!parcels->empty()) {
      return &parcels->front();
    }
  }
  return nullptr;
}

void Ferry::abandon() {
  for (auto* const parcels : {&posted_, &gets_, &queued_}) {
    while (!parcels->empty()) {
      finish(*parcels, false);
    }
  }
}

void Ferry::forget(const Window& window) {
  dropped_.erase(window.number());
  if (freed_.erase(window.number()) == 0) {
    answer({Word::kFreed, window.number()});
  }
}

void Ferry::settle_up() {
  if (std::exchange(asked_, written_) < written_) {
    answer({.word = Word::kAsk});
  }
  if (handled_ > 0) {
    answer({.word = Word::kConfirm, .offset = handled_});
  }
}

}  // namespace plait::comm
