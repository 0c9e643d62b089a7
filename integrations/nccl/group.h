// NCCL's groups. A call outside any is a group of its own.
#pragma once

#include "nccl/launch.h"

namespace plait::nccl {

/// A collective that needs no stream, such as joining. Those of different members run at once, so
/// that one thread can be several ranks.
struct Setup {
  MemberPointer member;
  std::function<void()> run;
  MemberPointer made = {};  ///< What `run` joins.
  void** result = nullptr;  ///< Gets the handle of `made`.
  bool blocks = member->config.blocking != 0;
};

void submit(Call call);
/// kInProgress if it goes on in the background.
Result submit(Setup setup);

/// Makes the end of this thread's group, if it has one, start nothing and give this.
void spoil_group(const Verdict& verdict);

/// For a function that may be part of a group.
template <class Action>
Result answer_in_group(const char* function, const Action& action) noexcept {
  return answer(function, [&] {
    try {
      return action();
    } catch (...) {
      spoil_group(verdict_on_current_exception());
      throw;
    }
  });
}

void start_group();
Result end_group();

}  // namespace plait::nccl
