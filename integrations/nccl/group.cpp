#include "nccl/group.h"

#include <future>
#include <thread>

namespace plait::nccl {
namespace {

struct Group {
  int depth = 0;
  std::vector<Call> calls;
  std::vector<Setup> setups;
  std::vector<void*> handles;  ///< Those of `setups`, or null.
  Verdict refusal;
};
thread_local Group open_group;

/// A call that blocks is never "in progress": torch's watchdog would keep that answer for good.
void count(const Setup& setup, int change) {
  if (setup.blocks) {
    return;
  }
  if (setup.made) {
    setup.made->setups += change;
  }
  setup.member->setups += change;
}

/// One member's, in their order. Returns the first failure.
Verdict run_setups(const std::vector<Setup>& setups) {
  Verdict first;
  for (const Setup& setup : setups) {
    try {
      setup.run();
    } catch (...) {
      const Verdict failure = verdict_on_current_exception();
      first = first.result == kSuccess ? failure : first;
      if (setup.made) {
        setup.made->note_failure(failure);
      }
      if (!setup.blocks) {
        setup.member->note_failure(failure);
      }
    }
    count(setup, -1);
  }
  return first;
}

Result start_setups(const std::vector<Setup>& setups) {
  std::map<Member*, std::vector<Setup>> shares;
  for (const Setup& setup : setups) {
    shares[setup.member.get()].push_back(setup);
    count(setup, 1);
  }
  Result result = kSuccess;
  std::vector<std::future<Verdict>> awaited;
  for (auto& [member, share] : shares) {
    if (std::ranges::any_of(share, &Setup::blocks)) {
      awaited.push_back(std::async(std::launch::async, run_setups, std::move(share)));
    } else {
      std::thread(run_setups, std::move(share)).detach();
      result = kInProgress;
    }
  }
  for (auto& future : awaited) {
    if (const Verdict verdict = future.get(); verdict.result != kSuccess) {
      throw Refusal(verdict);
    }
  }
  return result;
}

}  // namespace

void submit(Call call) {
  if (call.member->gpu != kNoGpu && is_captured(call.stream)) {
    refuse(kInvalidUsage,
           "The stream is being captured, but a CUDA graph cannot replay Plait's work on the host. "
           "Make this call outside the graph, or turn graphs off.");
  }
  if (open_group.depth > 0) {
    open_group.calls.push_back(std::move(call));
  } else {
    launch({&call, 1});
  }
}

Result submit(Setup setup) {
  start_group();
  void* const handle = setup.made ? members().add(setup.made) : nullptr;
  if (handle != nullptr) {
    *setup.result = handle;
  }
  open_group.handles.push_back(handle);
  open_group.setups.push_back(std::move(setup));
  return end_group();
}

void spoil_group(const Verdict& verdict) {
  if (open_group.depth > 0 && open_group.refusal.result == kSuccess) {
    open_group.refusal = verdict;
  }
}

void start_group() { ++open_group.depth; }

Result end_group() {
  if (open_group.depth == 0) {
    refuse(kInvalidUsage, "This thread has no open group. Call ncclGroupStart first.");
  }
  if (--open_group.depth > 0) {
    return kSuccess;
  }
  Group group = std::exchange(open_group, {});
  try {
    if (group.refusal.result != kSuccess) {
      throw Refusal(group.refusal);
    }
    if (!group.calls.empty()) {
      launch(group.calls);
    }
    return start_setups(group.setups);
  } catch (...) {
    for (size_t index = 0; index < group.setups.size(); ++index) {
      if (group.handles[index] != nullptr) {
        *group.setups[index].result = nullptr;
        members().take(group.handles[index])->abort();
      }
    }
    throw;
  }
}

NCCL_FUNCTION(Result, GroupStart) { return answer(__func__, start_group); }
NCCL_FUNCTION(Result, GroupEnd) { return answer(__func__, end_group); }

NCCL_FUNCTION(Result, GroupSimulateEnd, void* /*estimate*/) {
  return answer(__func__, [] {
    spoil_group({kInvalidUsage, "Plait gives no estimate, and has dropped the group's calls."});
    return end_group();
  });
}

}  // namespace plait::nccl
