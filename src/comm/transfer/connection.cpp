#include "comm/transfer/connection.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

namespace plait::comm::transfer {
namespace {

// A shorter piece costs less to copy out of a buffer than to receive with a call of its own.
constexpr size_t kLeastInPlace = size_t{8} << 10;
constexpr size_t kBufferedBytes = size_t{64} << 10;
// What a system call counts for in a turn, beside its bytes.
constexpr size_t kCallBytes = size_t{4} << 10;

Fault refusal(const Head& reply, const Place& place, const std::string& peer) {
  switch (reply.verdict) {
    case Verdict::kWrongKey:
      return Fault::of<UsageError>("Piece ", reply.culprit, " has a key that ", peer,
                                   " does not know. Nothing was moved. Use the key of a region "
                                   "that is still registered there.");
    case Verdict::kOutside:
      return Fault::of<UsageError>("Piece ", reply.culprit, " has ", place.bytes,
                                   " bytes at offset ", place.offset, ", but its region on ", peer,
                                   " has ", reply.bytes, " bytes. Nothing was moved.");
    case Verdict::kDeregistered:
      return Fault::of<UsageError>("A region on ", peer,
                                   " was deregistered during the transfer, "
                                   "of which a part may have been moved. Deregister it later.");
    default:
      return Fault::of<Error>("Too many notices wait on ", peer, ": the limits are ",
                              Depot::kMostNotices, " and ", Depot::kMostNoticeBytes >> 20,
                              " MiB. Nothing was moved. Have it receive them.");
  }
}

}  // namespace

Connection::Connection(Depot& depot, Peer peer, std::unique_ptr<Pipe> pipe, std::string where)
    : depot_(depot),
      peer_(peer),
      pipe_(std::move(pipe)),
      where_(std::move(where)),
      outgoing_{encode({.kind = Kind::kName}, {.text = depot.name})} {}

std::string Connection::title() const {
  return is_named() ? concat('\'', name_, "' at ", where_) : "the engine at " + where_;
}

void Connection::start(Request request) {
  if (requests_.empty()) {
    moved_at_ = Clock::now();
  }
  requests_.push_back(std::move(request));
}

void Connection::finish(Request& request, std::optional<Fault> fault) {
  request.transfer->finish(std::move(fault));
  depot_.finished.push_back(std::move(request.transfer));
}

void Connection::end(const Fault& fault) {
  if (fault_) {
    return;
  }
  fault_ = fault;
  pipe_->shut_down(SHUT_RDWR);
  for (Request& request : std::exchange(requests_, {})) {
    finish(request, fault);
  }
  asked_ = 0;
}

pollfd Connection::watch() const {
  const bool has_output = !send_error_ && (!outgoing_.is_sent() || !answers_.empty() || may_ask());
  return pipe_->watch(has_output ? POLLIN | POLLOUT : POLLIN);
}

Clock::time_point Connection::deadline() const {
  return requests_.empty() && is_named() ? kNever : moved_at_ + depot_.timeout;
}

void Connection::pump() {
  try {
    if (!fault_) {
      receive();
    }
    if (!fault_) {
      send();
    }
  } catch (const std::exception& error) {
    const auto* const own = dynamic_cast<const Error*>(&error);
    end(Fault::of<Error>("Ended the connection to ", title(), ". ",
                         own != nullptr ? own->message() : std::string_view(error.what())));
  }
}

void Connection::expire(Clock::time_point now) {
  if (now >= deadline()) {
    end(Fault::of<Timeout>("Waited ", in_seconds(depot_.timeout), " for ", title(),
                           ". Check that it is not frozen, and connect again."));
  }
}

void Connection::expect(bool holds) const {
  if (!holds) {
    fail("transfer", "It sent what makes no sense. Run the same version of Plait on both.");
  }
}

void Connection::receive() {
  for (size_t done = 0; done < Depot::kTurn;) {
    const Pipe::Moved moved = landing_.left() > 0 ? receive_payload() : receive_words();
    if (moved.has_ended) {
      const int error = moved.error != 0 ? moved.error : send_error_.value_or(0);
      end(Fault::of<PeerLost>("Lost ", title(), ": ",
                              error == 0 || error == ECONNRESET || error == EPIPE
                                  ? "it exited, or ended the connection"
                                  : std::generic_category().message(error),
                              '.'));
    }
    if (moved.bytes == 0) {
      return;
    }
    if (write_reply_ && landing_.left() == 0) {
      close_write();
    }
    moved_at_ = Clock::now();
    done += moved.bytes + kCallBytes;
  }
}

Pipe::Moved Connection::receive_payload() {
  iovec front{};
  landing_.in_place({&front, 1}, Depot::kTurn);
  if (front.iov_len >= std::min(kLeastInPlace, landing_.left())) {
    const Pipe::Moved moved = pipe_->receive(front.iov_base, front.iov_len);
    landing_.skip(moved.bytes);
    return moved;
  }
  const size_t room = front.iov_len > 0 ? kBufferedBytes : depot_.scratch.size();
  const Pipe::Moved moved = pipe_->receive(depot_.scratch.data(), std::min(room, landing_.left()));
  landing_.fill_from({depot_.scratch.data(), moved.bytes});
  return moved;
}

Pipe::Moved Connection::receive_words() {
  const Pipe::Moved moved = pipe_->receive(words_.data() + heard_, words_.size() - heard_);
  heard_ += moved.bytes;
  while (heard_ == words_.size()) {  // Twice for a message with no body.
    understand();
  }
  return moved;
}

void Connection::understand() {
  if (const auto head = std::exchange(head_, std::nullopt)) {
    auto body = decode_body(*head, words_);
    expect(body.has_value());
    open_message(*head, std::move(body).value_or(Body{}));
  } else {
    head_ = decode_head(words_);
    expect(head_.has_value());
  }
  words_.resize(head_ ? head_->body_bytes() : sizeof(Head));
  heard_ = 0;
}

void Connection::open_message(const Head& head, Body body) {
  expect((head.kind == Kind::kName) != is_named());
  switch (head.kind) {
    case Kind::kName:
      name_ = std::move(body.text);
      break;
    case Kind::kWrite:
      expect(answers_.size() < kMostUnanswered);
      write_reply_ = resolve(body, landing_);
      if (write_reply_->verdict != Verdict::kDone) {
        landing_ = Payload::nowhere(head.bytes);
      }
      notice_ = std::move(body.text);
      break;
    case Kind::kRead: {
      expect(answers_.size() < kMostUnanswered);
      Outgoing& answer = answers_.emplace_back();
      answer.reply = resolve(body, answer.payload);
      if (answer.payload.left() > 0) {
        answer.text = encode({.kind = Kind::kData, .bytes = head.bytes});
      }
      break;
    }
    case Kind::kData:
      expect(asked_ > 0 && requests_.front().kind == Kind::kRead &&
             requests_.front().payload.left() == head.bytes);
      landing_ = std::exchange(requests_.front().payload, {});
      break;
    default:
      settle(head);
  }
}

// The reply to a request. `payload` is left empty unless every piece is sound.
Head Connection::resolve(const Body& body, Payload& payload) const {
  payload = {};
  Head reply{.kind = Kind::kReply};
  if (!body.text.empty() && (depot_.notices.size() >= Depot::kMostNotices ||
                             depot_.notice_bytes + body.text.size() > Depot::kMostNoticeBytes)) {
    reply.verdict = Verdict::kTooManyNotices;
    return reply;
  }
  Payload found;
  for (const Place& place : body.places) {
    const auto entry = depot_.regions.find(place.key.bytes);
    if (entry == depot_.regions.end()) {
      reply.verdict = Verdict::kWrongKey;
      return reply;
    }
    const Extent& whole = entry->second.extent;
    if (place.offset > whole.bytes || place.bytes > whole.bytes - place.offset) {
      reply.verdict = Verdict::kOutside;
      reply.bytes = whole.bytes;
      return reply;
    }
    found.add({whole.data + place.offset, place.bytes, whole.staging, entry->second.is_registered});
    ++reply.culprit;
  }
  payload = std::move(found);
  return {.kind = Kind::kReply};
}

void Connection::close_write() {
  Head reply = std::exchange(write_reply_, std::nullopt).value_or(Head{});
  if (reply.verdict == Verdict::kDone && landing_.is_lost()) {
    reply.verdict = Verdict::kDeregistered;
  }
  if (reply.verdict == Verdict::kDone && !notice_.empty()) {
    has_notified_ = true;
    depot_.notice_bytes += notice_.size();
    depot_.notices.push_back({peer_, std::exchange(notice_, {})});
  }
  landing_ = {};
  answers_.push_back({.reply = reply});
}

void Connection::settle(const Head& reply) {
  // An early reply would free memory that is still being sent.
  expect(asked_ > (outgoing_.is_request && !outgoing_.is_sent() ? 1U : 0U));
  Request& request = requests_.front();
  if (reply.verdict == Verdict::kDone) {
    expect(request.payload.left() == 0);
    finish(request, std::nullopt);
  } else {
    const auto& places = request.body.places;
    finish(request, refusal(reply, reply.culprit < places.size() ? places[reply.culprit] : Place{},
                            title()));
  }
  requests_.pop_front();
  --asked_;
}

// A read's data leaves the peer while that goes on receiving, so later writes wait for it here.
bool Connection::may_ask() const {
  return asked_ < std::min(requests_.size(), kMostUnanswered) &&
         (asked_ == 0 || requests_[asked_].kind == Kind::kRead ||
          requests_[asked_ - 1].kind != Kind::kRead);
}

// Requests with no payload go before answers, and the others take turns with them.
bool Connection::choose_outgoing() {
  const auto is_next = [&](const Request& request) {
    return answers_.empty() || !outgoing_.is_request || request.kind == Kind::kRead ||
           request.payload.left() == 0;
  };
  if (may_ask() && is_next(requests_[asked_])) {
    Request& request = requests_[asked_++];
    outgoing_ = {
        .text = encode({.kind = request.kind, .bytes = request.payload.left()}, request.body),
        .payload = request.kind == Kind::kWrite ? std::exchange(request.payload, {}) : Payload{},
        .is_request = true};
  } else if (!answers_.empty()) {
    outgoing_ = std::move(answers_.front());
    answers_.pop_front();
  }
  return !outgoing_.is_sent();
}

void Connection::send() {
  std::array<iovec, 256> room;
  auto& [text, sent, payload, reply, is_request] = outgoing_;
  for (size_t done = 0;
       done < Depot::kTurn && !send_error_ && (!outgoing_.is_sent() || choose_outgoing());) {
    const size_t in_place = payload.in_place(std::span(room).subspan(1), Depot::kTurn).size();
    if (sent == text.size() && in_place == 0) {
      sent = 0;
      text.assign(std::min(payload.left(), Depot::kTurn), 0);
      payload.drain_to(std::as_writable_bytes(std::span(text)));
      if (text.empty() && reply) {
        reply->verdict = payload.is_lost() ? Verdict::kDeregistered : reply->verdict;
        text = encode(*reply);
        reply.reset();
      }
    }
    room[0] = {text.data() + sent, text.size() - sent};
    const Pipe::Moved moved = pipe_->send(std::span(room).first(1 + in_place));
    if (moved.has_ended) {
      send_error_ = moved.error;  // What has arrived still counts, so receiving finds the end.
    }
    if (moved.bytes == 0) {
      return;
    }
    const size_t of_text = std::min(moved.bytes, room[0].iov_len);
    sent += of_text;
    payload.skip(moved.bytes - of_text);
    // A frozen peer's kernel takes later requests too, which must not put off the first's deadline.
    if (!is_request || asked_ == 1) {
      moved_at_ = Clock::now();
    }
    done += moved.bytes + kCallBytes;
  }
}

}  // namespace plait::comm::transfer
