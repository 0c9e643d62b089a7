// What the drop-in asks of CUDA beyond the device adaptor's table.
#pragma once

#include "plait/device.h"

namespace plait::nccl {

inline constexpr int kNoGpu = -1;

/// This thread's, or kNoGpu in a process that has none.
int current_gpu();
/// It stays open, since opening compiles a kernel, and loading that waits for every stream.
plait_device_t open_gpu(int index);

// These need a GPU.
bool is_on_gpu(const void* memory);
bool is_captured(void* stream);
void wait_for_event(void* stream, void* event);

/// Gives the thread its GPU back, since Plait's calls leave their own selected.
class KeptGpu {
 public:
  KeptGpu() = default;
  ~KeptGpu();
  KeptGpu(const KeptGpu&) = delete;
  KeptGpu& operator=(const KeptGpu&) = delete;

 private:
  const int index_ = current_gpu();
};

}  // namespace plait::nccl
