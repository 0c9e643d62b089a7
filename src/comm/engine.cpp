#include "comm/engine.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "comm/pause.h"

namespace plait::comm {
namespace {

using namespace std::chrono_literals;

bool is_collective(const Task& task) { return !is_point_to_point(task.call.collective); }

bool has_collectives(const std::vector<Task>& tasks) {
  return std::ranges::any_of(tasks, is_collective);
}

void run_once(std::function<void()>& hook) {
  if (const auto taken = std::exchange(hook, nullptr)) {
    taken();
  }
}

}  // namespace

Engine::Engine(const Fabric& fabric, Catalogue& catalogue, const Regions& regions,
               Libraries& libraries, Duration timeout)
    : timeout(timeout),
      fabric_(fabric),
      regions_(regions),
      crowded_(fabric.ranks_per_core() > 1),
      has_far_peers_(!fabric.topology().is_one_host()),
      wake_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)),
      runner_(fabric, catalogue, regions, libraries),
      mailbox_(fabric) {
  if (wake_ < 0) {
    fail("connect", "Could not open an eventfd: ", system_error_text(),
         ". Raise the limit on open files (ulimit -n).");
  }
}

Engine::~Engine() {
  *alarm_ = true;
  if (state_ >= kRequest) {
    abort("The communicator was destroyed with work under way.");
    drain();
  }
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  work_.notify_one();
  if (worker_.joinable()) {
    worker_.join();
  }
  close(wake_);
}

int Engine::run(const Task& task, const std::optional<Duration>& limit) {
  uint64_t idle = 0;
  if (!is_collective(task) || has_news_ || !state_.compare_exchange_strong(idle, kDriven)) {
    const auto request = submit({task}, {.timeout = limit});
    wait(*request, {});
    return request->source();
  }
  if (!known_failure_) {
    direct_timeout_ = limit.value_or(timeout);
    try {
      runner_.begin(task);
    } catch (...) {
      fail_all(std::current_exception());
    }
    drive([&] { return !runner_.is_busy(); }, kNever);
    direct_timeout_.reset();
  }
  if (known_failure_) {
    end_turn();
    std::rethrow_exception(failure());
  }
  end_turn();
  return task.call.root;
}

std::shared_ptr<Request> Engine::start(std::vector<Task> tasks, RequestOptions options) {
  auto request = submit(std::move(tasks), std::move(options));
  call_worker();
  return request;
}

std::shared_ptr<Request> Engine::submit(std::vector<Task> tasks, RequestOptions options) {
  auto request = std::make_shared<Request>();
  request->unfinished_ = tasks.size();
  request->tasks_ = std::move(tasks);
  request->options_ = std::move(options);
  request->options_.timeout = request->options_.timeout.value_or(timeout);
  {
    const std::scoped_lock lock(mutex_);
    inbox_.push_back(request);
    has_news_ = true;
    state_ += kRequest;
  }
  interrupt();
  return request;
}

bool Engine::wait(const Request& request, std::optional<Duration> limit) {
  if (!await([&] { return request.is_done(); }, deadline_after(limit))) {
    return false;
  }
  if (request.failure()) {
    std::rethrow_exception(request.failure());
  }
  return true;
}

void Engine::drain() {
  await([&] { return state_ < kRequest; }, kNever);
}

// Needs no deadline of its own, since whoever drives fails work that stalls.
template <class Done>
bool Engine::await(const Done& done, Clock::time_point deadline) {
  if (done()) {
    return true;
  }
  if (take_turn()) {
    drive(done, deadline);
    end_turn();
  } else if (std::unique_lock lock(mutex_); deadline == kNever) {
    done_.wait(lock, done);
  } else {
    done_.wait_until(lock, deadline, done);
  }
  return done();
}

void Engine::abort(const Failure& reason) {
  {
    const std::scoped_lock lock(mutex_);
    if (failure_ || aborted_) {
      return;
    }
    aborted_ = reason;
    *alarm_ = true;
    has_news_ = true;
    fabric_.journal().fail(*aborted_);
  }
  fabric_.announce();
  interrupt();
}

std::exception_ptr Engine::failure() {
  const std::scoped_lock lock(mutex_);
  return !failure_ && aborted_ ? exception_of("abort", *aborted_) : failure_;
}

bool Engine::take_turn() { return (state_.fetch_or(kDriven) & kDriven) == 0; }

void Engine::end_turn() {
  if (state_.fetch_sub(kDriven) >= kRequest) {
    call_worker();
  }
}

void Engine::call_worker() {
  {
    const std::scoped_lock lock(mutex_);
    if (!worker_.joinable()) {
      worker_ = std::thread(&Engine::serve, this);
    }
  }
  work_.notify_one();
}

void Engine::serve() {
  pthread_setname_np(pthread_self(), "plait-comm");
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    if (state_ < kRequest || !take_turn()) {
      work_.wait(lock);
      continue;
    }
    lock.unlock();
    drive([&] { return state_ < kRequest; }, kNever);
    lock.lock();
    state_ -= kDriven;
  }
}

void Engine::interrupt() {
  if (asleep_) {
    eventfd_write(wake_, 1);
  }
}

template <class Done>
void Engine::drive(const Done& done, Clock::time_point deadline) {
  for (Pause pause(*this); !done();) {
    try {
      if (advance()) {
        pause.end();
        if (deadline != kNever && Clock::now() >= deadline) {
          return;
        }
      } else if (!pause.go_on(deadline)) {
        return;
      }
      if (std::exchange(moved_meanwhile_, false)) {
        pause.end();
      }
    } catch (...) {
      fail_all(std::current_exception());
    }
  }
}

bool Engine::advance() {
  bool moved = runner_.is_busy() && runner_.advance();
  if (has_far_peers_) {
    for (const auto& transport : fabric_.transports()) {
      moved |= transport->flush();
    }
  }
  if (moved) {
    still_since_.reset();
  }
  bool others_moved = has_news_.load(std::memory_order_relaxed);
  if (others_moved) {
    admit();
  }
  others_moved |= !active_.empty() && advance_requests();
  if (others_moved && !moved && runner_.is_busy()) {
    examine_collective();
  }
  return moved || others_moved;
}

void Engine::admit() {
  std::unique_lock lock(mutex_);
  has_news_ = false;
  const Requests admitted = std::exchange(inbox_, {});
  const auto aborted = aborted_;
  lock.unlock();
  active_.insert(active_.end(), admitted.begin(), admitted.end());
  if (known_failure_ || aborted) {
    std::rethrow_exception(known_failure_ ? known_failure_
                                          : exception_of(stall().operation(), *aborted));
  }
  for (const auto& request : admitted) {
    if (has_collectives(request->tasks_)) {
      queue_.push_back(request.get());
    }
    if (request->tasks_.empty() || !std::ranges::all_of(request->tasks_, is_collective)) {
      held_.push_back(request.get());
    }
  }
  begin_transfers();
}

bool Engine::advance_requests() {
  awaits_readiness_ = false;
  bool moved = !held_.empty() && begin_transfers();
  moved |= mailbox_.is_busy() && mailbox_.advance();
  while (!mailbox_.finished().empty()) {
    Request& request = *mailbox_.finished().front();
    mailbox_.finished().pop_front();
    finish_task(request);
    moved = true;
  }
  if (runner_.is_busy() || direct_timeout_ || queue_.empty() || !is_ready(*queue_.front())) {
    return moved;
  }
  Request& request = *queue_.front();
  const auto next = std::ranges::find_if(request.tasks_.begin() + request.next_,
                                         request.tasks_.end(), is_collective);
  const bool last = next == request.tasks_.end();
  if (last) {
    queue_.pop_front();
  }
  if (std::exchange(queue_runs_, !last)) {
    finish_task(request);
  } else {
    run_once(request.options_.before);
    begin_transfers();
  }
  if (!last) {
    request.next_ = next - request.tasks_.begin() + 1;
    runner_.begin(*next);
  }
  return true;
}

bool Engine::is_ready(Request& request) {
  auto& ask = request.options_.is_ready;
  if (ask && ask()) {
    ask = nullptr;
  }
  awaits_readiness_ |= static_cast<bool>(ask);
  return !ask;
}

// Sends and receives begin in the order of their requests, and at once unless a hook that must
// follow earlier collectives has yet to run.
bool Engine::begin_transfers() {
  const size_t held = held_.size();
  while (!held_.empty()) {
    Request& request = *held_.front();
    if ((request.options_.before && has_collectives(request.tasks_)) || !is_ready(request)) {
      break;
    }
    held_.pop_front();
    run_once(request.options_.before);
    for (Task& task : request.tasks_) {
      if (!is_collective(task)) {
        mailbox_.begin(task, request);
      }
    }
    if (request.tasks_.empty()) {
      complete(request);
    }
  }
  return held_.size() < held;
}

void Engine::finish_task(Request& request) {
  if (--request.unfinished_ == 0) {
    complete(request);
  }
}

void Engine::complete(Request& request) {
  awaits_readiness_ = false;
  request.options_.is_ready = nullptr;
  request.options_.before = nullptr;
  if (const auto after = std::exchange(request.options_.after, nullptr)) {
    after(request);
  }
  const auto place = std::ranges::find(active_, &request, &std::shared_ptr<Request>::get);
  const auto kept = std::move(*place);
  active_.erase(place);
  {
    const std::scoped_lock lock(mutex_);
    state_ -= kRequest;
    request.done_.store(true, std::memory_order_release);
  }
  done_.notify_all();
}

void Engine::sleep(std::chrono::nanoseconds limit) {
  descriptors_.assign(1, {.fd = wake_, .events = POLLIN, .revents = 0});
  asleep_ = true;
  for (const auto& transport : fabric_.transports()) {
    transport->arm(descriptors_);
  }
  if (!has_news_ && !try_again()) {
    const timespec pause{.tv_sec = 0, .tv_nsec = limit.count()};
    ppoll(descriptors_.data(), descriptors_.size(), &pause, nullptr);
  }
  for (const auto& transport : fabric_.transports()) {
    transport->disarm();
  }
  asleep_ = false;
  if (eventfd_t rings = 0; descriptors_.front().revents != 0) {
    eventfd_read(wake_, &rings);
  }
}

Stall Engine::stall() const {
  Stall stall;
  runner_.describe(stall);
  mailbox_.describe(stall);
  return stall;
}

// Each verdict is checked against the messages again: a rank may send, finish and exit meanwhile.
void Engine::examine(Duration stalled) {
  const Stall stall = this->stall();
  Duration patience = direct_timeout_.value_or(Duration::max());
  for (const auto& request : active_) {
    patience = std::min(patience, *request->options_.timeout);
  }
  if (const auto failure = judge(stall, stalled, patience); failure && !try_again()) {
    std::rethrow_exception(exception_of(stall.operation(), *failure));
  }
}

// Steady sends and receives, such as a heartbeat, must not hide a collective that has stalled.
void Engine::examine_collective() {
  const auto now = Clock::now();
  if (!still_since_) {
    still_since_ = examined_ = now;
  }
  if (now - examined_ < 10ms) {
    return;
  }
  examined_ = now;
  Stall stall;
  runner_.describe(stall);
  const Duration patience = direct_timeout_ ? *direct_timeout_ : *queue_.front()->options_.timeout;
  const auto failure = judge(stall, std::chrono::floor<Duration>(now - *still_since_), patience);
  if (failure && !runner_.advance()) {
    std::rethrow_exception(exception_of(stall.operation(), *failure));
  }
  if (failure) {
    still_since_.reset();
  }
}

std::optional<Failure> Engine::judge(const Stall& stall, Duration stalled,
                                     Duration patience) const {
  auto failure = diagnose(fabric_, stall);
  return !failure && stalled >= patience ? explain_timeout(fabric_, stall, patience) : failure;
}

void Engine::fail_all(std::exception_ptr failure) {
  if (!known_failure_) {
    known_failure_ = failure;
    regions_.withdraw();
    fabric_.journal().fail(failure_of(failure));
    fabric_.announce();
    const std::scoped_lock lock(mutex_);
    failure_ = std::move(failure);
    *alarm_ = true;
  }
  runner_.abandon();
  mailbox_.abandon();
  if (Staging* const staging = fabric_.staging()) {
    staging->abandon();
  }
  queue_.clear();
  held_.clear();
  queue_runs_ = false;
  while (!active_.empty()) {
    active_.front()->failure_ = known_failure_;
    try {
      complete(*active_.front());
    } catch (...) {  // NOLINT(bugprone-empty-catch): the hook is gone, and the next try completes.
    }
  }
}

}  // namespace plait::comm
