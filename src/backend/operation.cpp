#include "backend/operation.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <iterator>
#include <mutex>
#include <utility>
#include <vector>

#include "backend/completions.h"
#include "base/error.h"

namespace plait::backend {

// Nothing that may take the GIL happens under the mutex, since its holders take the mutex too.
struct Operation::State {
  struct Entry {
    Plan plan;
    std::function<void()> on_end;
  };

  std::mutex mutex;
  std::condition_variable ended;
  std::atomic<bool> done = false;
  std::exception_ptr failure;
  std::vector<Entry> entries;
  std::vector<std::function<void()>> sequels;

  void pack() const {
    for (const auto& entry : entries) {
      entry.plan.pack();
    }
  }

  std::exception_ptr unpack() const {
    try {
      for (const auto& entry : entries) {
        entry.plan.unpack();
      }
    } catch (...) {
      return std::current_exception();
    }
    return nullptr;
  }

  void end(std::exception_ptr outcome) {
    for (const auto& entry : entries) {
      if (entry.on_end) {
        entry.on_end();
      }
    }
    std::unique_lock lock(mutex);
    failure = std::move(outcome);
    done = true;
    auto due = std::exchange(sequels, {});
    lock.unlock();
    ended.notify_all();
    for (auto& sequel : due) {
      completions::post(std::exchange(sequel, nullptr));
    }
  }

  void release() {
    std::vector<Entry> released;
    const std::scoped_lock lock(mutex);
    if (done) {
      released.swap(entries);
    }
  }
};

Operation::Operation() : state_(std::make_shared<State>()) {}

Operation::~Operation() {
  if (request_ && origin_.is_here()) {
    when_done([state = state_] { state->release(); });
  }
}

size_t Operation::add(Plan plan, std::optional<comm::Duration> timeout,
                      std::function<void()> on_end) {
  timeout_ = std::max(timeout_, timeout);
  accelerator_ = plan.accelerator() ? plan.accelerator() : accelerator_;
  for (const auto& task : plan.tasks()) {
    has_collectives_ = has_collectives_ || !comm::is_point_to_point(task.call.collective);
  }
  const size_t first = std::exchange(tasks_, tasks_ + plan.tasks().size());
  state_->entries.push_back({std::move(plan), std::move(on_end)});
  return first;
}

std::shared_ptr<comm::Request> Operation::start(
    const std::shared_ptr<comm::Communicator>& communicator) {
  std::vector<comm::Task> tasks;
  tasks.reserve(tasks_);
  for (auto& entry : state_->entries) {
    std::ranges::move(entry.plan.tasks(), std::back_inserter(tasks));
  }
  if (tasks.empty()) {
    state_->end(nullptr);
    return nullptr;
  }
  comm::RequestOptions options{.timeout = timeout_};
  options.is_ready = [state = state_] {
    return std::ranges::all_of(state->entries,
                               [](const auto& entry) { return entry.plan.is_ready(); });
  };
  options.before = [state = state_] { state->pack(); };
  options.after = [state = state_](const comm::Request& request) {
    state->end(request.failure() ? request.failure() : state->unpack());
  };
  try {
    auto request = communicator->start(std::move(tasks), std::move(options));
    const std::scoped_lock lock(state_->mutex);
    request_ = request;
    communicator_ = communicator;
    return request;
  } catch (...) {
    cancel(std::current_exception());
    throw;
  }
}

void Operation::cancel(std::exception_ptr reason) {
  if (!is_done()) {
    state_->end(std::move(reason));
  }
}

bool Operation::wait(std::optional<comm::Duration> limit) {
  if (is_done()) {
    return true;
  }
  origin_.require_here("wait");
  std::unique_lock lock(state_->mutex);
  require(request_ || is_done(), "wait",
          "This call is part of a batch that has not been started. Wait after the batch's end.");
  const auto communicator = communicator_.lock();
  if (!communicator) {  // Its destructor is failing the request.
    state_->ended.wait(lock, [&] { return is_done(); });
    return true;
  }
  lock.unlock();
  const c10::OptionalDeviceGuard restoring(accelerator_);  // Its adaptor leaves it selected.
  try {
    return communicator->wait(*request_, limit);
  } catch (...) {
    if (!failure()) {
      throw;
    }
    return true;
  }
}

bool Operation::is_done() const { return state_->done; }

std::exception_ptr Operation::failure() const { return is_done() ? state_->failure : nullptr; }

int Operation::source(size_t task) const {
  const std::scoped_lock lock(state_->mutex);
  return request_->source(task);
}

void Operation::when_done(std::function<void()> sequel) {
  if (const std::scoped_lock lock(state_->mutex); !is_done()) {
    state_->sequels.push_back(std::exchange(sequel, nullptr));
    return;
  }
  sequel();
}

void Operation::release() { state_->release(); }

}  // namespace plait::backend
