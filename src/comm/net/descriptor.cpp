#include "comm/net/descriptor.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "base/error.h"

namespace plait::comm {
namespace {

using namespace std::chrono_literals;

// How many forks lie between the first process and this one. Written while a child has one thread.
unsigned current_generation = 0;

struct OpenDescriptors {
  std::mutex mutex;
  std::set<int> numbers;
};

OpenDescriptors& open_descriptors() {
  // Never destroyed: detached threads use it while the process exits.
  static OpenDescriptors* const instance = [] {
    pthread_atfork([] { open_descriptors().mutex.lock(); },
                   [] { open_descriptors().mutex.unlock(); },
                   [] {
                     std::ranges::for_each(open_descriptors().numbers, close);
                     open_descriptors().numbers.clear();
                     ++current_generation;
                     open_descriptors().mutex.unlock();
                   });
    return new OpenDescriptors;
  }();
  return *instance;
}

Descriptor open_event() {
  return Descriptor([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
}

}  // namespace

Descriptor::Descriptor(const std::function<int()>& open) : generation_(current_generation) {
  OpenDescriptors& all = open_descriptors();
  const std::scoped_lock lock(all.mutex);
  number_ = open();
  if (number_ >= 0) {
    all.numbers.insert(number_);
  }
}

Descriptor::Descriptor(Descriptor&& other) noexcept { *this = std::move(other); }

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(number_, other.number_);
  std::swap(generation_, other.generation_);
  return *this;
}

Descriptor::~Descriptor() {
  if (*this) {
    const int error = errno;
    OpenDescriptors& all = open_descriptors();
    const std::scoped_lock lock(all.mutex);
    all.numbers.erase(number_);
    close(number_);
    errno = error;
  }
}

int Descriptor::number() const { return generation_ == current_generation ? number_ : -1; }

Wakeup::Wakeup() : descriptor_(open_event()) {
  if (!descriptor_) {
    fail_system_call("open an event descriptor");
  }
}

void Wakeup::ring() const { eventfd_write(descriptor_.number(), 1); }

void Wakeup::clear() const {
  eventfd_t rings = 0;
  eventfd_read(descriptor_.number(), &rings);
}

bool poll_until(std::span<pollfd> descriptors, Clock::time_point deadline) {
  for (;;) {
    const auto left = std::chrono::ceil<Duration>(deadline - Clock::now());
    const int ready = poll(descriptors.data(), descriptors.size(),
                           static_cast<int>(std::clamp<Duration>(left, 0s, 1h).count()));
    if (ready < 0 && errno != EINTR) {
      fail_system_call("wait for the network");
    }
    if (ready > 0 || Clock::now() >= deadline) {
      return ready > 0;
    }
  }
}

bool poll_until(pollfd descriptor, Clock::time_point deadline) {
  return poll_until({&descriptor, 1}, deadline);
}

void require_descriptors(size_t count) {
  std::vector<Descriptor> trial;
  while (trial.size() < count) {
    if (!trial.emplace_back(open_event())) {
      fail_system_call(concat("open ", count, " sockets"));
    }
  }
}

void fail_system_call(std::string_view action) {
  const bool is_at_limit = errno == EMFILE;
  const std::string reason = system_error_text();
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  fail("connect", "Cannot ", action, ": ", reason, '.',
       is_at_limit ? concat(" Raise `ulimit -n`, which is ", limit.rlim_cur, '.') : "");
}

}  // namespace plait::comm
