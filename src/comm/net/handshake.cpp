#include "comm/net/handshake.h"

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/error.h"
#include "comm/net/descriptor.h"

namespace plait::comm {
namespace {

using namespace std::chrono_literals;

// For an endpoint to answer while there are others to try. Enough for two lost packets.
constexpr auto kLongestTrial = 5s;
// A crowd at the door can push out a rank that was slow to say hello.
constexpr int kMostKnocks = 5;

// Reads on until `said` has `length` bytes, or none are waiting. Says whether more may come.
bool listen_to(const Socket& socket, std::string& said, size_t length) {
  const size_t had = said.size();
  said.resize(length);
  const Socket::Moved moved = socket.receive(said.data() + had, length - had);
  said.resize(had + moved.bytes);
  return !moved.has_ended && said.size() < length;
}

// Zero if the hello is welcomed, or else an errno.
int knock(const Socket& socket, const std::string& hello, Clock::time_point deadline) {
  if (socket.send(hello).bytes != hello.size()) {
    return ECONNRESET;
  }
  std::string answer;
  while (listen_to(socket, answer, kWelcome.size())) {
    if (!poll_until(socket.watch(POLLIN), deadline)) {
      return ETIMEDOUT;
    }
  }
  return answer == kWelcome ? 0 : ECONNRESET;
}

}  // namespace

Doorway::Doorway(const std::vector<Interface>& interfaces, size_t most) {
  for (const Interface& interface : interfaces) {
    if (listeners_.size() == most) {
      break;
    }
    // An IPv6 address is listed, and cannot be used, while the kernel checks that it is unique.
    if (Socket listener = Socket::listen(interface.address)) {
      offers_.push_back({listener.endpoint(), interface.is_bridge()});
      listeners_.push_back(std::move(listener));
    }
  }
  if (listeners_.empty()) {
    const std::string reason = system_error_text();
    fail("connect", "Cannot listen on ", interfaces.back().address, ": ", reason, ". Set ",
         kInterfaceSetting, " to another interface.");
  }
}

void Doorway::watch(std::vector<pollfd>& descriptors) const {
  for (const Socket& listener : listeners_) {
    descriptors.push_back(listener.watch(POLLIN));
  }
  for (const Stranger& stranger : strangers_) {
    descriptors.push_back(stranger.socket.watch(POLLIN));
  }
}

std::vector<Doorway::Guest> Doorway::admit(const Token& token,
                                           const std::function<bool(const Hello&)>& is_expected) {
  std::vector<Guest> guests;
  // Closes the stranger's socket, or passes it on, once it has had its say.
  const auto hear = [&](Stranger& stranger) {
    if (listen_to(stranger.socket, stranger.said, Hello::kBytes)) {
      return;
    }
    Socket socket = std::move(stranger.socket);
    const auto hello = decode_hello(stranger.said, token);
    if (hello && is_expected(*hello) && socket.send(kWelcome).bytes == kWelcome.size()) {
      guests.push_back({*hello, std::move(socket)});
    }
  };
  std::ranges::for_each(strangers_, hear);
  std::erase_if(strangers_, [](const Stranger& stranger) { return !stranger.socket; });

  for (const Socket& listener : listeners_) {
    if (!poll_until(listener.watch(POLLIN), Clock::now())) {
      continue;
    }
    Stranger stranger{listener.accept()};
    if (stranger.socket) {
      hear(stranger);
    } else if (errno == EMFILE || errno == ENFILE) {
      if (strangers_.empty()) {
        fail_system_call("accept a connection");
      }
      strangers_.pop_front();
    }
    if (stranger.socket) {
      strangers_.push_back(std::move(stranger));
    }
    if (strangers_.size() > kMostStrangers) {
      strangers_.pop_front();
    }
  }
  return guests;
}

Dialled dial(std::vector<Endpoint>& endpoints, const Hello& hello, const Token& token,
             Clock::time_point deadline, const std::optional<Address>& source,
             const Interface* preferred) {
  Dialled dialled;
  for (auto endpoint = endpoints.begin(); endpoint != endpoints.end(); ++endpoint) {
    const auto untried = endpoints.end() - endpoint;
    const auto now = Clock::now();
    const auto trial_end =
        untried == 1 ? deadline
                     : now + std::min<Clock::duration>((deadline - now) / untried, kLongestTrial);
    const bool is_beside = preferred != nullptr &&
                           preferred->address.shares_prefix(endpoint->address, preferred->prefix);
    const std::optional<Address> from = is_beside ? preferred->address : source;
    int error = ECONNRESET;
    for (int knocks = 0; knocks < kMostKnocks && error == ECONNRESET; ++knocks) {
      Socket socket = Socket::connect(*endpoint, knocks == 0 ? trial_end : deadline, from);
      error = socket ? knock(socket, encode(hello, token), deadline) : errno;
      if (error == 0) {
        std::rotate(endpoints.begin(), endpoint, endpoint + 1);
        dialled.socket = std::move(socket);
        return dialled;
      }
    }
    if (endpoint == endpoints.begin()) {
      dialled.is_deserted = error == ECONNREFUSED || error == ECONNRESET;
    }
    dialled.failures += concat(dialled.failures.empty() ? "" : ", ", *endpoint, " (",
                               std::generic_category().message(error), ')');
  }
  return dialled;
}

}  // namespace plait::comm
