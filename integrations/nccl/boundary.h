// Where NCCL's C meets C++: exported names, handles, and exceptions turned into NCCL's codes.
#pragma once

#include <climits>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "base/error.h"
#include "plait/device.h"

/// Starts the definition of nccl`name`, and gives it the second name that profilers call.
#define NCCL_FUNCTION(Type, name, ...)                                   \
  extern "C" [[gnu::alias("nccl" #name)]] Type pnccl##name(__VA_ARGS__); \
  extern "C" Type nccl##name(__VA_ARGS__)

namespace plait::nccl {

enum Result : int {
  kSuccess,
  kCudaError,
  kSystemError,
  kInternalError,
  kInvalidArgument,
  kInvalidUsage,
  kRemoteError,
  kInProgress,
  kTimeout
};

struct Verdict {
  Result result = kSuccess;
  std::string reason = {};
};

class Refusal : public Error {
 public:
  explicit Refusal(const Verdict& verdict)
      : Error("nccl", verdict.reason), result(verdict.result) {}

  Result result;
};

template <class... Parts>
[[noreturn]] void refuse(Result result, const Parts&... parts) {
  throw Refusal({result, concat(parts...)});
}

/// For the status of this thread's last call of Plait's.
Verdict verdict_on(plait_status_t status);
Verdict verdict_on_current_exception();
/// Throws unless it succeeded.
void check(plait_status_t status);

/// Makes the reason that of ncclGetLastError.
Result report(const char* function, const Verdict& verdict);

template <class Action>
Result answer(const char* function, const Action& action) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(action())>) {
      action();
      return kSuccess;
    } else {
      return action();
    }
  } catch (...) {
    return report(function, verdict_on_current_exception());
  }
}

template <class T>
T& given(T* pointer, const char* argument) {
  if (pointer == nullptr) {
    refuse(kInvalidArgument, '`', argument, "` is null.");
  }
  return *pointer;
}

inline constexpr int kUnset = INT_MIN;

/// How each of NCCL's growing structures starts.
struct Stamp {
  size_t size;
  unsigned magic;
  unsigned version;

  void check(const char* initializer) const;
};

/// The fields that the caller's release of NCCL lacks keep their defaults.
template <class Structure>
Structure read_stamped(const void* theirs, const char* initializer) {
  Structure own;
  if (const auto* const stamp = static_cast<const Stamp*>(theirs)) {
    stamp->check(initializer);
    std::memcpy(static_cast<void*>(&own), theirs, std::min(stamp->size, sizeof own));
  }
  return own;
}

/// Never the same twice, so that a stale one is told from a live one.
void* new_handle();

/// What the program holds handles to. Make one with `new`, since a program may use it as it exits.
template <class Item>
class Handles {
 public:
  /// As in "a communicator, or was destroyed".
  explicit Handles(const char* kind) : kind_(kind) {}

  void* add(std::shared_ptr<Item> item, void* handle = new_handle()) {
    const std::scoped_lock lock(mutex_);
    items_[handle] = std::move(item);
    return handle;
  }

  std::shared_ptr<Item> find(void* handle) {
    const std::scoped_lock lock(mutex_);
    return place_of(handle)->second;
  }

  std::shared_ptr<Item> take(void* handle) {
    const std::scoped_lock lock(mutex_);
    return std::move(items_.extract(place_of(handle)).mapped());
  }

 private:
  auto place_of(void* handle) {
    const auto place = items_.find(handle);
    if (place == items_.end()) {
      refuse(kInvalidArgument, handle, " is not ", kind_, '.');
    }
    return place;
  }

  const char* kind_;
  std::mutex mutex_;
  std::map<void*, std::shared_ptr<Item>> items_;
};

}  // namespace plait::nccl
