#include "comm/kernel/proxy.h"

#include <pthread.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "comm/api/boundary.h"
#include "comm/diagnosis.h"
#include "comm/kernel/mistakes.h"
#include "plait/kernel/platform.h"

namespace plait::comm {
namespace {

using namespace std::chrono_literals;
namespace layout = kernel::layout;
namespace platform = kernel::platform;

constexpr Clock::duration kProxyLingers = 100us;
constexpr Clock::duration kBetweenPolls = 1ms;  // At most.
constexpr Clock::duration kBetweenWatches = 20ms;

Access access_for(const layout::Order& order, bool on_device) {
  using enum layout::Call;
  const auto& [call, peer, counter, memory, bytes, offset, value] = order;
  if (call == kSignal || call == kPutValue) {
    return call == kSignal ? Access::signal(peer, counter, value)
                           : Access::put_value(value, peer, offset);
  }
  Access access =
      call == kGet ? Access::get(const_cast<void*>(memory), bytes, peer, offset)
                   : Access::put(memory, bytes, peer, offset, call == kPut ? kNoSignal : counter);
  access.on_device = on_device;
  return access;
}

std::string_view waiter_on(int counter) {
  if (counter < layout::kFirstChannel) {
    return counter < layout::kFirstBarrier ? "kernel wait_signal" : "kernel barrier";
  }
  const int which = (counter - layout::kFirstChannel) % layout::kChannelCounters;
  return which == layout::kSize ? "kernel send" : "kernel recv";
}

template <class Action>
std::exception_ptr thrown_by(const Action& action) {
  try {
    action();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

plait_status_t status_for(const std::exception_ptr& error) {
  return api::status_of([&] { std::rethrow_exception(error); });
}

}  // namespace

std::shared_ptr<Proxy> Proxy::open(Window& window) {
  std::shared_ptr<Proxy> proxy(new Proxy(window));
  require(window.admit(proxy), "kernel_open",
          "The window has a handle already. Copy that one, or close it first.");
  try {
    proxy->thread_ = std::make_unique<std::thread>(&Proxy::serve, proxy.get());
  } catch (...) {
    window.dismiss(*proxy);
    throw;
  }
  return proxy;
}

Proxy::Proxy(Window& window)
    : window_(window),
      group_(window.group()),
      tables_(window),
      is_unflushed_(window.ranks(), true),  // By an earlier handle, for all that this one knows.
      has_missed_(window.ranks()) {}

Proxy::~Proxy() { stop(); }

void Proxy::stop() {
  if (getpid() != owner_) {
    std::ignore = thread_.release();
    return;
  }
  is_stopping_ = true;
  platform::wake(&desk_.is_asleep);
  if (thread_) {
    thread_->join();
    thread_.reset();
    window_.dismiss(*this);
  }
}

void Proxy::leave() {
  stop();
  if (getpid() == owner_) {
    give_up(std::make_exception_ptr(UsageError(
                "kernel", "The window was freed. Free it only once its kernels have ended.")),
            true);
  }
}

// Up to the last that is written. Since a call will wait for them, the thread is woken.
uint64_t Proxy::orders() const {
  const uint64_t taken = taken_;
  uint64_t count = std::min(platform::load(&desk_.tickets), taken + layout::kSlots);
  while (count > taken && platform::load(&desk_.slots[(count - 1) % layout::kSlots].turn) < count) {
    --count;
  }
  if (count > taken) {
    platform::wake(&desk_.is_asleep);
  }
  return count;
}

bool Proxy::has_started(uint64_t orders) const {
  return taken_ >= orders || platform::load(&desk_.failure) != 0;
}

void Proxy::check_unread() {
  if (getpid() == owner_) {
    report(false);
  }
}

// Needs no deadline of its own: the window fails calls that stall, and an order that was never
// written, as by a kernel that crashed, is not waited for.
void Proxy::report(bool repeats) {
  const uint64_t tickets = platform::load(&desk_.tickets);
  for (uint64_t tries = 0; platform::load(&desk_.failure) == 0; ++tries) {
    const uint64_t next = platform::load(&desk_.served);
    if (next >= tickets || platform::load(&desk_.slots[next % layout::kSlots].turn) <= next) {
      break;
    }
    platform::pause(tries, 0);
  }
  const std::scoped_lock lock(mutex_);
  if (failure_ && (!std::exchange(is_known_, true) || repeats)) {
    std::rethrow_exception(failure_);
  }
  const std::exception_ptr refusal = std::exchange(refusal_, nullptr);
  if (platform::load(&desk_.mistake_state) == 2) {
    const layout::Mistake mistake = desk_.mistake;
    platform::store(&desk_.mistake_state, 0);
    refuse_mistake(mistake, group_, handle().bytes);
  }
  if (refusal) {
    std::rethrow_exception(refusal);
  }
}

void Proxy::serve() {
  pthread_setname_np(pthread_self(), "plait-proxy");
  Clock::time_point moved_at;
  for (auto examined = Clock::now();;) {
    const bool is_last = is_stopping_ || platform::peek(&desk_.failure) != 0;
    const bool took = take();
    const bool retired = retire();
    if (is_last && !took && errands_.empty()) {
      return;
    }
    const auto now = Clock::now();
    if (now - examined >= kBetweenWatches) {
      examine(examined = now);
    }
    if (took || retired) {
      moved_at = now;
    } else if (now - moved_at < kProxyLingers) {
      std::this_thread::yield();
    } else if (rest(now - moved_at)) {
      moved_at = Clock::now();
    }
  }
}

// Says whether it was woken, which CPU threads and finished calls do, but no device.
bool Proxy::rest(Clock::duration idle) {
  const bool polls = !errands_.empty() || (window_.on_device() && handle().teams[0].needs_proxy);
  const Clock::duration limit = polls ? std::min(idle / 8, kBetweenPolls) : kBetweenWatches;
  const timespec pause{.tv_sec = 0, .tv_nsec = std::chrono::nanoseconds(limit).count()};
  std::atomic_ref is_asleep(desk_.is_asleep);
  is_asleep.exchange(1);
  if (!has_order() && !(is_stopping_ && errands_.empty())) {
    syscall(SYS_futex, &desk_.is_asleep, FUTEX_WAIT_PRIVATE, 1, &pause, nullptr, 0);
  }
  return is_asleep.exchange(0) == 0;
}

bool Proxy::has_order() const {
  return platform::peek(&desk_.failure) == 0 &&
         platform::load(&desk_.slots[taken_ % layout::kSlots].turn) == taken_ + 1;
}

bool Proxy::take() {
  const uint64_t before = taken_;
  for (; has_order(); ++taken_) {
    const Order& order = desk_.slots[taken_ % layout::kSlots].order;
    // The window has checked nothing that the kernel has not, so only its end is thrown.
    if (const auto error = thrown_by([&] { begin(errands_.emplace_back(order.call), order); })) {
      give_up(error);
    }
  }
  return taken_ > before;
}

void Proxy::begin(Errand& errand, const Order& order) {
  using enum layout::Call;
  const auto start = [&](Access access) {
    access.by_tenant = true;
    const auto wake = [this](const Request&) { platform::wake(&desk_.is_asleep); };
    Errand::Part& part = errand.parts.emplace_back(access.peer);
    part.request = window_.start(access, {.after = wake});
    is_unflushed_[access.peer] =
        access.kind != Access::Kind::kFlush && (access.bytes > 0 || is_unflushed_[access.peer]);
  };
  if (order.call == kBarrier) {
    for (const int peer : tables_.far_members(order.peer)) {
      is_unflushed_[peer] ? start(Access::flush(peer)) : errand.parts.push_back({peer});
    }
  } else if (order.call != kFlush) {
    start(access_for(order, window_.on_device()));
  } else if (order.peer != kernel::kAllPeers) {
    start(Access::flush(order.peer));
  } else {
    for (const int peer : tables_.far_members(0)) {
      start(Access::flush(peer));
    }
  }
}

// In the order of their tickets, so that one word tells kernels what is done and which slots are
// free. No order waits for a peer's program, so none can hold up the others for long.
bool Proxy::retire() {
  using enum layout::Call;
  const size_t before = errands_.size();
  const auto is_done = [](const Errand::Part& part) {
    return !part.request || part.request->is_done();
  };
  for (; !errands_.empty() && std::ranges::all_of(errands_.front().parts, is_done);
       errands_.pop_front()) {
    const auto& [call, parts] = errands_.front();
    const uint64_t ticket = taken_ - errands_.size();
    for (const auto& [peer, request] : parts) {
      if (request && request->failure() && is_refusal(request->failure(), peer, "kernel")) {
        has_missed_[peer] = true;
        const std::scoped_lock lock(mutex_);
        refusal_ = refusal_ ? refusal_ : request->failure();
      }
      if (has_missed_[peer] && (call == kFlush || call == kBarrier || call == kSend)) {
        has_missed_[peer] = false;
        platform::store(&desk_.slots[ticket % layout::kSlots].refused, ticket + 1);
      }
    }
    platform::store(&desk_.served, ticket + 1);
  }
  return errands_.size() < before;
}

void Proxy::examine(Clock::time_point now) {
  for (int index = 0; index < layout::kWatches && platform::peek(&desk_.failure) == 0; ++index) {
    const layout::Watch& watch = desk_.watches[index];
    const uint64_t state = platform::load(&watch.state);
    const auto peer = static_cast<int>(platform::load(&watch.peer));
    const auto counter = static_cast<int>(platform::load(&watch.counter));
    const uint64_t wanted = platform::load(&watch.count);
    if (state < 2 || platform::load(&watch.state) != state) {
      continue;
    }
    Sighting& seen = sightings_[index];
    if (const uint64_t count = window_.count(peer, counter);
        seen.state != state || seen.count != count) {
      seen = {state, count, now};
    }
    const auto waited = std::chrono::floor<Duration>(now - seen.since);
    if (const auto error = thrown_by([&] { window_.check_wait(peer, counter, wanted, waited); })) {
      is_refusal(error, peer, waiter_on(counter));
    }
  }
}

// Whether `error` only says that `peer` has freed the window. Either way, kernels learn of it.
bool Proxy::is_refusal(const std::exception_ptr& error, int peer, std::string_view operation) {
  if (status_for(error) != PLAIT_ERROR_USAGE) {
    give_up(exception_of(operation, failure_of(error)));
    return false;
  }
  // A wait for nothing is refused only if the communicator is gone.
  if (const auto end = thrown_by([&] { window_.check_wait(group_.rank, 0, 0, {}); })) {
    give_up(end);
    return false;
  }
  platform::store(tables_.is_open(peer), 0);
  return true;
}

void Proxy::give_up(const std::exception_ptr& failure, bool is_known) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) {
    failure_ = failure;
    is_known_ = is_known;
    platform::store(&desk_.failure, status_for(failure));
  }
}

}  // namespace plait::comm
