#pragma once

#include <deque>
#include <map>

#include "comm/net/pipe.h"
#include "comm/transfer/messages.h"
#include "comm/transfer/payload.h"
#include "comm/transfer/transfer.h"

namespace plait::comm::transfer {

using Peer = uint64_t;

struct Notice {
  Peer peer = 0;
  std::string text = {};  ///< Empty if the connection has ended.
};

/// What the connections of one engine share.
struct Depot {
  /// What one connection moves in each direction before the next has its turn.
  static constexpr size_t kTurn = size_t{1} << 20;
  /// That wait to be received.
  static constexpr size_t kMostNotices = size_t{1} << 16;
  static constexpr size_t kMostNoticeBytes = size_t{64} << 20;

  struct Region {
    Extent extent;
    Owner owner = {};
    std::shared_ptr<bool> is_registered = std::make_shared<bool>(true);
  };

  std::string name;
  Duration timeout;
  std::map<decltype(Token::bytes), Region> regions = {};
  std::deque<Notice> notices = {};
  size_t notice_bytes = 0;
  std::vector<std::shared_ptr<Transfer>> finished = {};  ///< For a caller to let go of.
  std::vector<std::byte> scratch = std::vector<std::byte>(kTurn);
};

/// The protocol on one connection. Nothing here waits for the peer, and one thread at a time may
/// use all the connections of a depot.
class Connection {
 public:
  struct Request {
    Kind kind;
    Body body;
    Payload payload;
    std::shared_ptr<Transfer> transfer;
  };

  /// `where` is the peer's endpoint, for errors.
  Connection(Depot& depot, Peer peer, std::unique_ptr<Pipe> pipe, std::string where);

  /// Not after it has ended.
  void start(Request request);
  /// Moves what the pipe allows, for one turn. Any failure ends the connection.
  void pump();
  /// Ends the connection if `now` is past its deadline.
  void expire(Clock::time_point now);
  /// Fails its transfers, and touches no memory afterwards.
  void end(const Fault& fault);

  pollfd watch() const;
  /// When the peer is given up, unless something moves.
  Clock::time_point deadline() const;
  const std::optional<Fault>& fault() const { return fault_; }
  bool is_named() const { return !name_.empty(); }
  bool has_notified() const { return has_notified_; }
  /// "'prefill 0' at 10.0.0.1:80"
  std::string title() const;

 private:
  struct Outgoing {
    std::string text = {};
    size_t sent = 0;  // Of the text.
    Payload payload = {};
    std::optional<Head> reply = {};  // Follows the payload.
    bool is_request = false;

    bool is_sent() const { return sent == text.size() && payload.left() == 0 && !reply; }
  };

  void expect(bool holds) const;
  void receive();
  Pipe::Moved receive_payload();
  Pipe::Moved receive_words();
  void understand();
  void open_message(const Head& head, Body body);
  Head resolve(const Body& body, Payload& payload) const;
  void close_write();
  void settle(const Head& reply);
  void finish(Request& request, std::optional<Fault> fault);

  bool may_ask() const;
  bool choose_outgoing();
  void send();

  Depot& depot_;
  const Peer peer_;
  const std::unique_ptr<Pipe> pipe_;
  const std::string where_;
  std::string name_;
  std::optional<Fault> fault_;
  Clock::time_point moved_at_ = Clock::now();
  bool has_notified_ = false;

  std::deque<Request> requests_;  // Oldest first, of which `asked_` have begun to leave.
  size_t asked_ = 0;
  std::deque<Outgoing> answers_;
  Outgoing outgoing_;
  std::optional<int> send_error_;

  std::string words_ = std::string(sizeof(Head), 0);  // Room for the next head, or its body.
  size_t heard_ = 0;
  std::optional<Head> head_;
  Payload landing_;
  std::optional<Head> write_reply_;  // While `landing_` is that of a write.
  std::string notice_;
};

}  // namespace plait::comm::transfer
