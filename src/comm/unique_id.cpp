#include "comm/unique_id.h"

#include <algorithm>
#include <sstream>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/settings.h"
#include "comm/net/store_server.h"
#include "comm/net/stream.h"
#include "comm/process.h"

namespace plait::comm {
namespace {

using namespace std::chrono_literals;

// How long the process that serves a store waits, as it leaves, for other ranks to finish with it.
constexpr Duration kLongestFarewell = 2s;

// "plait1-TOKEN-PORT-ADDRESS", where 1 is the version of both the id and the protocol.
struct UniqueId {
  Token token;
  Endpoint endpoint;

  static std::string format() { return concat("plait", kProtocolVersion); }

  std::string text() const {
    return concat(format(), '-', token.text(), '-', endpoint.port, '-', endpoint.address);
  }

  // The errors do not quote the text, which may hold a secret.
  static UniqueId parse(const std::string& text) {
    std::istringstream fields(text);
    std::string version, digits, port, address;
    for (std::string* const field : {&version, &digits, &port}) {
      std::getline(fields, *field, '-');
    }
    address.assign(std::istreambuf_iterator<char>(fields), {});
    require(version == format() || !version.starts_with("plait") || digits.empty(), "connect",
            "The unique id comes from another version of Plait. Run the same on every rank.");
    const auto token = Token::parse(digits);
    const auto endpoint = Endpoint::parse(address, port);
    require(version == format() && token && endpoint, "connect", "These ", text.size(),
            " characters are not a unique id, which reads ", format(),
            "-TOKEN-PORT-ADDRESS. Pass it to every rank unchanged.");
    return {*token, *endpoint};
  }
};

Socket reach_store(const UniqueId& id, int rank, Duration timeout) {
  std::vector<Endpoint> endpoints = {id.endpoint};
  Dialled dialled = dial(endpoints, {Channel::kStore, static_cast<uint32_t>(rank)}, id.token,
                         deadline_after(timeout));
  if (dialled.socket) {
    return std::move(dialled.socket);
  }
  if (dialled.is_deserted) {
    fail("connect", "Nothing serves this unique id at ", dialled.failures, ". The process that ",
         "made it has exited, or the id has been used, has expired or is for another host. ",
         "Make a new id for each group.");
  }
  fail("connect", "Cannot reach the process that made the unique id at ", dialled.failures,
       ". Check the firewall, or set ", kInterfaceSetting, " there to an interface that this ",
       "host reaches.");
}

class RemoteStore final : public KeyValueStore {
 public:
  RemoteStore(const UniqueId& id, const Group& group, Duration timeout)
      : name_(concat("the process that made the unique id, at ", id.endpoint)),
        timeout_(timeout),
        stream_(reach_store(id, group.rank, timeout), kLongestStorePayload, name_) {
    request({.kind = StoreRequest::Kind::kJoin,
             .ranks = static_cast<uint32_t>(group.ranks),
             .value = Process::current().text()});
  }

  ~RemoteStore() override {
    try {
      timeout_ = std::min(timeout_, kLongestFarewell);
      request({.kind = StoreRequest::Kind::kLeave});
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): this rank needs nothing more.
    }
  }

  void set(const std::string& key, const std::string& value) override {
    request({.kind = StoreRequest::Kind::kSet, .key = key, .value = value});
  }

  std::optional<std::string> find(const std::string& key) override {
    return request({.kind = StoreRequest::Kind::kFind, .key = key});
  }

 private:
  std::optional<std::string> request(const StoreRequest& request) {
    require(request.key.size() <= kLongestKey && request.value.size() <= kLongestValue, "connect",
            "A key of ", request.key.size(), " bytes with a value of ", request.value.size(),
            " is too long for the store. The limits are ", kLongestKey, " and ", kLongestValue,
            '.');
    stream_.post(encode(request));
    StoreReply reply = await_reply();
    switch (reply.kind) {
      case StoreReply::Kind::kDone:
        return std::move(reply.text);
      case StoreReply::Kind::kAbsent:
        return std::nullopt;
      case StoreReply::Kind::kMisused:
        fail<UsageError>("connect", reply.text);
      case StoreReply::Kind::kLost:
        fail<PeerLost>("connect", reply.text);
      default:
        fail("connect", reply.text);
    }
  }

  StoreReply await_reply() {
    for (const auto deadline = deadline_after(timeout_); !has_given_up_;) {
      stream_.flush();
      if (const Message message = stream_.peek()) {
        auto reply = decode_reply(payload_of(message));
        stream_.release();
        if (!reply) {
          stream_.fail_on_nonsense();
        }
        return std::move(*reply);
      }
      if (stream_.has_ended()) {
        fail<PeerLost>("connect", "Lost ", name_, ": it exited, or the id expired. Keep it ",
                       "running until every rank has joined.");
      }
      has_given_up_ = !poll_until(stream_.watch(true), deadline);
    }
    fail<Timeout>("connect", "Waited ", in_seconds(timeout_), " for ", name_,
                  ". Check that it is not frozen, and that its host is reachable.");
  }

  const std::string name_;
  Duration timeout_;
  Stream stream_;
  bool has_given_up_ = false;  // A late reply would be taken for that to the next request.
};

}  // namespace

Doorway open_doorway(Reach reach) {
  const auto all = list_interfaces();
  return {reach == Reach::kThisHost
              ? choose_interfaces(all, Scope::kLoopback, std::nullopt)
              : choose_interfaces(all, Scope::kNetworkOrLoopback, text_setting(kInterfaceSetting)),
          1};
}

std::string create_unique_id(Reach reach, Duration lifetime) {
  Doorway doorway = open_doorway(reach);
  const UniqueId id{Token::random(), doorway.offers().front().endpoint};
  std::thread([id, deadline = deadline_after(lifetime), doorway = std::move(doorway)]() mutable {
    try {
      serve_store(std::move(doorway), id.token, deadline);
    } catch (const std::exception& error) {  // There is no caller left to tell.
      notify("connect", concat("Stopped serving a unique id. ", error.what()));
    }
  }).detach();
  return id.text();
}

std::unique_ptr<KeyValueStore> open_store(const std::string& id, const Group& group,
                                          Duration timeout) {
  require(group.ranks >= 1 && group.ranks <= kMostConnectedRanks, "connect", "A unique id serves ",
          "1 to ", kMostConnectedRanks, " ranks, not ", group.ranks, '.');
  require(group.rank >= 0 && group.rank < group.ranks, "connect", "There is no rank ", group.rank,
          " among ", group.ranks, ". Number the ranks from 0.");
  return std::make_unique<RemoteStore>(UniqueId::parse(id), group, timeout);
}

}  // namespace plait::comm
