#pragma once

#include <ATen/core/ivalue.h>

#include <span>
#include <vector>

#include "compiler/program.h"
#include "executor/call.h"
#include "executor/symbols.h"

namespace plait::executor {

/// A compiled graph, planned for running: views are addresses until a call or an output needs a
/// tensor, and each value is dropped after its last use.
class Executable {
 public:
  /// The call "python.N" is `foreign[N]`.
  Executable(compiler::Program program, std::span<const Call> foreign);
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;

  const compiler::Program& program() const { return program_; }

  /// Below autograd and without autocast. Any number of threads may call it at once, and so may a
  /// call inside it.
  Values run(Values inputs) const;

 private:
  class Run;

  /// What is planned for a slot.
  struct Place {
    /// The slot that holds the storage: another one for a view, which starts `shift` bytes later.
    int base = 0;
    compiler::Size shift;
    at::ScalarType dtype = at::ScalarType::Undefined;
    at::Device device = at::kCPU;
    /// A kernel or a view counts on its strides.
    bool is_counted_on = false;
  };

  /// A call or a kernel; or, without a step, the arrival of the inputs.
  struct Action {
    const compiler::Step* step = nullptr;
    Call call;
    Discovery discovery;
    std::vector<int> last_uses;
  };

  void place_slots();
  void plan_actions(std::span<const Call> foreign);
  void plan_lifetimes();

  compiler::Program program_;
  std::vector<Place> places_;
  std::vector<Action> actions_;
};

}  // namespace plait::executor
