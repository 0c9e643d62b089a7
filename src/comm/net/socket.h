#pragma once

#include <poll.h>
#include <sys/uio.h>

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

#include "comm/bootstrap.h"
#include "comm/net/address.h"
#include "comm/net/descriptor.h"
#include "comm/net/pipe.h"

namespace plait::comm {

/// A TCP socket that never blocks and never raises a signal.
class Socket final : public Pipe {
 public:
  Socket() = default;
  /// On a free port. Closed, with `errno` set, if the address cannot be used.
  static Socket listen(const Address& address);
  /// Closed, with `errno` set, if `endpoint` cannot be reached by `deadline`.
  static Socket connect(const Endpoint& endpoint, Clock::time_point deadline,
                        const std::optional<Address>& source = {});
  /// Another descriptor for a connected socket.
  static Socket copy_of(int descriptor);
  /// Closed, with `errno` set, if nobody is waiting or the connection cannot be taken.
  Socket accept() const;

  explicit operator bool() const { return static_cast<bool>(descriptor_); }
  Endpoint endpoint() const;
  Endpoint peer() const;

  Moved send(std::span<const iovec> pieces) const override;
  Moved send(std::string_view bytes) const override;
  Moved receive(void* memory, size_t bytes) const override;
  pollfd watch(short events) const override { return {descriptor_.number(), events, 0}; }
  Delivery delivery() const override { return Delivery::kAssured; }
  void shut_down(int directions) const override;
  bool has_data_in_flight() const override;

  /// Has the kernel take no more while it has yet to send this much.
  void limit_unsent(int bytes) const;
  /// Ends the connection once the other host has been out of reach for about `timeout`, taken to be
  /// from 3 to 120 seconds.
  void keep_alive(Duration timeout) const;
  /// For a connection within one host, where there is no congestion to avoid.
  void send_unpaced() const;

 private:
  explicit Socket(Descriptor descriptor);
  void set_option(int level, int name, int value) const;

  Descriptor descriptor_;
};

}  // namespace plait::comm
