#include "nccl/boundary.h"

#include <strings.h>

#include <array>
#include <atomic>

#include "base/settings.h"
#include "comm/api/boundary.h"

namespace plait::nccl {
namespace {

/// One for the process, as in NCCL: torch asks from another thread than the one that failed.
struct LastError {
  std::mutex mutex;
  std::string text;
};
LastError& last_error = *new LastError;

bool prints_warnings() {
  const std::string level = text_setting("NCCL_DEBUG").value_or("");
  return std::ranges::any_of(std::array{"WARN", "INFO", "ABORT", "TRACE"},
                             [&](const char* name) { return !strcasecmp(level.c_str(), name); });
}

/// Without the name of Plait's own function.
std::string reason_in(std::string_view text) {
  return std::string(text.substr(text.starts_with('[') ? text.find("] ") + 2 : 0));
}

}  // namespace

Verdict verdict_on(plait_status_t status) {
  constexpr std::array kResults = {kSuccess, kInvalidArgument, kRemoteError,
                                   kTimeout, kInvalidUsage,    kSystemError};
  return {kResults.at(std::min<int>(status, PLAIT_ERROR_OTHER)),
          status != PLAIT_SUCCESS ? reason_in(plait_last_error()) : ""};
}

Verdict verdict_on_current_exception() {
  try {
    throw;
  } catch (const Refusal& refusal) {
    return {refusal.result, reason_in(refusal.what())};
  } catch (...) {
    return verdict_on(comm::api::note_current_exception());
  }
}

void check(plait_status_t status) {
  if (status != PLAIT_SUCCESS) {
    throw Refusal(verdict_on(status));
  }
}

Result report(const char* function, const Verdict& verdict) {
  const std::string text = concat('[', function, "] ", verdict.reason);
  const std::scoped_lock lock(last_error.mutex);
  if (std::exchange(last_error.text, text) != text && prints_warnings()) {
    notify(function, verdict.reason);
  }
  return verdict.result;
}

void Stamp::check(const char* initializer) const {
  if (magic != 0xcafebeef || size < sizeof(Stamp)) {
    refuse(kInvalidArgument, "The structure is not initialised. Start it with ", initializer, '.');
  }
}

void* new_handle() {
  static std::atomic<uintptr_t> last = 0;
  return reinterpret_cast<void*>(last += 16);  // NOLINT(performance-no-int-to-ptr)
}

/// By this, the library adaptor tells the drop-in from a vendor's library.
extern "C" const int plait_nccl_drop_in = PLAIT_VERSION;

NCCL_FUNCTION(const char*, GetLastError, void* /*comm*/) {
  thread_local std::string text;
  const std::scoped_lock lock(last_error.mutex);
  text = last_error.text;
  return text.c_str();
}

NCCL_FUNCTION(const char*, GetErrorString, int result) {
  constexpr std::array kWords = {"no error",
                                 "unhandled cuda error (ncclGetLastError has Plait's reason)",
                                 "unhandled system error (ncclGetLastError has Plait's reason)",
                                 "internal error (ncclGetLastError has Plait's reason)",
                                 "invalid argument (ncclGetLastError has Plait's reason)",
                                 "invalid usage (ncclGetLastError has Plait's reason)",
                                 "another rank was lost (ncclGetLastError has Plait's reason)",
                                 "in progress",
                                 "timeout (ncclGetLastError has Plait's reason)"};
  return result >= 0 && result <= kTimeout ? kWords.at(result) : "unknown result code";
}

}  // namespace plait::nccl
