#pragma once

#include <poll.h>

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace plait::comm {

/// Carries whole packets between an interface of this host and one of a peer's. Nothing here waits.
class Rail {
 public:
  virtual ~Rail() = default;

  virtual size_t longest_packet() const = 0;
  /// Whether packets arrive once and in order, for as long as the link works.
  virtual bool is_reliable() const = 0;
  /// False if it has no room now.
  virtual bool send(std::string_view packet) = 0;
  /// The next packet, which lasts until the next call.
  virtual std::optional<std::string_view> receive() = 0;
  /// Why it has ended for good, if it has. Empty if the peer closed it.
  virtual std::optional<std::string> failure() const = 0;
  /// Ready when `receive` has work, or a `send` that was refused may succeed. With `revents` if
  /// that is so already, whatever the descriptor says.
  virtual pollfd watch() const = 0;
};

/// No rail carries a longer one.
inline constexpr size_t kLongestPacket = size_t{64} << 10;

}  // namespace plait::comm
