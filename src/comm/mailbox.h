#pragma once

#include <cstddef>
#include <deque>
#include <list>
#include <memory>
#include <vector>

#include "comm/diagnosis.h"
#include "comm/fabric.h"
#include "comm/handover.h"
#include "comm/task.h"

namespace plait::comm {

class Request;

/// Matches sends with receives, any number at once, without ever waiting.
///
/// A send streams to its peer in fragments. The peer reads them while it has a receive open that
/// this rank could satisfy, and sets a message aside if its tag is not yet wanted.
/// Between registered buffers on two hosts, a Handover takes the place of the fragments.
class Mailbox {
 public:
  explicit Mailbox(const Fabric& fabric);

  bool is_busy() const { return open_ > 0; }
  /// `task` must last until it has finished. A receive's root then becomes the rank that sent.
  void begin(Task& task, Request& owner);
  /// Says whether anything happened. Throws a Disagreement.
  bool advance();
  /// Gains the owner of each task that finishes.
  std::deque<Request*>& finished() { return finished_; }
  void describe(Stall& stall) const;
  void abandon();

 private:
  struct Transfer {
    Task* task = nullptr;
    Request* owner = nullptr;
    size_t done = 0;  // Bytes, of a send.
    bool posted = false;
  };

  // A send as its receiver sees it, from its first fragment until it is delivered.
  struct Arrival {
    int peer = 0;
    Call call;
    uint32_t tag = 0;
    size_t arrived = 0;
    Transfer receive = {};             // Once one has taken it.
    std::vector<std::byte> kept = {};  // Until then.
  };
  using Arrivals = std::list<Arrival>;

  struct Peer {
    std::deque<Transfer> sends;
    std::optional<Arrivals::iterator> arriving;
    std::unique_ptr<Handover> handover;  // If its memory can be read.
    Transfer reading;                    // The receive that has taken an offer.
  };

  bool send_to(int peer);
  bool receive_from(int peer);
  void accept(int peer, const Header& header, const Source& payload);
  void accept_note(int peer, const Header& header, const std::byte* payload);
  bool hand_over(int peer);
  void deliver(Arrivals::iterator arrival, const Transfer& receive);
  void settle(Arrivals::iterator arrival);
  void finish(const Transfer& transfer);
  bool listens_to(int peer) const;

  const Fabric& fabric_;
  std::vector<Peer> peers_;
  std::list<Transfer> receives_;  // Not yet matched, oldest first.
  Arrivals arrivals_;
  size_t open_ = 0;
  std::deque<Request*> finished_;
};

}  // namespace plait::comm
