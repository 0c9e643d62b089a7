// Both ends of the hello that opens every connection.
#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "comm/net/interfaces.h"
#include "comm/net/socket.h"
#include "comm/net/wire.h"

namespace plait::comm {

/// Listens, and lets in the connections that show a token. Nothing here waits.
class Doorway {
 public:
  struct Guest {
    Hello hello;
    Socket socket;
  };

  /// So many may be silent at once. One more, and the oldest is dropped.
  static constexpr size_t kMostStrangers = 64;

  /// Listens on the first `most` of `interfaces` that can be used.
  Doorway(const std::vector<Interface>& interfaces, size_t most);

  const std::vector<OfferedEndpoint>& offers() const { return offers_; }
  /// Adds descriptors that are ready when `admit` has work.
  void watch(std::vector<pollfd>& descriptors) const;
  /// Welcomes those who have shown `token` since the last call, if `is_expected`. Drops the others.
  std::vector<Guest> admit(const Token& token,
                           const std::function<bool(const Hello&)>& is_expected);

 private:
  struct Stranger {
    Socket socket;
    std::string said = {};
  };

  std::vector<Socket> listeners_;
  std::vector<OfferedEndpoint> offers_;
  std::deque<Stranger> strangers_;
};

struct Dialled {
  Socket socket;             ///< Closed if no endpoint let this rank in.
  std::string failures;      ///< "10.0.0.1:80 (No route to host), ..."
  bool is_deserted = false;  ///< A host answered, but nobody there took the token.
};

/// Connects to the first of `endpoints` that welcomes `hello`, and moves that one to the front.
/// An endpoint in the subnet of `preferred` is dialled from that.
Dialled dial(std::vector<Endpoint>& endpoints, const Hello& hello, const Token& token,
             Clock::time_point deadline, const std::optional<Address>& source = {},
             const Interface* preferred = nullptr);

}  // namespace plait::comm
