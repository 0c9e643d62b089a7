#include "comm/net/store_server.h"

#include <algorithm>
#include <list>
#include <map>
#include <set>
#include <utility>

#include "base/error.h"
#include "comm/net/descriptor.h"
#include "comm/net/stream.h"
#include "comm/process.h"

namespace plait::comm {
namespace {

using Verdict = StoreReply::Kind;

constexpr size_t kEntryOverhead = 128;
constexpr size_t kMostClients = 2 * kMostConnectedRanks;

class StoreServer {
 public:
  StoreServer(Doorway doorway, const Token& token) : doorway_(std::move(doorway)), token_(token) {}

  void run(Clock::time_point deadline) {
    std::vector<pollfd> descriptors;
    while (Clock::now() < deadline && !(is_complete() && clients_.empty())) {
      descriptors.clear();
      for (const Client& client : clients_) {
        // A client that does not read its replies is not heard, which bounds its backlog.
        descriptors.push_back(client.stream.watch(client.stream.backlog() == 0));
      }
      doorway_.watch(descriptors);
      poll_until(descriptors, deadline);
      auto descriptor = descriptors.begin();
      for (auto client = clients_.begin(); client != clients_.end(); ++descriptor) {
        client = descriptor->revents == 0 || serve(*client) ? std::next(client) : drop(client);
      }
      if (std::any_of(descriptor, descriptors.end(), [](pollfd one) { return one.revents != 0; })) {
        admit();
      }
      see_off();
    }
  }

 private:
  struct Client {
    enum class Stage : uint8_t { kNew, kJoined, kLeaving, kDone };

    Stream stream;
    uint32_t rank;
    Stage stage = Stage::kNew;
    bool is_here = false;  // In the server's process.
  };
  using Stage = Client::Stage;

  bool is_complete() const { return ranks_ > 0 && joined_.size() == ranks_; }

  void admit() {
    const auto is_expected = [&](const Hello& hello) {
      return hello.channel == Channel::kStore && clients_.size() < kMostClients;
    };
    for (auto& [hello, socket] : doorway_.admit(token_, is_expected)) {
      clients_.push_back({{std::move(socket), kLongestStorePayload, "a client"}, hello.from});
    }
  }

  // Says whether to keep the client.
  bool serve(Client& client) {
    client.stream.flush();
    try {
      for (Message message; client.stream.backlog() == 0 && (message = client.stream.peek());) {
        auto request = decode_request(payload_of(message));
        client.stream.release();
        const bool is_join = request && request->kind == StoreRequest::Kind::kJoin;
        if (!request || client.stage != (is_join ? Stage::kNew : Stage::kJoined)) {
          return false;
        }
        if (request->kind == StoreRequest::Kind::kLeave) {
          client.stage = Stage::kLeaving;
        } else {
          client.stream.post(encode(is_join ? join(client, *request) : access(*request)));
        }
      }
    } catch (const Error&) {
      return false;
    }
    return !client.stream.has_ended();
  }

  std::list<Client>::iterator drop(std::list<Client>::iterator client) {
    if (client->stage == Stage::kJoined && !trouble_) {
      trouble_ = {Verdict::kLost, concat("Lost rank ", client->rank, ": its process died or ",
                                         "exited. Look at that rank's output.")};
    }
    return clients_.erase(client);
  }

  StoreReply join(Client& client, const StoreRequest& request) {
    const auto refuse = [&](Verdict verdict, const auto&... parts) {
      StoreReply reply{verdict, concat(parts...)};
      if (!is_complete() && !trouble_) {  // The others would wait in vain.
        trouble_ = reply;
      }
      return reply;
    };
    if (client.rank >= request.ranks) {
      return refuse(Verdict::kMisused, "There is no rank ", client.rank, " among ", request.ranks,
                    ". Number the ranks from 0.");
    }
    if (ranks_ == 0) {
      try {
        require_descriptors(request.ranks);
      } catch (const Error& error) {
        return refuse(Verdict::kFailed,
                      "In the process that made the unique id: ", error.message());
      }
      ranks_ = request.ranks;
      first_ = client.rank;
    }
    if (request.ranks != ranks_) {
      return refuse(Verdict::kMisused, "The group has ", ranks_, " ranks according to rank ",
                    first_, ", but ", request.ranks, " according to rank ", client.rank,
                    ". Give every rank the same count.");
    }
    if (!joined_.insert(client.rank).second) {
      return refuse(Verdict::kMisused, "This unique id was used twice as rank ", client.rank,
                    ". Give each rank its own number, and each group a new id.");
    }
    client.stage = Stage::kJoined;
    client.is_here = request.value == process_;
    return {};
  }

  StoreReply access(StoreRequest& request) {
    const auto found = values_.find(request.key);
    if (request.kind == StoreRequest::Kind::kFind) {
      // Trouble matters only to a rank that still waits for something.
      return found != values_.end() ? StoreReply{Verdict::kDone, found->second}
                                    : trouble_.value_or(StoreReply{Verdict::kAbsent});
    }
    const size_t total = request.value.size() + (found == values_.end()
                                                     ? stored_ + request.key.size() + kEntryOverhead
                                                     : stored_ - found->second.size());
    if (total > kMostStoredBytes) {
      return {Verdict::kMisused, concat("The store behind a unique id holds at most ",
                                        kMostStoredBytes >> 20, " MiB. Store less.")};
    }
    stored_ = total;
    values_[request.key] = std::move(request.value);
    return {};
  }

  // Answers those who are leaving. The last rank of this process is held back while other
  // processes use the store, since it may exit next and take the store with it.
  void see_off() {
    const auto is_used_from = [&](bool here) {
      return std::ranges::any_of(clients_, [&](const Client& client) {
        return client.stage == Stage::kJoined && client.is_here == here;
      });
    };
    for (Client& client : clients_) {
      if (client.stage == Stage::kLeaving &&
          (!client.is_here || is_used_from(true) || !is_used_from(false))) {
        client.stream.post(encode(StoreReply{}));
        client.stage = Stage::kDone;
      }
    }
  }

  Doorway doorway_;
  const Token token_;
  const std::string process_ = Process::current().text();
  std::list<Client> clients_;
  uint32_t ranks_ = 0;
  uint32_t first_ = 0;  // The rank that gave `ranks_`.
  std::set<uint32_t> joined_;
  std::optional<StoreReply> trouble_;
  std::map<std::string, std::string> values_;
  size_t stored_ = 0;
};

}  // namespace

void serve_store(Doorway doorway, const Token& token, Clock::time_point deadline) {
  StoreServer(std::move(doorway), token).run(deadline);
}

}  // namespace plait::comm
