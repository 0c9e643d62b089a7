// The calls that a thread has made since plait_group_start.
#pragma once

#include <atomic>
#include <exception>
#include <string_view>

#include "comm/api/batch.h"

namespace plait::comm::api {

class OpenGroup {
 public:
  OpenGroup() { count_.fetch_add(1, std::memory_order_relaxed); }
  ~OpenGroup() { count_.fetch_sub(1, std::memory_order_relaxed); }
  OpenGroup(const OpenGroup&) = delete;
  OpenGroup& operator=(const OpenGroup&) = delete;

  /// Null outside a group. Thread-local storage costs a call in a shared library, so it is only
  /// consulted while some thread has a group open.
  static OpenGroup* of_this_thread() {
    return count_.load(std::memory_order_relaxed) == 0 ? nullptr : look_up();
  }

  static void start();
  static void end(plait_request_t* request);

  void add(std::string_view operation, plait_comm& comm, Task task, int* source,
           const plait_request_t* request);
  /// The exception being handled will be the outcome of the whole group, unless it has one.
  void spoil();

 private:
  static OpenGroup* look_up();

  static inline std::atomic<int> count_ = 0;

  int depth_ = 1;
  Batch batch_;
  std::exception_ptr refusal_;
};

/// For what cannot be put off, and so would overtake the calls of an open group.
void require_no_group(std::string_view operation);

}  // namespace plait::comm::api
