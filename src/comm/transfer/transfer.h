#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "comm/bootstrap.h"

namespace plait::comm::transfer {

/// Keeps memory alive. Only a caller's thread lets go of it, and never under a lock, since that may
/// need Python's.
using Owner = std::shared_ptr<void>;

/// An error that has yet to be thrown, by any number of threads.
struct Fault {
  template <class Kind, class... Parts>
  static Fault of(const Parts&... parts) {
    return {&fail<Kind, std::string>, concat(parts...)};
  }
  void raise(std::string_view operation) const { thrower(operation, text); }

  void (*thrower)(std::string_view, const std::string&);
  std::string text;
};

/// A read, a write or a notice under way. Its engine's timeout bounds it.
class Transfer {
 public:
  Transfer(std::string_view operation, Owner owner)
      : operation_(operation), owner_(std::move(owner)) {}

  /// Whether it has succeeded or failed, after waiting for that at most so long.
  bool is_done(Duration patience = {});
  /// Throws its failure.
  void wait();
  void finish(std::optional<Fault> fault);

 private:
  const std::string_view operation_;
  std::mutex mutex_;
  std::condition_variable finished_;
  Owner owner_;
  bool is_done_ = false;
  std::optional<Fault> fault_;
};

}  // namespace plait::comm::transfer
