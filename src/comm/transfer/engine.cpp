#include "comm/transfer/engine.h"

#include <algorithm>
#include <set>
#include <thread>
#include <utility>

#include "comm/net/handshake.h"
#include "comm/process.h"

namespace plait::comm::transfer {
namespace {

using namespace std::chrono_literals;

constexpr Hello kHello{.channel = Channel::kPointToPoint};
// For a door at which no connection can be accepted, such as for lack of descriptors.
constexpr Duration kDoorRest = 100ms;

std::string name_of_process() {
  const Process own = Process::current();
  const std::string name = concat("process ", own.pid, " on ", own.host).substr(0, kLongestName);
  return is_name(name) ? name : concat("process ", own.pid);
}

}  // namespace

// A thread that locks again as soon as it has unlocked lets one that was waiting go first.
class FairMutex {
 public:
  void lock() {
    const std::scoped_lock next(next_);
    held_.lock();
  }
  void unlock() { held_.unlock(); }

 private:
  std::mutex next_;
  std::mutex held_;
};

struct Engine::State {
  State(Depot depot, Reach reach) : depot(std::move(depot)), doorway(open_doorway(reach)) {}

  Peer add(Socket socket, const Endpoint& endpoint) {
    socket.keep_alive(depot.timeout);
    const Peer peer = ++last_peer;
    connections.try_emplace(peer, depot, peer, std::make_unique<Socket>(std::move(socket)),
                            concat(endpoint));
    return peer;
  }

  // Null if it has ended.
  Connection* find(Peer peer, std::string_view operation) {
    require(peer >= 1 && peer <= last_peer, operation, "This engine has no peer ", peer,
            ". Use one that connecting or a notice gave.");
    const auto entry = connections.find(peer);
    return entry == connections.end() || entry->second.fault() ? nullptr : &entry->second;
  }

  Fault fault_of(Peer peer) const {
    if (const auto entry = connections.find(peer); entry != connections.end()) {
      return entry->second.fault().value_or(Fault{});
    }
    const auto entry = std::ranges::find(ended, peer, &std::pair<Peer, Fault>::first);
    return entry != ended.end()
               ? entry->second
               : Fault::of<PeerLost>("The connection to peer ", peer, " ended long ago.");
  }

  Connection& live(Peer peer, std::string_view operation) {
    if (find(peer, operation) == nullptr) {
      fault_of(peer).raise(operation);
    }
    return connections.at(peer);
  }

  Extent extent_of(const Memory& memory, std::string_view operation) {
    require(memory.data != nullptr || memory.bytes == 0, operation, "The memory of ", memory.bytes,
            " bytes is null.");
    Extent extent{static_cast<std::byte*>(memory.data), memory.bytes};
    if (memory.device) {
      extent.staging =
          &stagings.try_emplace(memory.device.get(), memory.device, depot.timeout, Depot::kTurn)
               .first->second;
    }
    return extent;
  }

  void serve() {
    for (bool is_open = true; is_open;) {
      try {
        is_open = take_turn();
      } catch (const std::exception& error) {  // There is no caller to tell.
        if (std::exchange(last_complaint, error.what()) != error.what()) {
          plait::notify("transfer", error.what());
        }
        door_opens_at = Clock::now() + kDoorRest;
      }
    }
  }

  bool take_turn() {
    std::vector<pollfd> descriptors;
    std::vector<Connection*> watched;  // Only this thread removes one.
    auto deadline = Clock::now() + 1h;
    {
      const std::scoped_lock lock(mutex);
      if (is_closed) {
        return false;
      }
      bury();
      for (auto& [peer, connection] : connections) {
        watched.push_back(&connection);
        descriptors.push_back(connection.watch());
        deadline = std::min(deadline, connection.deadline());
      }
    }
    descriptors.push_back(wakeup.watch());
    if (Clock::now() < door_opens_at) {
      deadline = std::min(deadline, door_opens_at);
    } else {
      doorway->watch(descriptors);
    }
    const auto polled_at = Clock::now();  // What arrived before this, the poll sees.
    poll_until(descriptors, deadline);
    const auto is_ready = [](const pollfd& descriptor) { return descriptor.revents != 0; };
    if (is_ready(descriptors[watched.size()])) {
      wakeup.clear();
    }
    for (size_t index = 0; index < watched.size(); ++index) {
      const std::scoped_lock lock(mutex);
      Connection& connection = *watched[index];
      if (is_ready(descriptors[index])) {
        const auto before = std::pair(connection.is_named(), depot.notices.size());
        connection.pump();
        if (before != std::pair(connection.is_named(), depot.notices.size())) {
          changed.notify_all();
        }
      }
      connection.expire(polled_at);
    }
    if (std::ranges::any_of(std::span(descriptors).subspan(watched.size() + 1), is_ready)) {
      admit();
    }
    return true;
  }

  void admit() {
    const std::scoped_lock lock(mutex);
    const auto is_expected = [&](const Hello& hello) {
      return hello == kHello && !is_closed && connections.size() < kMostConnections;
    };
    for (Doorway::Guest& guest : doorway->admit(token, is_expected)) {
      try {
        const Endpoint endpoint = guest.socket.peer();
        add(std::move(guest.socket), endpoint);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it has hung up already.
      }
    }
  }

  void bury() {
    std::erase_if(connections, [&](const auto& entry) {
      const auto& [peer, connection] = entry;
      if (!connection.fault()) {
        return false;
      }
      if (dialled.erase(peer) != 0 || connection.has_notified()) {
        depot.notices.push_back({peer});
      }
      ended.emplace_front(peer, *connection.fault());
      ended.resize(std::min(ended.size(), kMostConnections));
      changed.notify_all();
      return true;
    });
  }

  FairMutex mutex;
  std::condition_variable_any changed;
  std::map<Device*, Staging> stagings;
  Depot depot;
  std::map<Peer, Connection> connections;
  std::set<Peer> dialled;
  std::deque<std::pair<Peer, Fault>> ended;  // The latest first.
  Peer last_peer = 0;
  bool is_closed = false;

  const Token token = Token::random();
  const Wakeup wakeup;
  std::once_flag closing;
  std::thread thread;
  // These three are the thread's.
  std::optional<Doorway> doorway;
  Clock::time_point door_opens_at;
  std::string last_complaint;
};

/// Locks an open engine. Afterwards it lets go of what the transfers that are done kept alive.
class Engine::Call {
 public:
  Call(State& state, std::string_view operation) : state_(state), operation_(operation) {
    require(!state.wakeup.is_inherited(), operation,
            "This engine was made before a fork. Make another in this process.");
    lock_ = std::unique_lock(state.mutex);
    spent_.swap(state.depot.finished);
    require_open();
  }

  void wait_until(Clock::time_point deadline, const std::function<bool()>& is_over) {
    state_.changed.wait_until(lock_, deadline, [&] { return state_.is_closed || is_over(); });
    require_open();
  }

 private:
  void require_open() const { require(!state_.is_closed, operation_, "This engine is closed."); }

  State& state_;
  const std::string_view operation_;
  std::vector<std::shared_ptr<Transfer>> spent_;
  std::unique_lock<FairMutex> lock_;
};

Engine::Engine(const std::optional<std::string>& name, Reach reach, Duration timeout) {
  require(!name || is_name(*name), "engine", "A name has 1 to ", kLongestName,
          " printable ASCII characters.");
  require(timeout > 0ms, "engine", "The timeout is ", timeout.count(), " ms. Make it positive.");
  state_ = std::make_unique<State>(
      Depot{name ? *name : name_of_process(), std::min(timeout, kLongestTimeout)}, reach);
  address_ = EngineAddress{state_->token, state_->doorway->offers().front().endpoint}.text();
  state_->thread = std::thread(&State::serve, state_.get());
}

Engine::~Engine() {
  close();
  if (state_->wakeup.is_inherited()) {
    std::ignore = state_.release();  // Its thread and its locks stayed with the parent.
  }
}

void Engine::close() {
  State& state = *state_;
  if (state.wakeup.is_inherited()) {
    return;
  }
  decltype(Depot::regions) regions;
  decltype(Depot::finished) finished;
  std::call_once(state.closing, [&] {
    {
      const std::scoped_lock lock(state.mutex);
      state.is_closed = true;
      for (auto& [peer, connection] : state.connections) {
        connection.end(Fault::of<Error>("This engine was closed before ", connection.title(),
                                        " answered. Wait for transfers first."));
      }
      state.changed.notify_all();
    }
    state.wakeup.ring();
    state.thread.join();
    const std::scoped_lock lock(state.mutex);
    state.doorway.reset();
    state.connections.clear();
    regions.swap(state.depot.regions);
    finished.swap(state.depot.finished);
  });
}

const std::string& Engine::name() const { return state_->depot.name; }

Token Engine::register_memory(const Memory& memory, Owner owner) {
  const Token key = Token::random();
  const Call call(*state_, "register");
  const Extent extent = state_->extent_of(memory, "register");
  state_->depot.regions.emplace(key.bytes, Depot::Region{extent, std::move(owner)});
  return key;
}

void Engine::deregister(const Token& key) {
  decltype(Depot::regions)::node_type region;
  const Call call(*state_, "deregister");
  region = state_->depot.regions.extract(key.bytes);
  require(!region.empty(), "deregister",
          "This engine has no region with that key. Deregister a region once, on its own engine.");
  *region.mapped().is_registered = false;
}

Peer Engine::connect(const std::string& address) {
  State& state = *state_;
  const auto [token, endpoint] = EngineAddress::parse(address);
  {
    const Call call(state, "connect");
    require(state.connections.size() < kMostConnections, "connect", "This engine has ",
            kMostConnections, " connections, which is the limit. Disconnect some.");
  }
  std::vector<Endpoint> endpoints = {endpoint};
  const auto deadline = deadline_after(state.depot.timeout);
  Dialled dialled = dial(endpoints, kHello, token, deadline);
  if (dialled.is_deserted) {
    fail<PeerLost>("connect", "No engine takes this address at ", dialled.failures, ". It has ",
                   "ended, has no room for a connection, or listens for its own host only.");
  }
  if (!dialled.socket) {
    const std::string text =
        concat("Cannot reach the engine at ", dialled.failures, ". Check that ",
               "it is not frozen, the firewall, and ", kInterfaceSetting, " there.");
    Clock::now() >= deadline ? fail<Timeout>("connect", text) : fail<PeerLost>("connect", text);
  }
  Call call(state, "connect");
  const Peer peer = state.add(std::move(dialled.socket), endpoint);
  state.wakeup.ring();
  // The connection has the deadline.
  call.wait_until(deadline_after(Duration::max()),
                  [&] { return state.live(peer, "connect").is_named(); });
  state.dialled.insert(peer);
  return peer;
}

void Engine::disconnect(Peer peer) {
  const Call call(*state_, "disconnect");
  if (Connection* const connection = state_->find(peer, "disconnect")) {
    connection->end(Fault::of<UsageError>("This engine disconnected from ", connection->title(),
                                          ". Connect again."));
    state_->wakeup.ring();
  }
}

std::string Engine::check(Peer peer) {
  const Call call(*state_, "check");
  return state_->live(peer, "check").title();
}

std::shared_ptr<Transfer> Engine::write(Peer peer, std::span<const Piece> pieces,
                                        std::string notice, Owner owner) {
  return start("write", Kind::kWrite, peer, pieces, std::move(notice), std::move(owner));
}

std::shared_ptr<Transfer> Engine::read(Peer peer, std::span<const Piece> pieces, Owner owner) {
  return start("read", Kind::kRead, peer, pieces, {}, std::move(owner));
}

std::shared_ptr<Transfer> Engine::notify(Peer peer, std::string notice) {
  require(!notice.empty(), "notify", "The notice is empty. Give it at least one byte.");
  return start("notify", Kind::kWrite, peer, {}, std::move(notice), {});
}

std::shared_ptr<Transfer> Engine::start(std::string_view operation, Kind kind, Peer peer,
                                        std::span<const Piece> pieces, std::string notice,
                                        Owner owner) {
  require_within_limits(operation, pieces.size(), notice.size());
  auto transfer = std::make_shared<Transfer>(operation, std::move(owner));
  Connection::Request request{kind, {.text = std::move(notice)}, {}, transfer};
  const Call call(*state_, operation);
  for (const auto& [memory, key, offset] : pieces) {
    require(memory.bytes <= kLongestTransfer - request.payload.left(), operation,
            "A transfer has at most ", kLongestTransfer, " bytes. Check the size of piece ",
            request.body.places.size(), ", which is ", memory.bytes, '.');
    request.body.places.push_back({key, offset, memory.bytes});
    request.payload.add(state_->extent_of(memory, operation));
  }
  if (Connection* const connection = state_->find(peer, operation)) {
    connection->start(std::move(request));
    state_->wakeup.ring();
  } else {
    transfer->finish(state_->fault_of(peer));
  }
  return transfer;
}

std::optional<Notice> Engine::receive(Duration timeout) {
  Depot& depot = state_->depot;
  Call call(*state_, "receive");
  call.wait_until(deadline_after(timeout), [&] { return !depot.notices.empty(); });
  if (depot.notices.empty()) {
    return std::nullopt;
  }
  Notice notice = std::move(depot.notices.front());
  depot.notices.pop_front();
  depot.notice_bytes -= notice.text.size();
  return notice;
}

}  // namespace plait::comm::transfer
