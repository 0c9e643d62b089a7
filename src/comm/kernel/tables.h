#pragma once

#include <array>
#include <memory>
#include <vector>

#include "comm/window/window.h"
#include "plait/kernel/layout.h"

namespace plait::comm {

/// The host memory that a window's handle points to. A window's device has it mapped.
class KernelTables {
 public:
  /// Throws a UsageError if the device's kernels cannot reach host memory.
  explicit KernelTables(const Window& window);

  const plait_kernel_handle_t& handle() const { return handle_; }
  /// These are the host's addresses.
  kernel::layout::Desk& desk() const { return *desk_; }
  /// What kernels see in place of the board of a peer that is not mapped.
  uint64_t* is_open(int peer) const { return is_open_ + peer; }
  /// The members of a team that are not mapped.
  const std::vector<int>& far_members(int team) const { return far_members_.at(team); }

 private:
  std::byte* show(const Window& window, Device::Memory memory, size_t bytes);

  std::vector<Device::Memory> held_;
  kernel::layout::Desk* desk_ = nullptr;
  uint64_t* is_open_ = nullptr;
  std::array<std::vector<int>, kernel::layout::kTeams> far_members_;
  plait_kernel_handle_t handle_ = {};
};

}  // namespace plait::comm
