#pragma once

#include <poll.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "comm/mailbox.h"
#include "comm/request.h"
#include "comm/runner.h"

namespace plait::comm {

/// Decides who moves the data, and when to give up. One thread at a time *drives*: it advances the
/// runner and the mailbox, and waits when neither can go on. A caller drives if nobody does, so a
/// blocking call never changes threads; a worker drives the started work that nobody waits for.
class Engine {
 public:
  Engine(const Fabric& fabric, Catalogue& catalogue, const Regions& regions, Libraries& libraries,
         Duration timeout);
  ~Engine();

  /// As in Communicator, given tasks that have been checked.
  int run(const Task& task, const std::optional<Duration>& timeout);
  std::shared_ptr<Request> start(std::vector<Task> tasks, RequestOptions options);
  bool wait(const Request& request, std::optional<Duration> limit);
  void drain();
  /// Fails all work with `reason`, unless it has failed already.
  void abort(const Failure& reason);
  void abort(const std::string& reason) { abort({Failure::Kind::kOwn, reason}); }
  std::exception_ptr failure();
  /// Set once there is a failure, or the engine is gone.
  std::shared_ptr<const std::atomic<bool>> alarm() const { return alarm_; }

  std::atomic<Duration> timeout;

 private:
  class Pause;
  using Requests = std::deque<std::shared_ptr<Request>>;

  // `state_` is kDriven if a thread drives, plus kRequest for each request that is not done.
  static constexpr uint64_t kDriven = 1;
  static constexpr uint64_t kRequest = 2;

  std::shared_ptr<Request> submit(std::vector<Task> tasks, RequestOptions options);
  template <class Done>
  bool await(const Done& done, Clock::time_point deadline);
  void serve();
  bool take_turn();
  void end_turn();
  void call_worker();
  void interrupt();

  // For the thread that drives.
  template <class Done>
  void drive(const Done& done, Clock::time_point deadline);
  bool advance();
  bool try_again() { return moved_meanwhile_ = advance(); }
  void admit();
  bool advance_requests();
  bool is_ready(Request& request);
  bool begin_transfers();
  void finish_task(Request& request);
  void complete(Request& request);
  void sleep(std::chrono::nanoseconds limit);
  void examine(Duration stalled);
  void examine_collective();
  std::optional<Failure> judge(const Stall& stall, Duration stalled, Duration patience) const;
  Stall stall() const;
  void fail_all(std::exception_ptr failure);

  const Fabric& fabric_;
  const Regions& regions_;
  const bool crowded_;
  const bool has_far_peers_;
  const int wake_;  // An eventfd that ends the driver's sleep.

  const std::shared_ptr<std::atomic<bool>> alarm_ = std::make_shared<std::atomic<bool>>();
  std::atomic<uint64_t> state_ = 0;
  std::atomic<bool> has_news_ = false;  // In the inbox, or of an abort.
  std::atomic<bool> asleep_ = false;

  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable done_;
  Requests inbox_;
  std::exception_ptr failure_;
  std::optional<Failure> aborted_;
  bool stopping_ = false;
  std::thread worker_;

  // The driver's.
  Runner runner_;
  Mailbox mailbox_;
  std::exception_ptr known_failure_;
  Requests active_;             // Admitted and not done.
  std::deque<Request*> queue_;  // Those with collectives still to run. The first may be running.
  bool queue_runs_ = false;     // Whether it is.
  std::deque<Request*> held_;   // Those whose sends and receives have not begun.
  bool awaits_readiness_ = false;
  bool moved_meanwhile_ = false;            // In a last try before a sleep or a verdict.
  std::optional<Duration> direct_timeout_;  // Set while a call runs without a request.
  // While only sends and receives move: since when, and when the collective was last examined.
  std::optional<Clock::time_point> still_since_;
  Clock::time_point examined_;
  std::vector<pollfd> descriptors_;
};

}  // namespace plait::comm
