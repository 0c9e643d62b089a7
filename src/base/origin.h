#pragma once

#include <cstdint>
#include <string_view>

namespace plait {

/// Remembers the process that made it. A forked child inherits memory, files and sockets but no
/// threads, and whatever it did with them would pass for its parent's doing.
class Origin {
 public:
  /// `owner` is a literal, for errors to tell.
  explicit Origin(std::string_view owner);

  bool is_here() const { return forks_ == forks_so_far_; }
  /// Throws a UsageError in a forked child.
  void require_here(std::string_view operation) const;

 private:
  // Spares every call a getpid. It changes only in a new child, which has one thread.
  static uint64_t forks_so_far_;

  std::string_view owner_;
  uint64_t forks_;
};

}  // namespace plait
