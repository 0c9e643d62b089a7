#pragma once

#include <poll.h>
#include <sys/uio.h>

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

#include "comm/bootstrap.h"
#include "comm/net/address.h"
#include "comm/net/pipe.h"

namespace plait::comm {

/// Owns a file descriptor that no child inherits, whether or not it calls exec. Otherwise a data
/// loader's worker would keep the connections of a dead rank open.
class Descriptor {
 public:
  Descriptor() = default;
  /// Keeps what `open` returns. If that is -1, `errno` tells why.
  explicit Descriptor(const std::function<int()>& open);
  Descriptor(Descriptor&& other) noexcept;
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  /// -1 if there is none, as in a child forked since.
  int number() const;
  explicit operator bool() const { return number() >= 0; }

 private:
  int number_ = -1;
  unsigned generation_ = 0;
};

/// Wakes a thread that sleeps in `poll`.
class Wakeup {
 public:
  Wakeup();

  /// Ready from `ring` until `clear`.
  pollfd watch() const { return {descriptor_.number(), POLLIN, 0}; }
  void ring() const;
  void clear() const;
  /// Whether this is a forked child's copy.
  bool is_inherited() const { return !descriptor_; }

 private:
  Descriptor descriptor_;
};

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
  /// Ends the connection once the other host has been out of reach for about `limit`.
  void keep_alive(std::chrono::seconds limit) const;
  /// For a connection within one host, where there is no congestion to avoid.
  void send_unpaced() const;

 private:
  explicit Socket(Descriptor descriptor);
  void set_option(int level, int name, int value) const;

  Descriptor descriptor_;
};

/// Safe for any `timeout`, however long.
Clock::time_point deadline_after(Duration timeout);

/// Sleeps until a descriptor is ready, and returns false if `deadline` comes first.
bool poll_until(std::span<pollfd> descriptors, Clock::time_point deadline);
bool poll_until(pollfd descriptor, Clock::time_point deadline);

/// Throws unless this process can open `count` more descriptors.
void require_descriptors(size_t count);

/// Throws "Cannot `action`", with the reason in `errno` and its remedy if there is one.
[[noreturn]] void fail_system_call(std::string_view action);

}  // namespace plait::comm
