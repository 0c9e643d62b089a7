#pragma once

#include <sched.h>

#include <algorithm>

#include "comm/engine.h"

namespace plait::comm {

/// One spell in which nothing moves. The driver spins, then yields its core, then sleeps; once the
/// spell is long, it looks for the cause each time it wakes.
class Engine::Pause {
 public:
  explicit Pause(Engine& engine) : engine_(engine) {}

  void end() { tries_ = 0; }

  /// Returns false once `deadline` has passed.
  bool go_on(Clock::time_point deadline) {
    using namespace std::chrono_literals;
    // A try over TCP is a system call already, and with too few cores the peer needs this one.
    const uint64_t spins = engine_.crowded_ ? 0 : engine_.has_far_peers_ ? 16 : 256;
    if (++tries_ <= spins) {
      relax();
      return true;
    }
    const auto now = Clock::now();
    if (tries_ == spins + 1) {
      start_ = examine_at_ = now;
    }
    const auto spent = now - start_;
    const bool polls = engine_.awaits_readiness_ || engine_.runner_.polls();
    if (spent >= kSuspicious && now >= examine_at_) {
      examine_at_ = polls ? now + std::min(spent / 2, kLongestSleep) : now;
      engine_.examine(std::chrono::floor<Duration>(spent));
      if (engine_.moved_meanwhile_) {
        return true;
      }
    }
    if (spent < (polls ? kPolling : kYielding) || (tries_ < spins + 8 && spent < kSuspicious)) {
      sched_yield();
    } else if (now < deadline) {
      const Clock::duration rest = polls ? Clock::duration(20us) : spent / 2 + 100us;
      engine_.sleep(std::min({rest, kLongestSleep, deadline - now}));
    }
    return now < deadline;
  }

 private:
  static constexpr Clock::duration kYielding = std::chrono::microseconds(200);
  // A library may move data only while it is asked, and neither it nor a device wakes a sleeper.
  static constexpr Clock::duration kPolling = Duration(20);
  static constexpr Clock::duration kSuspicious = Duration(2);
  static constexpr Clock::duration kLongestSleep = Duration(10);

  Engine& engine_;
  uint64_t tries_ = 0;
  Clock::time_point start_;
  Clock::time_point examine_at_;
};

}  // namespace plait::comm
