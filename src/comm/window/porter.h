#pragma once

#include <poll.h>

#include <atomic>
#include <condition_variable>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "comm/engine.h"
#include "comm/window/ferry.h"

namespace plait::comm {

/// Moves the one-sided calls of a communicator that take more than a load or a store, and serves
/// those of its peers. It has connections of its own, so nothing here waits for a collective.
///
/// A caller that waits does the work itself for as long as any is to be had. Otherwise a thread
/// does, which also looks for the cause when a call stalls. A failure here is the engine's too.
class Porter {
 public:
  Porter(const Fabric& fabric, Engine& engine);
  ~Porter();
  Porter(const Porter&) = delete;
  Porter& operator=(const Porter&) = delete;

  /// These three are for the thread that opens a window.
  uint32_t next_number() { return ++numbers_; }
  bool is_connected() const { return link_ != nullptr; }
  void connect(std::unique_ptr<Fabric> link);

  void add(Window& window);
  void remove(Window& window);
  /// Delivers what was put, and leaves. The fabric and the engine are not used afterwards.
  void close();

  /// Whether the communicator has failed or is gone.
  const std::atomic<bool>& alarm() const { return *alarm_; }
  /// How often a waiting caller should look before it gives its core away.
  int spins() const { return spins_; }

  /// As in Window, given calls that have been checked.
  void run(Window& window, const Access& access);
  std::shared_ptr<Request> start(Window& window, const Access& access, RequestOptions options);
  void check_wait(Window& window, const Access& access, Duration waited);
  /// The request of a call that is over.
  static std::shared_ptr<Request> finished(RequestOptions options);
  /// As in Communicator.
  bool wait(const Request& request, std::optional<Duration> limit);
  void drain();

 private:
  using Lock = std::unique_lock<std::mutex>;

  Lock enter();
  void hand_over();
  template <class Done>
  bool await(Lock& lock, const Done& done, Clock::time_point deadline);
  void serve();
  void rest(Lock& lock, Clock::duration idle);

  // These need the lock.
  std::shared_ptr<Request> submit(Window& window, const Access& access, RequestOptions options);
  bool guarded(bool (Porter::*action)());
  bool step();
  void dispatch(Parcel parcel);
  bool is_in_vain(const Window& window, const Access& wait) const;
  std::exception_ptr refusal_of(const Window& window, const Access& access) const;
  bool has_backlog() const;
  bool examine();
  bool send_off();
  std::optional<Failure> judge(const Window& window, const Access& access, Duration waited,
                               Duration patience) const;
  void fail_all(const Failure& failure);
  void complete();
  static void conclude(Request& request);

  const Fabric& fabric_;
  Engine& engine_;
  const std::shared_ptr<const std::atomic<bool>> alarm_;
  const int spins_;
  uint32_t numbers_ = 0;

  std::atomic<int> entering_ = 0;  // Callers that want the lock, to which the thread gives way.
  std::mutex mutex_;
  std::condition_variable done_;
  std::unique_ptr<Fabric> link_;
  Dock dock_;
  std::map<int, Ferry> ferries_;
  std::list<Parcel> held_;  // Not yet ready.
  std::list<Parcel> waits_;
  std::map<const Window*, size_t> open_;  // How many parcels each has, if any.
  std::optional<Failure> failure_;
  bool is_closed_ = false;
  bool is_attended_ = false;  // Whether a caller has done the thread's work since it last looked.
  bool has_new_calls_ = false;
  bool is_asleep_ = false;
  bool is_listening_ = false;  // In that sleep, to the connections.
  int wake_ = -1;              // An eventfd that ends the thread's sleep.
  std::vector<pollfd> descriptors_;
  std::thread thread_;
};

}  // namespace plait::comm
