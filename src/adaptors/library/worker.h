#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "comm/bootstrap.h"

namespace plait::comm::library {

/// A thread for calls that block, perhaps for ever. Nobody joins it, so a job owns what it uses.
class Worker {
 public:
  Worker() {
    std::thread([state = state_] { serve(*state); }).detach();
  }
  ~Worker() {
    const std::scoped_lock lock(state_->mutex);
    state_->is_dismissed = true;
    state_->changed.notify_all();
  }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// It must be idle.
  void start(std::function<void()> job) {
    const std::scoped_lock lock(state_->mutex);
    state_->job = std::move(job);
    state_->is_busy = true;
    state_->changed.notify_all();
  }

  bool is_busy() const { return state_->is_busy; }

  /// Whether it is idle. Then throws what its last job threw.
  bool test() const {
    if (is_busy()) {
      return false;
    }
    if (state_->failure) {
      std::rethrow_exception(state_->failure);
    }
    return true;
  }

  /// Whether it became idle in time.
  bool wait(Duration limit) const {
    std::unique_lock lock(state_->mutex);
    return state_->changed.wait_for(lock, limit, [&] { return !is_busy(); });
  }

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable changed;
    std::function<void()> job;
    std::exception_ptr failure;
    std::atomic<bool> is_busy = false;
    bool is_dismissed = false;
  };

  static void serve(State& state) {
    std::unique_lock lock(state.mutex);
    while (true) {
      state.changed.wait(lock, [&] { return state.job || state.is_dismissed; });
      auto job = std::exchange(state.job, nullptr);
      if (!job) {
        return;
      }
      lock.unlock();
      state.failure = nullptr;
      try {
        job();
      } catch (...) {
        state.failure = std::current_exception();
      }
      job = nullptr;  // Which may destroy the Worker.
      lock.lock();
      state.is_busy = false;
      state.changed.notify_all();
    }
  }

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace plait::comm::library
