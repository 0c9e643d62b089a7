#pragma once

#include <unistd.h>

#include <array>
#include <atomic>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "comm/kernel/tables.h"

namespace plait::comm {

/// The host's side of plait/kernel.h for one window. Its thread makes the calls that kernels queue
/// for peers that are not mapped, and ends their waits that are in vain.
class Proxy final : public Window::Tenant {
 public:
  /// Not a collective. Throws a UsageError if the window has one, or its device cannot. It may
  /// outlive the window, and its kernels' calls are then refused.
  static std::shared_ptr<Proxy> open(Window& window);
  /// No kernel may be using the handle.
  ~Proxy() override;

  const plait_kernel_handle_t& handle() const { return tables_.handle(); }
  const KernelTables& tables() const { return tables_; }
  /// Throws what plait_kernel_error returns.
  void check() { report(true); }
  /// Throws what plait_kernel_close returns.
  void check_unread();

 private:
  using Order = kernel::layout::Order;

  /// An order under way. A flush has a part for each peer.
  struct Errand {
    struct Part {
      int peer = 0;
      std::shared_ptr<Request> request = {};  // Null if there was nothing to do.
    };

    kernel::layout::Call call;
    std::vector<Part> parts = {};
  };

  struct Sighting {
    uint64_t state = 0;
    uint64_t count = 0;
    Clock::time_point since = {};
  };

  explicit Proxy(Window& window);
  void leave() override;
  uint64_t orders() const override;
  bool has_started(uint64_t orders) const override;
  void stop();
  void report(bool repeats);

  // These are for the thread.
  void serve();
  bool rest(Clock::duration idle);
  bool has_order() const;
  bool take();
  void begin(Errand& errand, const Order& order);
  bool retire();
  void examine(Clock::time_point now);
  bool is_refusal(const std::exception_ptr& error, int peer, std::string_view operation);
  void give_up(const std::exception_ptr& failure, bool is_known = false);

  Window& window_;  // Used only until the thread has been stopped, which comes first.
  const Group group_;
  const KernelTables tables_;
  kernel::layout::Desk& desk_ = tables_.desk();

  std::atomic<uint64_t> taken_ = 0;
  std::deque<Errand> errands_;
  std::vector<bool> is_unflushed_;  // By peer, like the next: data was put or got.
  std::vector<bool> has_missed_;    // A call was refused, of which no kernel has heard.
  std::array<Sighting, kernel::layout::kWatches> sightings_;

  std::mutex mutex_;
  std::exception_ptr failure_;
  bool is_known_ = false;  // Whether the host has read that, or caused it by freeing the window.
  std::exception_ptr refusal_;
  std::atomic<bool> is_stopping_ = false;
  const int owner_ = getpid();  // A forked child has no thread to stop.
  std::unique_ptr<std::thread> thread_;
};

}  // namespace plait::comm
