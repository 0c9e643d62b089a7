#include "comm/net/tcp.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "comm/net/control.h"
#include "comm/net/relay.h"
#include "comm/net/stream.h"
#include "comm/net/wire.h"

namespace plait::comm {
namespace {

using namespace std::chrono_literals;

// How long a rank that leaves waits for its last bytes to be acknowledged. After that the kernel
// goes on sending them, unless the peer sends something first. A relay has delivered all that
// finished calls sent.
constexpr auto kLinger = 500ms;

// For each peer. On the collective lane it holds a whole window even if the kernel takes nothing.
constexpr size_t longest_backlog(Lane lane) {
  return lane == Lane::kCollective ? kWindowBytes + kWindowMessages * sizeof(Header)
                                   : 2 * frame_bytes(kLongestFragment);
}

constexpr size_t longest_payload(Lane lane) {
  return lane == Lane::kCollective ? kLongestPayload : kLongestFragment;
}

using Pipes = std::array<std::unique_ptr<Pipe>, kLanes + 1>;

Pipes pipes_of(Link& link, const Rendezvous& rendezvous, int peer) {
  const std::vector<Process>& processes = rendezvous.processes();
  // Not on the lanes, where a peer may rightly leave data unread for any time.
  link.back().keep_alive(rendezvous.timeout());
  Pipes pipes;
  for (size_t channel = 0; channel < pipes.size(); ++channel) {
    if (channel < kLanes && processes[peer].shares_host_with(processes[rendezvous.group().rank])) {
      link[channel].send_unpaced();
    }
    pipes[channel] = std::make_unique<Socket>(std::move(link[channel]));
  }
  return pipes;
}

Pipes pipes_of(Relay& relay, int peer) {
  return {relay.pipe(peer, Channel::kCollective), relay.pipe(peer, Channel::kPointToPoint),
          relay.pipe(peer, Channel::kControl)};
}

class TcpTransport final : public Transport {
 public:
  TcpTransport(Rendezvous& rendezvous, const std::vector<int>& peers,
               std::function<Status()> own_status, const Wiring& wiring) {
    const auto since = Clock::now();
    std::vector<std::vector<Link>> links;
    if (wiring.needs_relay()) {
      relay_ = std::make_unique<Relay>(rendezvous, peers, wiring);
    } else {
      links = connect_links(rendezvous, peers, wiring);
    }
    lanes_.resize(static_cast<size_t>(rendezvous.group().ranks) * kLanes);
    std::map<int, Stream> controls;
    for (const int peer : peers) {
      const std::string name = rendezvous.group().name(peer);
      Pipes pipes = relay_ ? pipes_of(*relay_, peer) : pipes_of(links[peer][0], rendezvous, peer);
      for (const Lane lane : {Lane::kCollective, Lane::kPointToPoint}) {
        lanes_[index_of(lane, peer)].emplace(std::move(pipes[static_cast<size_t>(lane)]),
                                             longest_payload(lane), name);
      }
      controls.try_emplace(peer, std::move(pipes.back()), Bulletin::kLongest, name);
    }
    is_awaited_.resize(lanes_.size());
    backlogged_.reserve(lanes_.size());
    control_ = std::make_unique<Control>(std::move(controls), since, std::move(own_status),
                                         [this](int peer) { cut_off(peer); });
  }

  ~TcpTransport() override {
    if (control_->news().is_inherited()) {
      // A forked child has neither the thread nor the sockets, and the locks may be held for ever.
      std::ignore = control_.release();
      std::ignore = relay_.release();
      return;
    }
    std::vector<Stream*> streams = control_->leave();
    for (auto& lane : lanes_) {
      if (lane) {
        streams.push_back(&*lane);
      }
    }
    finish_sending(std::move(streams), Clock::now() + kLinger);
  }

  std::byte* reserve(Lane lane, std::span<const int> peers, size_t bytes) override {
    for (const int peer : peers) {
      if (stream(lane, peer).backlog() + frame_bytes(bytes) > longest_backlog(lane)) {
        return nullptr;
      }
    }
    if (room_.capacity <= bytes) {
      room_.grow(bytes + 1);
    }
    return reinterpret_cast<std::byte*>(room_.memory.get());
  }

  void post(Lane lane, std::span<const int> peers, const Header& header,
            const std::byte* payload) override {
    for (const int peer : peers) {
      Stream& target = stream(lane, peer);
      target.post(header, payload);
      if (target.backlog() > 0 && std::ranges::count(backlogged_, &target) == 0) {
        backlogged_.push_back(&target);
      }
    }
  }

  bool flush() override {
    bool has_moved = false;
    for (Stream* const target : backlogged_) {
      has_moved |= target->flush();
    }
    std::erase_if(backlogged_, [](const Stream* target) { return target->backlog() == 0; });
    return has_moved;
  }

  bool is_flushed(Lane lane, int peer) const override {
    // A collective notices a lost peer by its silence, but a send must not pass for delivered.
    const Stream& target = *lanes_[index_of(lane, peer)];
    const Pipe::Delivery delivery = target.pipe().delivery();
    return target.backlog() == 0 && delivery != Pipe::Delivery::kUnderWay &&
           (lane == Lane::kCollective || (target.can_send() && delivery != Pipe::Delivery::kLost));
  }

  Message peek(Lane lane, int peer) override {
    const size_t index = index_of(lane, peer);
    const Message message = lanes_[index]->peek();
    if (!message) {
      is_awaited_[index] = true;
    }
    return message;
  }

  void release(Lane lane, int peer) override { stream(lane, peer).release(); }
  bool has_ended(Lane lane, int peer) override { return stream(lane, peer).has_ended(); }

  void arm(std::vector<pollfd>& descriptors) override {
    descriptors.push_back(control_->news().watch());
    if (is_reading()) {
      descriptors.push_back(remote_memory()->news().watch());
    }
    for (size_t index = 0; index < lanes_.size(); ++index) {
      const pollfd wanted =
          lanes_[index] ? lanes_[index]->watch(is_awaited_[index]) : pollfd{-1, 0, 0};
      if (wanted.fd >= 0) {
        descriptors.push_back(wanted);
      }
    }
  }

  void disarm() override {
    control_->news().clear();
    if (is_reading()) {
      remote_memory()->news().clear();
    }
    is_awaited_.assign(lanes_.size(), false);
  }

  Status status(int peer) const override { return control_->status(peer); }
  void ask(int peer) override { control_->ask(peer); }
  void announce() override { control_->announce(); }
  RemoteMemory* remote_memory() const override {
    return relay_ ? relay_->remote_memory() : nullptr;
  }

 private:
  static size_t index_of(Lane lane, int peer) {
    return static_cast<size_t>(peer) * kLanes + static_cast<size_t>(lane);
  }
  Stream& stream(Lane lane, int peer) { return *lanes_[index_of(lane, peer)]; }

  bool is_reading() const {
    return remote_memory() != nullptr && remote_memory()->directory().is_in_use();
  }

  void cut_off(int peer) {
    for (const Lane lane : {Lane::kCollective, Lane::kPointToPoint}) {
      stream(lane, peer).pipe().shut_down(SHUT_RDWR);
    }
  }

  std::unique_ptr<Relay> relay_;  // Unless the pipes are sockets.
  std::vector<std::optional<Stream>> lanes_;
  std::vector<bool> is_awaited_;  // Whether a `peek` has failed since the last `disarm`.
  std::vector<Stream*> backlogged_;
  ByteQueue room_;
  std::unique_ptr<Control> control_;
};

}  // namespace

std::unique_ptr<Transport> connect_tcp(Rendezvous& rendezvous, const std::vector<int>& peers,
                                       std::function<Status()> own_status, const Wiring& wiring) {
  return std::make_unique<TcpTransport>(rendezvous, peers, std::move(own_status), wiring);
}

}  // namespace plait::comm
