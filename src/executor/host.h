#pragma once

#include <ATen/Parallel.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <vector>

#include "compiler/program.h"
#include "executor/buffers.h"

namespace plait::executor {

/// Serves one kernel with torch's threads, memory and current stream.
class TorchHost final : public compiler::Host {
 public:
  explicit TorchHost(at::Device device) : device_(device) {
    if (!device.is_cpu()) {
      current_.reset_device(device);
    }
  }

  int threads() const override { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

  void in_parallel(int64_t shares, const std::function<void(int64_t)>& work) override {
    at::parallel_for(0, shares, 1, [&](int64_t begin, int64_t end) {
      for (int64_t share = begin; share < end; ++share) {
        work(share);
      }
    });
  }

  /// A device's allocator lends it again only to later work on the same stream.
  void* workspace(size_t bytes) override {
    return workspaces_.emplace_back(allocator_of(device_).allocate(bytes)).get();
  }

  void* stream() override {
    return device_.is_cpu()
               ? nullptr
               : c10::impl::VirtualGuardImpl(device_.type()).getStream(device_).native_handle();
  }

 private:
  at::Device device_;
  c10::OptionalDeviceGuard current_;
  std::vector<c10::DataPtr> workspaces_;
};

}  // namespace plait::executor
