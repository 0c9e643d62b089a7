// A rank ends a phase by publishing a report: the phase's name, then a NUL and its failure if any.
#include "backend/phase.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>

#include "base/error.h"

namespace plait::backend {
namespace {

constexpr auto kLongestPhase = std::chrono::hours(24);
constexpr auto kPulseCheckInterval = std::chrono::milliseconds(25);
constexpr auto kLongestParting = std::chrono::seconds(2);

}  // namespace

// What a waiting rank knows of a late one.
struct Phases::Pulse {
  comm::Clock::time_point awaited_since = comm::Clock::now();
  comm::Clock::time_point checked = awaited_since;
  comm::Clock::time_point heard = awaited_since;
  std::optional<std::string> beats;
};

Phases::Phases(c10::intrusive_ptr<c10d::Store> store, int rank, int ranks, comm::Duration timeout)
    : store_(std::move(store), "phases", rank), rank_(rank), ranks_(ranks), timeout_(timeout) {
  require(0 <= rank && rank < ranks, "phase", "There is no rank ", rank, " among ", ranks,
          " ranks. Number them from 0.");
  processes_.resize(ranks);
  const auto own = comm::Process::current();
  processes_[rank] = own;
  domain_ = own.domain;
  store_.set(concat("process/", rank), own.text());
  if (ranks > 1) {
    heart_ = std::thread(&Phases::beat, this);
  }
}

Phases::~Phases() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  stop_.notify_one();
  if (heart_.joinable()) {
    heart_.join();
  }
}

void Phases::begin(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  require(!current_, "phase", "Cannot begin \"", name, "\" during \"", current_.value_or(""),
          "\". End that phase first.");
  current_ = name;
  ++begun_;
}

std::optional<Phases::Failure> Phases::end(const std::optional<std::string>& failure) {
  std::unique_lock lock(mutex_);
  require(current_.has_value(), "phase", "No phase has begun. Call begin first.");
  const std::string name = std::exchange(current_, std::nullopt).value_or("");
  lock.unlock();

  std::vector<std::string> reports;
  try {
    meet_peers();
    reports = exchange_reports(name, failure ? concat(name, '\0', *failure) : name);
    meet_peers();
    part();
  } catch (const c10::Error& error) {
    blame_for_store(name, error);
  }

  const auto name_on = [&](int peer) { return reports[peer].substr(0, reports[peer].find('\0')); };
  for (int peer = 0; peer < ranks_; ++peer) {
    if (const size_t cut = reports[peer].find('\0'); cut != std::string::npos) {
      return Failure(peer, reports[peer].substr(cut + 1));
    }
  }
  for (int peer = 1; peer < ranks_; ++peer) {
    if (name_on(peer) != name_on(0)) {
      fail("phase", "The ranks disagree: rank 0 ended \"", name_on(0), "\" but rank ", peer,
           " ended \"", name_on(peer), "\". Every rank must go through the same phases.");
    }
  }
  return std::nullopt;
}

void Phases::beat() {
  pthread_setname_np(pthread_self(), "plait-heartbeat");
  const auto interval = std::clamp(timeout_ / 8, comm::Duration(1), comm::Duration(1000));
  std::unique_lock lock(mutex_);
  for (int64_t beats = 0; !stop_.wait_for(lock, interval, [&] { return stopping_; }); ++beats) {
    if (current_) {
      lock.unlock();
      try {
        store_.set(concat("beats/", rank_), concat(beats));
      } catch (const std::exception&) {
        return;  // `end` meets the same broken store, and reports it.
      }
      lock.lock();
    }
  }
}

void Phases::meet_peers() {
  for (int peer = 0; peer < ranks_; ++peer) {
    if (!processes_[peer]) {
      if (const auto text = store_.find(concat("process/", peer))) {
        processes_[peer] = comm::Process::parse(*text);
      }
    }
  }
}

bool Phases::is_gone(int peer) const {
  const auto& process = processes_[peer];
  return process && process->domain == domain_ && process->state() == comm::Process::State::kGone;
}

std::string Phases::key(const char* topic, int peer) const {
  return concat(topic, '/', begun_, '/', peer);
}

std::vector<std::string> Phases::exchange_reports(const std::string& name, const std::string& own) {
  std::vector<Pulse> pulses(ranks_);
  // `check_late` has the deadlines.
  return comm::exchange(store_, {rank_, ranks_}, concat("report/", begun_), own,
                        comm::Duration::max(),
                        [&](int peer) { check_late(peer, name, pulses[peer]); });
}

void Phases::check_late(int peer, const std::string& name, Pulse& pulse) {
  const auto now = comm::Clock::now();
  if (now - pulse.checked < kPulseCheckInterval) {
    return;
  }
  pulse.checked = now;
  meet_peers();
  if (is_gone(peer) && !store_.find(key("report", peer))) {
    fail<PeerLost>("phase", "Lost rank ", peer, " during \"", name, "\": its process died or ",
                   "exited. Look at that rank's output; if there is none, it may have run out of ",
                   "memory.");
  }
  if (auto beats = store_.find(concat("beats/", peer)); beats != pulse.beats) {
    pulse.beats = std::move(beats);
    pulse.heard = now;
  }
  if (std::chrono::floor<comm::Duration>(now - pulse.heard) >= timeout_) {
    fail<Timeout>("phase", "Waited for rank ", peer, " to finish \"", name,
                  "\", but it gave no sign of life for ", comm::in_seconds(timeout_),
                  ". Look for what holds it up there, or raise the timeout.");
  }
  if (const auto longest = std::max<comm::Duration>(kLongestPhase, timeout_);
      std::chrono::floor<comm::Duration>(now - pulse.awaited_since) >= longest) {
    fail<Timeout>("phase", "Waited ", comm::in_seconds(longest), " for rank ", peer,
                  " to finish \"", name, "\". Look for what holds it up there.");
  }
}

// Rank 0 often hosts the store and may be about to exit, so it lets the others finish reading.
void Phases::part() {
  if (rank_ != 0) {
    store_.set(key("parted", rank_), "");
    return;
  }
  const auto start = comm::Clock::now();
  for (int peer = 1; peer < ranks_; ++peer) {
    while (!store_.find(key("parted", peer)) && comm::Clock::now() - start < kLongestParting) {
      comm::pause_polling(start);
    }
  }
}

void Phases::blame_for_store(const std::string& name, const std::exception& error) const {
  const std::string_view text = error.what();
  fail<PeerLost>("phase",
                 is_gone(0) ? "Lost rank 0" : "Lost the store, which rank 0 or the launcher hosts,",
                 " during \"", name, "\": ", text.substr(0, text.find('\n')),
                 ". Look at that process's output.");
}

}  // namespace plait::backend
