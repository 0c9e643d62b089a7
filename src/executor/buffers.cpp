#include "executor/buffers.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <c10/util/strides.h>

#include "base/error.h"
#include "memory/host_allocator.h"
#include "memory/storage.h"

namespace plait::executor {
namespace {

c10::DispatchKeySet keys_of(at::ScalarType dtype, at::Device device) {
  return c10::DispatchKeySet(c10::computeDispatchKey(dtype, at::kStrided, device));
}

}  // namespace

at::ScalarType dtype_named(const std::string& name) {
  const auto& dtypes = c10::getStringToDtypeMap();
  const auto found = dtypes.find(name);
  require(found != dtypes.end(), "compile", "torch has no type ", name, ".");
  return found->second;
}

c10::Allocator& allocator_of(at::Device device) {
  return device.is_cpu() ? memory::host_allocator() : *c10::GetAllocator(device.type());
}

at::Tensor new_buffer(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype,
                      at::Device device) {
  if (!device.is_cpu()) {
    return at::empty_strided(sizes, strides, at::TensorOptions(dtype).device(device));
  }
  return at::detail::empty_strided_generic(sizes, strides, &memory::host_allocator(),
                                           keys_of(dtype, device), dtype);
}

at::Tensor new_buffer(at::IntArrayRef sizes, const at::Tensor& like) {
  return new_buffer(sizes, c10::contiguous_strides(sizes), like.scalar_type(), like.device());
}

at::Tensor view_of(const at::Tensor& base, at::IntArrayRef sizes, at::IntArrayRef strides,
                   at::ScalarType dtype, int64_t shift) {
  auto view = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(base.storage()),
                                                       keys_of(dtype, base.device()),
                                                       c10::scalarTypeToTypeMeta(dtype));
  c10::TensorImpl& made = *view.unsafeGetTensorImpl();
  const int64_t start = base.storage_offset() * base.element_size() + shift;
  made.set_sizes_and_strides(sizes, strides, start / view.element_size());
  if (!base.is_inference() && !view.is_inference()) {
    made.set_version_counter(base.unsafeGetTensorImpl()->version_counter());
  }
  return view;
}

bool lies_as(const at::Tensor& tensor, at::IntArrayRef strides, at::ScalarType dtype,
             at::Device device) {
  if (tensor.scalar_type() != dtype || tensor.device() != device || tensor.is_conj() ||
      tensor.is_neg() || tensor._is_zerotensor() || !memory::is_plain(tensor)) {
    return false;
  }
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef found = tensor.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != 1 && found[dim] != strides[dim]) {
      return tensor.numel() == 0;
    }
  }
  return true;
}

void copy_into(at::Tensor target, at::Tensor source) {
  for (int64_t dim = 0; dim < target.dim(); ++dim) {
    if (target.stride(dim) == 0 && target.size(dim) > 1) {
      target = target.narrow(dim, 0, 1);
      source = source.narrow(dim, 0, 1);
    }
  }
  target.copy_(source);
}

}  // namespace plait::executor
