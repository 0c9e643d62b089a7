// Owning file descriptors, and waiting for them.
#pragma once

#include <poll.h>

#include <cstddef>
#include <functional>
#include <span>
#include <string_view>

#include "comm/bootstrap.h"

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

/// Sleeps until a descriptor is ready, and returns false if `deadline` comes first.
bool poll_until(std::span<pollfd> descriptors, Clock::time_point deadline);
bool poll_until(pollfd descriptor, Clock::time_point deadline);

/// Throws unless this process can open `count` more descriptors.
void require_descriptors(size_t count);

/// Throws "Cannot `action`", with the reason in `errno` and its remedy if there is one.
[[noreturn]] void fail_system_call(std::string_view action);

}  // namespace plait::comm
