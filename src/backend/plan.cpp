#include "backend/plan.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstring>
#include <tuple>
#include <utility>

#include "base/error.h"

namespace plait::backend {
namespace {

// Copies must be as invisible to autograd and to Python's dispatch modes as the collective is.
constexpr auto kObservers = c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::python_ks;

bool is_packed(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

// ATen cannot copy every one-byte type.
at::Tensor copyable_view(const at::Tensor& tensor) {
  return tensor.itemsize() == 1 && !tensor.is_neg() ? tensor.view(at::kByte) : tensor.alias();
}

// The values of some tensors.
struct Extent {
  std::byte* begin = nullptr;  // Null unless they lie end to end.
  size_t bytes = 0;

  bool needs_staging() const { return begin == nullptr && bytes > 0; }
};

Extent extent_of(std::string_view operation, at::TensorList tensors, bool written) {
  Extent extent;
  bool end_to_end = true;
  for (const auto& tensor : tensors) {
    if (tensor.numel() == 0) {
      continue;
    }
    require(tensor.has_storage() && tensor.storage().nbytes() > 0, operation, "A tensor of shape ",
            tensor.sizes(), " has no memory. Give its storage back its size first.");
    require(!written || at::has_internal_overlap(tensor) != at::MemOverlap::Yes, operation,
            "Cannot write a tensor whose elements share memory, as its strides ", tensor.strides(),
            " make them. Clone it first.");
    auto* data = static_cast<std::byte*>(written ? tensor.mutable_data_ptr()
                                                 : const_cast<void*>(tensor.const_data_ptr()));
    if (extent.bytes == 0) {
      extent.begin = data;
    }
    end_to_end = end_to_end && is_packed(tensor) && data == extent.begin + extent.bytes;
    extent.bytes += tensor.nbytes();
  }
  return {end_to_end ? extent.begin : nullptr, extent.bytes};
}

bool overlap(const Extent& one, const Extent& other) {
  return one.begin != nullptr && other.begin != nullptr && one.begin < other.begin + other.bytes &&
         other.begin < one.begin + one.bytes;
}

bool is_in_place(const Extent& one, const Extent& other, int rank) {
  const auto& [part, whole] = one.bytes < other.bytes ? std::tie(one, other) : std::tie(other, one);
  return part.begin == whole.begin + (part.bytes == whole.bytes ? 0 : rank * part.bytes);
}

}  // namespace

Plan::Buffers Plan::stage(std::string_view operation, at::TensorList inputs, at::TensorList outputs,
                          Aliasing aliasing) {
  // Outputs come first: a tensor that is copied on write moves when it is asked for its memory.
  Extent output = extent_of(operation, outputs, /*written=*/true);
  Extent input = extent_of(operation, inputs, /*written=*/false);
  for (const auto& tensors : {inputs, outputs}) {
    for (const auto& tensor : tensors) {
      storages_.push_back(tensor.storage());
      device_ = device_.value_or(tensor.device());
      require(tensor.device() == *device_, operation, "Got tensors on ", *device_, " and on ",
              tensor.device(), ". Put those of one call on one device.");
    }
  }
  const bool may_share = aliasing == Aliasing::kInPlace;
  if (overlap(input, output) && !(may_share && is_in_place(input, output, rank_))) {
    input.begin = nullptr;
  }
  if (input.needs_staging()) {
    input.begin = allocate(input.bytes);
    add_copies(Direction::kPack, inputs, input.begin);
  }
  if (output.needs_staging()) {
    const bool same = inputs.size() == 1 && outputs.size() == 1 && inputs[0].is_same(outputs[0]);
    output.begin = same && may_share ? input.begin : allocate(output.bytes);
    add_copies(Direction::kUnpack, outputs, output.begin);
  }
  return {input.begin, output.begin};
}

void Plan::pack() const { make_copies(packing_); }

void Plan::unpack() const { make_copies(unpacking_); }

void Plan::follow_stream() {
  if (const auto device = accelerator()) {
    ready_.emplace(device->type());
    ready_->record(c10::impl::VirtualGuardImpl(device->type()).getStream(*device));
  }
}

// On an accelerator they take a stream that has no reason to be held up.
void Plan::make_copies(const Copies& copies) const {
  if (copies.empty()) {
    return;
  }
  std::optional<c10::Stream> stream;
  if (const auto device = accelerator()) {
    stream = c10::impl::VirtualGuardImpl(device->type())
                 .getStreamFromGlobalPool(*device, /*isHighPriority=*/true);
  }
  const c10::OptionalStreamGuard on_stream(stream);
  const c10::impl::ExcludeDispatchKeyGuard unobserved(kObservers);
  for (const auto& copy : copies) {
    copy();
  }
  if (stream) {
    stream->synchronize();
  }
}

std::byte* Plan::allocate(size_t bytes) {
  const c10::impl::ExcludeDispatchKeyGuard unobserved(kObservers);
  storages_.push_back(device_->is_cpu() ? c10::Storage({}, bytes, c10::GetCPUAllocator())
                                        : at::empty({static_cast<int64_t>(bytes)},
                                                    at::dtype(at::kByte).device(*device_))
                                              .storage());
  return static_cast<std::byte*>(storages_.back().mutable_data());
}

void Plan::add_copies(Direction direction, at::TensorList tensors, std::byte* buffer) {
  const c10::impl::ExcludeDispatchKeyGuard unobserved(kObservers);
  const bool inwards = direction == Direction::kPack;
  Copies& copies = inwards ? packing_ : unpacking_;
  for (const auto& tensor : tensors) {
    const size_t bytes = tensor.nbytes();
    if (bytes == 0) {
      continue;
    }
    if (is_packed(tensor) && tensor.is_cpu()) {
      void* own = const_cast<void*>(tensor.const_data_ptr());
      copies.emplace_back([to = inwards ? buffer : own, from = inwards ? own : buffer, bytes] {
        std::memcpy(to, from, bytes);
      });
    } else {
      const auto own = copyable_view(tensor);
      const auto staged = at::for_blob(buffer, own.sizes())
                              .options(own.options())
                              .target_device(own.device())
                              .make_tensor();
      copies.emplace_back(
          [to = inwards ? staged : own, from = inwards ? own : staged] { to.copy_(from); });
    }
    buffer += bytes;
  }
}

}  // namespace plait::backend
