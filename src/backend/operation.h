#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>

#include "backend/plan.h"
#include "base/origin.h"
#include "comm/communicator.h"

namespace plait::backend {

/// Plans that are started together, as one request. It keeps their memory until they are done,
/// also if it is destroyed first, and never lets go of it on a thread that is moving data.
class Operation {
 public:
  Operation();
  ~Operation();
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;

  /// Before `start`. Returns the index of the plan's first task. The longest `timeout` holds for
  /// all. `on_end`, if any, runs as the request ends and has the duties of a hook.
  size_t add(Plan plan, std::optional<comm::Duration> timeout, std::function<void()> on_end);
  bool has_collectives() const { return has_collectives_; }
  /// Does not keep `communicator` alive, whose end fails the operation. Null if it has no task.
  std::shared_ptr<comm::Request> start(const std::shared_ptr<comm::Communicator>& communicator);
  /// Instead of `start`.
  void cancel(std::exception_ptr reason);

  /// Moves data until the operation is done or has failed. Returns false if `limit` passes first.
  bool wait(std::optional<comm::Duration> limit = {});
  bool is_done() const;
  /// Null until it is done.
  std::exception_ptr failure() const;
  /// Once done: the rank whose send the receive at `task` took.
  int source(size_t task) const;

  /// Runs `sequel` now if the operation is done, and otherwise then, on a completion thread.
  void when_done(std::function<void()> sequel);
  /// Once done, lets go of the plans.
  void release();

 private:
  struct State;

  std::shared_ptr<State> state_;  // Shared with the request's hooks.
  std::optional<comm::Duration> timeout_;
  std::optional<c10::Device> accelerator_;
  size_t tasks_ = 0;
  bool has_collectives_ = false;
  Origin origin_{"process group"};
  // Under the state's mutex.
  std::weak_ptr<comm::Communicator> communicator_;
  std::shared_ptr<comm::Request> request_;
};

}  // namespace plait::backend
