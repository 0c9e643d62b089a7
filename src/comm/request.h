#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <optional>
#include <vector>

#include "comm/bootstrap.h"
#include "comm/task.h"

namespace plait::comm {

class Request;

/// The hooks run on whichever thread is moving data, so they must be brief, and must not wait for
/// the communicator. What they throw fails it.
struct RequestOptions {
  std::optional<Duration> timeout = {};  ///< Instead of the communicator's.
  /// Asked until it says yes. Nothing starts until then, nor does later work of the same kind.
  std::function<bool()> is_ready = {};
  /// Runs before any of the tasks and, if one is a collective, after all earlier collectives.
  std::function<void()> before = {};
  /// Runs once, when the tasks have finished or failed, just before the request is done.
  std::function<void(const Request&)> after = {};
};

/// Tasks that were started together. Its hooks are destroyed as soon as they have run.
class Request {
 public:
  bool is_done() const { return done_.load(std::memory_order_acquire); }
  bool is_one_sided() const { return is_one_sided_; }
  /// Once done, and in the `after` hook: what went wrong, if anything.
  const std::exception_ptr& failure() const { return failure_; }
  /// Likewise: the rank whose send the receive at `index` among the tasks took.
  int source(size_t index = 0) const { return tasks_.at(index).call.root; }

 private:
  friend class Engine;
  friend class Porter;

  std::vector<Task> tasks_;
  RequestOptions options_;
  size_t unfinished_ = 0;
  size_t next_ = 0;  // The first task that has not begun.
  bool is_one_sided_ = false;
  std::exception_ptr failure_;
  std::atomic<bool> done_ = false;
};

}  // namespace plait::comm
