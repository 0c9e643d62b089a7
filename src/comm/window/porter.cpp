// Who does the porter's work, and when they sleep. The work itself is in parcels.cpp.
#include "comm/window/porter.h"

#include <pthread.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace plait::comm {
namespace {

using namespace std::chrono_literals;

// How long a caller, and the thread, go on looking once nothing moves.
constexpr Clock::duration kCallerLingers = 200us;
constexpr Clock::duration kThreadLingers = 50us;
// While callers do its work, the thread does not wake for each message, but looks this often.
constexpr Clock::duration kStandby = 250us;
constexpr Clock::duration kBetweenExaminations = 10ms;

}  // namespace

Porter::Porter(const Fabric& fabric, Engine& engine)
    : fabric_(fabric),
      engine_(engine),
      alarm_(engine.alarm()),
      spins_(fabric.ranks_per_core() > 1 ? 0 : 256) {}

Porter::~Porter() {
  if (wake_ >= 0) {
    ::close(wake_);
  }
}

void Porter::connect(std::unique_ptr<Fabric> link) {
  const Lock lock = enter();
  link_ = std::move(link);
  const Group& group = fabric_.group();
  const std::vector<int>& hosts = link_->topology().host_of;
  for (int peer = 0; peer < group.ranks; ++peer) {
    if (peer != group.rank) {
      ferries_.try_emplace(peer, link_->to(peer), hosts[peer] != hosts[group.rank], peer,
                           group.name(peer), dock_);
    }
  }
  if (is_asleep_) {
    eventfd_write(wake_, 1);
  }
}

void Porter::add(Window& window) {
  const Lock lock = enter();
  if (window.on_device() && !dock_.staging) {
    dock_.staging.emplace(window.device(), engine_.timeout);
  }
  if (!thread_.joinable()) {
    wake_ = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (wake_ < 0) {
      fail("window", "Could not open an eventfd: ", system_error_text(),
           ". Raise the limit on open files (ulimit -n).");
    }
    thread_ = std::thread(&Porter::serve, this);
  }
  dock_.windows[window.number()] = &window;
}

void Porter::remove(Window& window) {
  Lock lock = enter();
  await(lock, [&] { return !open_.contains(&window); }, kNever);
  dock_.windows.erase(window.number());
  window.board_of(window.rank())->is_open = 0;
  for (auto& [peer, ferry] : ferries_) {
    if (window.board_of(peer) == nullptr) {
      ferry.forget(window);
    }
  }
  hand_over();
}

void Porter::close() {
  Lock lock = enter();
  if (!open_.empty()) {
    fail_all({Failure::Kind::kOwn, "The communicator was destroyed with work under way."});
  }
  const auto is_settled = [&](auto& entry) {
    auto& [peer, ferry] = entry;
    return ferry.is_settled() || ferry.has_ended() || find_loss(fabric_, peer);
  };
  // The second round confirms what arrived during the first.
  const auto start = Clock::now();
  for (int round = 0; round < 2; ++round) {
    for (auto& [peer, ferry] : ferries_) {
      ferry.settle_up();
    }
    while (!failure_ && Clock::now() - start < engine_.timeout.load() &&
           !std::ranges::all_of(ferries_, is_settled)) {
      if (!guarded(&Porter::step)) {
        pause_polling(start);
      }
    }
  }
  is_closed_ = true;
  lock.unlock();
  if (thread_.joinable()) {
    eventfd_write(wake_, 1);
    thread_.join();
  }
  lock.lock();
  ferries_.clear();
  link_.reset();
  dock_.staging.reset();
}

Porter::Lock Porter::enter() {
  Lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    ++entering_;
    lock.lock();
    --entering_;
  }
  return lock;
}

// A caller that leaves work behind makes sure that the thread takes it up. One that has read from
// the connections may have left messages in their buffers, of which no descriptor tells.
void Porter::hand_over() {
  const bool has_work = !open_.empty() || has_backlog();
  if ((has_work || (is_attended_ && is_listening_)) && std::exchange(is_asleep_, false)) {
    eventfd_write(wake_, 1);
  }
  is_attended_ &= !has_work;
}

void Porter::run(Window& window, const Access& access) {
  Lock lock = enter();
  const auto request = submit(window, access, {});
  await(lock, [&] { return request->is_done(); }, kNever);
  hand_over();
  if (request->failure()) {
    std::rethrow_exception(request->failure());
  }
}

std::shared_ptr<Request> Porter::start(Window& window, const Access& access,
                                       RequestOptions options) {
  const Lock lock = enter();
  auto request = submit(window, access, std::move(options));
  hand_over();
  return request;
}

bool Porter::wait(const Request& request, std::optional<Duration> limit) {
  if (!request.is_done()) {
    Lock lock = enter();
    await(lock, [&] { return request.is_done(); }, deadline_after(limit));
    hand_over();
  }
  if (!request.is_done()) {
    return false;
  }
  if (request.failure()) {
    std::rethrow_exception(request.failure());
  }
  return true;
}

void Porter::drain() {
  Lock lock = enter();
  for (const auto& [number, window] : dock_.windows) {
    if (window->has_tenant()) {  // This does nothing but wait until its orders have started.
      submit(*window, Access::flush(window->rank()), {});
    }
  }
  await(lock, [&] { return open_.empty(); }, kNever);
  hand_over();
}

// Needs no deadline of its own, since the thread fails calls that stall.
template <class Done>
bool Porter::await(Lock& lock, const Done& done, Clock::time_point deadline) {
  for (auto moved_at = Clock::time_point::min(); !done();) {
    is_attended_ = true;
    const bool moved = guarded(&Porter::step);
    if (done()) {
      break;
    }
    const auto now = Clock::now();
    if (moved || moved_at == Clock::time_point::min()) {
      moved_at = now;
    }
    if (now >= deadline) {
      return false;
    }
    if (now - moved_at > kCallerLingers) {
      hand_over();
      if (deadline != kNever) {
        return done_.wait_until(lock, deadline, done);
      }
      done_.wait(lock, done);
    } else if (!moved || entering_ > 0) {
      lock.unlock();
      sched_yield();
      lock = enter();
    }
  }
  return true;
}

void Porter::serve() {
  pthread_setname_np(pthread_self(), "plait-porter");
  Lock lock = enter();
  auto moved_at = Clock::now();
  auto submitted_at = moved_at;
  for (auto examined = moved_at; !is_closed_;) {
    const bool moved = guarded(&Porter::step);
    const auto now = Clock::now();
    if (moved) {
      moved_at = now;
    }
    if (std::exchange(has_new_calls_, false)) {
      submitted_at = now;
    }
    if (now - examined >= kBetweenExaminations) {
      examined = now;
      guarded(&Porter::examine);
    }
    if (is_attended_ || now - moved_at > kThreadLingers) {
      rest(lock, now - std::max(moved_at, submitted_at));
    } else if (!moved || entering_ > 0) {
      lock.unlock();
      do {
        sched_yield();
      } while (entering_ > 0 && Clock::now() - now < kCallerLingers);
      lock = enter();
    }
  }
}

void Porter::rest(Lock& lock, Clock::duration idle) {
  const bool stands_by = std::exchange(is_attended_, false);
  const bool listens = link_ && !failure_ && !stands_by;
  descriptors_.assign(1, {.fd = wake_, .events = POLLIN, .revents = 0});
  if (listens) {
    for (const auto& transport : link_->transports()) {
      transport->arm(descriptors_);
    }
  }
  if (!listens || !guarded(&Porter::step)) {
    // Neither a stream nor a peer's store wakes a sleeper.
    const bool polls = !held_.empty() || std::ranges::any_of(waits_, [](const Parcel& wait) {
      return wait.window->board_of(wait.access.peer) != nullptr;
    });
    const Clock::duration limit = stands_by                   ? kStandby
                                  : polls                     ? (idle < 100ms ? 100us : 2ms)
                                  : listens || !open_.empty() ? kBetweenExaminations
                                                              : 100ms;
    const timespec pause{.tv_sec = 0, .tv_nsec = std::chrono::nanoseconds(limit).count()};
    is_asleep_ = true;
    is_listening_ = listens;
    lock.unlock();
    ppoll(descriptors_.data(), descriptors_.size(), &pause, nullptr);
    if (eventfd_t rings = 0; descriptors_.front().revents != 0) {
      eventfd_read(wake_, &rings);
    }
    lock = enter();
    is_asleep_ = false;
  }
  if (listens) {
    for (const auto& transport : link_->transports()) {
      transport->disarm();
    }
  }
}

}  // namespace plait::comm
