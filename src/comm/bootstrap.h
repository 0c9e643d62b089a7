// How ranks find each other before they have a transport.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace plait::comm {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::milliseconds;

inline constexpr auto kNever = Clock::time_point::max();
/// Added to the clock, a longer one could overflow.
inline constexpr Duration kLongestTimeout = std::chrono::years(10);

/// Safe for any `timeout`, however long. Without one, never.
inline Clock::time_point deadline_after(std::optional<Duration> timeout) {
  return timeout ? Clock::now() + std::clamp(*timeout, Duration(0), kLongestTimeout) : kNever;
}

/// What a rank allows its own part of a collective step. The others, which wait for `timeout`, are
/// then still there to hear why it failed.
constexpr Duration own_share_of(Duration timeout) { return timeout / 4 * 3; }

/// Between two looks of a spinning thread.
inline void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Text that every rank of one group can read and write. It starts empty.
class KeyValueStore {
 public:
  virtual ~KeyValueStore() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;
  /// Does not wait for the key to appear.
  virtual std::optional<std::string> find(const std::string& key) = 0;
};

/// This process's place among the ranks that communicate.
struct Group {
  int rank = 0;
  int ranks = 1;
  /// Each member's rank in the whole job, which is what messages call it. Empty for the whole job.
  std::vector<int> job_ranks = {};

  int job_rank(int member) const { return job_ranks.empty() ? member : job_ranks.at(member); }
  /// "rank 3"
  std::string name(int member) const;
};

/// Publishes `value` and returns every rank's. `check_late` is called now and then for a rank that
/// has not published, and may throw.
std::vector<std::string> exchange(KeyValueStore& store, const Group& group,
                                  const std::string& topic, const std::string& value,
                                  Duration timeout,
                                  const std::function<void(int)>& check_late = nullptr);

/// A collective. Returns what its argument returned on each rank. If that throws an Error on any
/// rank, all throw a UsageError with its text.
using Gather = std::function<std::vector<std::string>(const std::function<std::string()>&)>;

/// Sleeps between two polls of a store: briefly at first, longer as the wait grows.
void pause_polling(Clock::time_point waiting_since);

/// "2.5 s"
std::string in_seconds(Duration duration);

}  // namespace plait::comm
