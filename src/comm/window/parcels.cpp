// The porter's work on calls, from their start to their end or failure. All of it needs its lock.
#include <algorithm>
#include <utility>

#include "comm/window/porter.h"

namespace plait::comm {
namespace {

std::string awaited_deed(const Access& access) {
  if (access.kind == Access::Kind::kWait && access.counter >= kUserSignals) {
    return "to join a kernel's barrier, send or receive";
  }
  return access.kind == Access::Kind::kWait
             ? concat("to give signal ", access.counter, ' ', access.value, " times in all")
             : concat("to serve a ", access.name());
}

// A tenant queues nothing for mapped peers, but Porter::drain relies on any flush to follow it.
bool follows_tenant(const Parcel& parcel) {
  const Access& access = parcel.access;
  return !access.by_tenant && access.kind != Access::Kind::kWait &&
         (access.kind == Access::Kind::kFlush || parcel.window->board_of(access.peer) == nullptr);
}

bool must_follow(const Parcel& later, const Parcel& earlier) {
  const auto is_ordered = [](const Access& access) {
    return access.keeps_turn && access.kind != Access::Kind::kWait;
  };
  const int one = later.access.peer;
  const int other = earlier.access.peer;
  return later.window == earlier.window &&
         ((is_ordered(later.access) && is_ordered(earlier.access)) ||
          (earlier.mark && follows_tenant(later))) &&
         (one == other || one == kAnyRank || other == kAnyRank);
}

// Notes, as soon as it is ready, which of the tenant's orders it comes after.
bool is_due(Parcel& parcel, const RequestOptions& options) {
  if (!parcel.mark) {
    if (options.is_ready && !options.is_ready()) {
      return false;
    }
    if (!parcel.window->has_tenant() || !follows_tenant(parcel)) {
      return true;
    }
    parcel.mark = parcel.window->mark();
  }
  return parcel.window->has_passed(*parcel.mark);
}

void require_communicator(bool exists, const Access& access) {
  require(exists, access.name(), "The window's communicator was destroyed.");
}

}  // namespace

std::shared_ptr<Request> Porter::submit(Window& window, const Access& access,
                                        RequestOptions options) {
  require_communicator(!is_closed_, access);
  auto request = std::make_shared<Request>();
  request->is_one_sided_ = true;
  request->unfinished_ = 1;
  request->options_ = std::move(options);
  request->options_.timeout = request->options_.timeout.value_or(engine_.timeout);
  if (dock_.staging) {
    dock_.staging->timeout = engine_.timeout.load();
  }
  ++open_[&window];
  held_.push_back({&window, access, request});
  has_new_calls_ = true;
  guarded(&Porter::send_off);
  return request;
}

std::shared_ptr<Request> Porter::finished(RequestOptions options) {
  auto request = std::make_shared<Request>();
  request->is_one_sided_ = true;
  request->options_ = std::move(options);
  conclude(*request);
  return request;
}

// Runs `action` unless the communicator has failed, and fails it with what that throws.
bool Porter::guarded(bool (Porter::*action)()) {
  try {
    if (!failure_ && *alarm_) {
      std::rethrow_exception(engine_.failure());
    }
    if (!failure_) {
      const bool moved = (this->*action)() || !dock_.finished.empty();
      complete();
      return moved;
    }
    fail_all(*failure_);
  } catch (...) {
    fail_all(failure_of(std::current_exception()));
  }
  return false;
}

// Starts the calls that are ready, and reads nothing.
bool Porter::send_off() {
  bool moved = false;
  for (auto parcel = held_.begin(); parcel != held_.end();) {
    RequestOptions& options = parcel->request->options_;
    const auto goes_first = [&](const Parcel& earlier) { return must_follow(*parcel, earlier); };
    const bool is_behind = std::any_of(held_.begin(), parcel, goes_first);
    // One that is behind another takes its mark too, unless that means asking a device.
    const bool is_ready = !(is_behind && options.is_ready) && is_due(*parcel, options);
    if (is_behind || !is_ready) {
      ++parcel;
      continue;
    }
    if (options.before) {
      options.before();
    }
    dispatch(*parcel);
    parcel = held_.erase(parcel);
    moved = true;
  }
  for (auto& [peer, ferry] : ferries_) {
    moved |= ferry.send();
  }
  return moved;
}

// If it throws, it has kept nothing of `parcel`.
void Porter::dispatch(Parcel parcel) {
  Window& window = *parcel.window;
  const Access& access = parcel.access;
  parcel.since = {};
  if (access.kind == Access::Kind::kWait) {
    waits_.push_back(std::move(parcel));
    return;
  }
  if (access.peer == kAnyRank) {
    for (auto& [peer, ferry] : ferries_) {
      if (window.board_of(peer) == nullptr) {
        ferry.add({&window, Access::flush(peer), parcel.request});
        ++parcel.request->unfinished_;
        ++open_[&window];
      }
    }
  } else if (Board* const board = window.board_of(access.peer); board == nullptr) {
    Ferry& ferry = ferries_.at(access.peer);
    return ferry.add(std::move(parcel));
  } else if (access.kind != Access::Kind::kFlush &&
             !apply_if_open(access, window.data_of(access.peer), *board, window.rank(),
                            staging_for(window, dock_))) {
    parcel.refusal = refusal_of(window, access);
  }
  dock_.finished.push_back(std::move(parcel));
}

bool Porter::step() {
  bool moved = false;
  if (link_) {
    for (const auto& transport : link_->transports()) {
      moved |= transport->flush();
    }
  }
  for (auto& [peer, ferry] : ferries_) {
    moved |= ferry.receive();
  }
  moved |= send_off();
  for (auto wait = waits_.begin(); wait != waits_.end();) {
    if (is_in_vain(*wait->window, wait->access)) {
      wait->refusal = refusal_of(*wait->window, wait->access);
    } else if (const uint64_t count = wait->window->count(wait->access.peer, wait->access.counter);
               count < wait->access.value) {
      moved |= std::exchange(wait->done, count) != count;
      ++wait;
      continue;
    }
    dock_.finished.push_back(std::move(*wait));
    wait = waits_.erase(wait);
  }
  return moved;
}

// A rank frees a window after its last signal, so the count is read second.
bool Porter::is_in_vain(const Window& window, const Access& wait) const {
  const Board* const board = window.board_of(wait.peer);
  return (board != nullptr ? board->is_open == 0 : ferries_.at(wait.peer).peer_has_freed(window)) &&
         window.count(wait.peer, wait.counter) < wait.value;
}

// A rank that fails frees its windows as it unwinds, and then that failure is the cause.
std::exception_ptr Porter::refusal_of(const Window& window, const Access& access) const {
  const auto loss = find_loss(fabric_, access.peer);
  if (loss && fabric_.status(access.peer).failure) {
    std::rethrow_exception(exception_of(access.name(), *loss));
  }
  return window.refusal_of(access);
}

bool Porter::has_backlog() const {
  return !failure_ &&
         std::ranges::any_of(ferries_, [](const auto& each) { return each.second.has_backlog(); });
}

bool Porter::examine() {
  const auto now = Clock::now();
  const auto stalled = [&](Parcel& parcel, uint64_t progress) {
    if (std::exchange(parcel.progress, progress) != progress ||
        parcel.since == Clock::time_point()) {
      parcel.since = now;
    }
    return std::chrono::floor<Duration>(now - parcel.since);
  };
  const auto patience = [](const Parcel& parcel) {
    return parcel.request->options_.timeout.value_or(Duration::max());
  };
  std::optional<Failure> failure;
  const auto look_at = [&](Parcel& parcel, uint64_t progress) {
    if (const Duration waited = stalled(parcel, progress); !failure && waited > Duration(0)) {
      failure = judge(*parcel.window, parcel.access, waited, patience(parcel));
    }
  };
  for (auto& [peer, ferry] : ferries_) {
    if (Parcel* const parcel = ferry.oldest()) {
      look_at(*parcel, ferry.progress());
    }
  }
  for (Parcel& wait : waits_) {
    const int peer = wait.access.peer;
    const bool is_mapped = wait.window->board_of(peer) != nullptr;
    look_at(wait, wait.window->count(peer, wait.access.counter) +
                      (is_mapped ? 0 : ferries_.at(peer).long_writes()));
  }
  // The stream of a call may be waiting for an earlier one, which then gives the better reason.
  for (Parcel& parcel : held_) {
    if (stalled(parcel, open_.at(parcel.window)) / 2 >= patience(parcel) && !failure) {
      failure = explain_timeout(fabric_, {}, 2 * patience(parcel));
    }
  }
  if (failure) {
    fail_all(*failure);
  }
  return false;
}

// What a rank sent before it left or died still counts.
std::optional<Failure> Porter::judge(const Window& window, const Access& access, Duration waited,
                                     Duration patience) const {
  const int peer = access.peer;
  auto failure = find_loss(fabric_, peer);
  if (window.board_of(peer) == nullptr && !fabric_.status(peer).failure) {
    if (!ferries_.at(peer).has_ended()) {
      failure.reset();
    } else if (!failure && link_->status(peer).presence == Status::Presence::kGone) {
      failure = find_loss(*link_, peer);
    }
  }
  if (!failure && waited >= patience) {
    failure = explain_timeout(fabric_, peer, awaited_deed(access), patience);
  }
  const bool is_over =
      access.kind == Access::Kind::kWait && window.count(peer, access.counter) >= access.value;
  return is_over ? std::nullopt : failure;
}

void Porter::check_wait(Window& window, const Access& access, Duration waited) {
  const Lock lock = enter();
  require_communicator(!is_closed_, access);
  guarded(&Porter::step);
  if (!failure_ && is_in_vain(window, access) && !fabric_.status(access.peer).failure) {
    std::rethrow_exception(window.refusal_of(access));
  }
  if (const auto failure = failure_ ? failure_ : judge(window, access, waited, engine_.timeout)) {
    fail_all(*failure);
    std::rethrow_exception(exception_of(access.name(), *failure));
  }
  hand_over();
}

void Porter::fail_all(const Failure& failure) {
  if (!failure_) {
    failure_ = failure;
    engine_.abort(failure);
    if (dock_.staging) {
      dock_.staging->abandon();
    }
  }
  const size_t sound = dock_.finished.size();
  for (auto& [peer, ferry] : ferries_) {
    ferry.abandon();
  }
  for (auto* const parcels : {&waits_, &held_}) {
    std::ranges::move(*parcels, std::back_inserter(dock_.finished));
    parcels->clear();
  }
  for (size_t index = sound; index < dock_.finished.size(); ++index) {
    const Parcel& parcel = dock_.finished[index];
    parcel.request->failure_ = exception_of(parcel.access.name(), *failure_);
  }
  while (!dock_.finished.empty()) {
    try {
      complete();
    } catch (...) {  // NOLINT(bugprone-empty-catch): the hook is gone, and the next try goes on.
    }
  }
}

void Porter::complete() {
  if (dock_.finished.empty()) {
    return;
  }
  done_.notify_all();  // They wake once the lock is free.
  while (!dock_.finished.empty()) {
    const Parcel parcel = std::move(dock_.finished.front());
    dock_.finished.pop_front();
    if (const auto count = open_.find(parcel.window); --count->second == 0) {
      open_.erase(count);
    }
    Request& request = *parcel.request;
    if (!request.failure_) {
      request.failure_ = parcel.refusal;
    }
    if (--request.unfinished_ == 0) {
      conclude(request);
    }
  }
}

void Porter::conclude(Request& request) {
  std::exception_ptr thrown;
  try {
    if (const auto after = std::exchange(request.options_, {}).after) {
      after(request);
    }
  } catch (...) {
    request.failure_ = thrown = std::current_exception();
  }
  request.done_.store(true, std::memory_order_release);
  if (thrown) {
    std::rethrow_exception(thrown);
  }
}

}  // namespace plait::comm
