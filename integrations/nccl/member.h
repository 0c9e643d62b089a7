// What an ncclComm_t stands for.
#pragma once

#include <atomic>
#include <deque>
#include <optional>
#include <vector>

#include "nccl/boundary.h"
#include "nccl/runtime.h"
#include "plait/window.h"

namespace plait::nccl {

/// ncclConfig_t, of which only what has a name here counts.
struct Config {
  Stamp stamp = {};
  int blocking = kUnset;
  char kernels_and_networks[64] = {};
  int contexts = kUnset;
  int scheduling[3] = {};
  int signals = kUnset;  ///< In each context.
  int opens_signals_at_once = kUnset;

  /// A null `theirs` gives `otherwise`.
  static Config read(const void* theirs, const Config& otherwise);
};

/// A pre-multiplied sum.
struct Scale {
  int type;
  const void* scalar;  ///< Read in stream order. Null if `value` has been read already.
  uint64_t value;
};

/// A request that nobody waits for: NCCL's callers wait for their stream.
class Work {
 public:
  explicit Work(plait_request_t request) : request_(request) {}
  ~Work();
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;

  /// Nothing while it goes on.
  std::optional<Verdict> verdict();

 private:
  std::mutex mutex_;
  plait_request_t request_;
  std::optional<Verdict> verdict_;
};

/// One rank of a communicator. As in NCCL, one thread at a time makes calls, while any may ask for
/// its state or abort it.
class Member {
 public:
  Member(int gpu, const Config& config) : gpu(gpu), config(config) {}
  ~Member();
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;

  void join(int ranks, const char* id, int rank);
  /// Owns `joined` from now on.
  void adopt(plait_comm_t joined);

  /// What ncclCommGetAsyncError gives. Only work that failed counts: as under NCCL, a rank may
  /// exit without a word once the others need nothing more from it.
  Verdict state();
  void note_failure(const Verdict& failure);
  /// Blames this member for a failed call if its communicator has failed.
  void note_failed_call();
  void track(const std::shared_ptr<Work>& work);
  /// Waits for all its work, which Plait's timeout limits.
  void finish();
  /// Fails all work, now and later.
  void abort();
  /// Refuses further calls, since it was "finalized", "revoked" or the like.
  void retire(const char* reason) { retirement_ = reason; }
  const char* retirement() const { return retirement_; }
  void require_joined() const;

  /// For a member with a GPU: calls an entry of its adaptor's table.
  template <class Entry, class... Arguments>
  void on_gpu(Entry plait_device_adaptor_t::* entry, Arguments... arguments) {
    if (const plait_failure_t failure = (table_->*entry)(table_handle_, arguments...)) {
      refuse(kCudaError, failure);
    }
  }
  /// Done when `stream` has done what it has now. The next call reuses the event.
  void* mark(void* stream);
  void await(void* stream);
  /// The `slot`th block of GPU memory for host buffers. It lasts until that slot is asked for
  /// again.
  void* scratch(size_t slot, size_t bytes);

  /// A collective. NCCL's signals belong to a communicator, but Plait's to a window.
  void open_signals();

  const int gpu;
  const Config config;
  std::atomic<int> setups = 0;  ///< That go on in the background.

  // Set once it has joined.
  plait_comm_t comm = nullptr;
  plait_device_t device = nullptr;
  int rank = 0;
  int ranks = 0;

  plait_window_t signals = 0;
  std::map<std::pair<int, int>, uint64_t> awaited;  ///< In all, by peer and signal.
  std::map<int, Scale> scales;                      ///< By their ncclRedOp_t.
  std::vector<plait_window_t> windows;

 private:
  /// Says whether any work is left.
  bool reap();

  std::mutex mutex_;
  std::deque<std::shared_ptr<Work>> work_;
  Verdict failure_;
  bool is_aborted_ = false;
  std::atomic<bool> has_joined_ = false;
  std::atomic<const char*> retirement_ = nullptr;

  const plait_device_adaptor_t* table_ = nullptr;
  void* table_handle_ = nullptr;
  void* event_ = nullptr;
  std::vector<std::pair<void*, size_t>> scratch_;
};

using MemberPointer = std::shared_ptr<Member>;

Handles<Member>& members();
/// One that has joined.
MemberPointer member_of(void* handle);
/// One that still takes calls.
MemberPointer active_member_of(void* handle);

/// How long a rank waits while nothing moves, and how long an id lasts.
int64_t timeout_ms();

}  // namespace plait::nccl
