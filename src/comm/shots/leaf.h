// How the library runs the all-reduce kernel.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/fabric.h"
#include "comm/task.h"

namespace plait::comm {

class Window;

/// Takes one all-reduce at a time through the kernel. Like the runner, it never waits.
class KernelLeaf {
 public:
  /// A declined call is declined by every rank, and takes another method.
  enum class State : uint8_t { kRunning, kDone, kDeclined };

  /// A collective that opens a window of so many bytes.
  using OpenWindow = std::function<std::shared_ptr<Window>(size_t bytes, bool on_device)>;

  /// A collective. Null on every rank unless all are on one host, and all can run the kernel: on
  /// the devices that they were made with, or else on their CPUs.
  static std::unique_ptr<KernelLeaf> open(const Fabric& fabric, const Gather& gather,
                                          const OpenWindow& open_window);
  virtual ~KernelLeaf() = default;

  /// As in Executor.
  virtual void begin(const Task& task, const Method& method, const Header& heading) = 0;
  virtual bool advance() = 0;
  virtual std::optional<int> awaited() const = 0;
  /// Afterwards the buffers are left alone.
  virtual void abandon() {}
  State state() const { return state_; }
  /// Whether it waits for something that wakes no sleeper.
  virtual bool polls() const { return false; }

 protected:
  State state_ = State::kDone;
};

}  // namespace plait::comm
