// The executor's tensors. Each owns its storage, so memory is reused only once nothing else holds
// it: by the device's caching allocator, or on the CPU by the arena that all graphs share.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace plait::executor {

/// By torch's name, such as "bfloat16".
at::ScalarType dtype_named(const std::string& name);

c10::Allocator& allocator_of(at::Device device);

/// As at::empty_strided, but from memory that has been used before.
at::Tensor new_buffer(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype,
                      at::Device device);
/// Contiguous, and of the type and device of `like`.
at::Tensor new_buffer(at::IntArrayRef sizes, const at::Tensor& like);

/// Starts `shift` bytes after `base`, and shares its storage and its count of changes.
at::Tensor view_of(const at::Tensor& base, at::IntArrayRef sizes, at::IntArrayRef strides,
                   at::ScalarType dtype, int64_t shift);

/// Whether reading memory by these strides gives the tensor's values.
bool lies_as(const at::Tensor& tensor, at::IntArrayRef strides, at::ScalarType dtype,
             at::Device device);

/// Along a dim of `target` with stride 0 it takes the first of the values, which should be equal.
void copy_into(at::Tensor target, at::Tensor source);

}  // namespace plait::executor
