// Hands tensors to Plait's own CUDA kernels.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstdint>

#include "base/error.h"
#include "kernels/cuda/launch.h"

namespace plait::kernels {

inline bool on_vector_boundary(const at::Tensor& tensor) {
  return !tensor.defined() || reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
}

/// Copies the rare view that starts where a vector load would fault.
inline at::Tensor vector_aligned(const at::Tensor& tensor) {
  return on_vector_boundary(tensor) ? tensor : tensor.clone();
}

/// Queues a kernel on torch's current stream, for the device and dtype of `like`.
template <class Routine, class... Arguments>
void queue_kernel(const char* name, Routine routine, const at::Tensor& like,
                  Arguments... arguments) {
  const at::Device device = like.device();
  const c10::DeviceGuard guard(device);
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  const cuda::Launch launch{device.index(), stream.native_handle(),
                            like.scalar_type() == at::kBFloat16};
  if (const cuda::Failure failure = routine(launch, arguments...)) {
    fail(name, "The kernel could not start on ", device, ": ", failure,
         ". PLAIT_KERNELS=aten trains without it.");
  }
}

}  // namespace plait::kernels
