// Faults of Paddle's executors on a plugin's device, mended from outside. docs/paddle.md lists
// them.
#include <bit>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <sstream>

#include "paddle/common/flags.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/core/compat/convert_utils.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"
#include "plugin.h"

COMMON_DECLARE_bool(pir_apply_inplace_pass);
COMMON_DECLARE_bool(new_executor_sequential_run);

// CommContextManager::device_id is exported, but private in its header.
extern int managers_device asm("_ZN3phi11distributed18CommContextManager9device_idE");

namespace plait::paddle_plugin {
namespace {

const phi::CustomContext& device_context() {
  return *static_cast<phi::CustomContext*>(phi::DeviceContextPool::Instance().Get(
      phi::TransToPhiPlace(paddle::experimental::StringToBackend(kDeviceType))));
}

// For a collective on CPU tensors, the executor takes the CPU's context for the device's. Where it
// expects the pointer to a stream lies a Place: two bytes, and six of padding that hold anything.
// So a stream goes to an address that ends in those two bytes, and the padding gets the other six.
void give_the_cpu_a_stream() {
  static_assert(sizeof(phi::Place) == 16 && std::endian::native == std::endian::little);
  constexpr size_t kSpan = 1 << 16;
  const phi::DeviceContext* cpu = phi::DeviceContextPool::Instance().Get(phi::CPUPlace());
  auto* place = reinterpret_cast<char*>(const_cast<phi::Place*>(&cpu->GetPlace()));
  uint16_t ending = 0;
  std::memcpy(&ending, place, sizeof(ending));
  auto* block = static_cast<char*>(operator new(2 * kSpan, std::align_val_t(kSpan)));
  const auto address = reinterpret_cast<uintptr_t>(new (block + ending) phi::stream::Stream(
      device_context().GetPlace(), device_context().stream()));
  std::memcpy(place, &address, sizeof(address));
}

/// The same memory, under another place's name.
struct Alias final : phi::Allocation {
  Alias(const std::shared_ptr<phi::Allocation>& memory, const phi::Place& place)
      : Allocation(memory->ptr(), memory->size(), place), owner(memory) {}
  std::shared_ptr<phi::Allocation> owner;
};

// A kernel gets copies of the other place's tensors, so what it changes in place would be lost. It
// gets their very memory instead. The executor still thinks of copies, so it must neither reuse
// them nor reorder their readers and writers.
void lend_instead_of_copying(const std::string& name, phi::Backend device) {
  for (auto& [key, kernel] : phi::KernelFactory::Instance().kernels()[name]) {
    const auto lend = [device, copy = kernel](phi::KernelContext* arguments) {
      if (FLAGS_pir_apply_inplace_pass || !FLAGS_new_executor_sequential_run) {
        fail(
            "[paddle] Graphs on the place plait need FLAGS_pir_apply_inplace_pass off and "
            "FLAGS_new_executor_sequential_run on. Leave both as the plugin set them.");
      }
      const auto& tensor = arguments->InputAt<phi::DenseTensor>(0);
      if (!tensor.has_allocation()) {
        return copy(arguments);
      }
      phi::DeviceContextPool::Instance().Get(tensor.place())->Wait();
      const phi::Place place =
          arguments->AttrAt<int>(0) == 0 ? phi::CPUPlace() : phi::TransToPhiPlace(device);
      *arguments->MutableOutputAt<phi::DenseTensor>(0) =
          place == tensor.place()
              ? tensor
              : phi::DenseTensor(std::make_shared<Alias>(tensor.Holder(), place), tensor.meta());
    };
    phi::Kernel lender(lend, kernel.GetVariadicKernelFn<void*>());
    *lender.mutable_args_def() = kernel.args_def();
    kernel = lender;
  }
}

// These kernels become the device's own, and so work on its very memory and not on copies. Of a
// context they use only the allocator and Eigen's empty device, and they skip no work on another
// place. Check both before adding one. in_place.cpp serves the other operators that work in place.
void adopt_kernels(phi::Backend device) {
  std::istringstream names(
      "adadelta adagrad adagrad_dense_param_sparse_grad adam adam_dense_param_sparse_grad adamax "
      "adamw adamw_dense_param_sparse_grad add asgd assign assign_raw check_finite_and_unscale "
      "clip contiguous divide embedding_grad embedding_sparse_grad fill full lamb merged_adam "
      "merged_momentum momentum momentum_dense_param_sparse_grad multiply nadam radam rmsprop "
      "rmsprop_dense_param_sparse_grad rprop scale sgd sgd_dense_param_sparse_grad strided_copy "
      "set split subtract batch_norm");
  for (std::string name; names >> name;) {
    auto& kernels = phi::KernelFactory::Instance().kernels()[name];
    for (auto [key, kernel] : phi::KernelKeyMap(kernels)) {
      if (key.backend() != phi::Backend::CPU) {
        continue;
      }
      for (auto* tensors :
           {&kernel.mutable_args_def()->input_defs(), &kernel.mutable_args_def()->output_defs()}) {
        for (phi::TensorArgDef& tensor : *tensors) {
          tensor.backend = device;
        }
      }
      kernels.emplace(phi::KernelKey(device, key.layout(), key.dtype()), kernel);
    }
  }
}

}  // namespace

C_Stream compute_stream() { return static_cast<C_Stream>(device_context().stream()); }

void mend_executor() {
  // While it is -1, a group gets no context of its own, and the executor follows a null pointer.
  managers_device = 0;
  const phi::Backend device = paddle::experimental::StringToBackend(kDeviceType);
  FLAGS_pir_apply_inplace_pass = false;
  FLAGS_new_executor_sequential_run = true;
  for (const char* name : {"memcpy_d2h", "memcpy_h2d", "shadow_feed"}) {
    lend_instead_of_copying(name, device);
  }
  adopt_kernels(device);
}

void mend_contexts() {
  static std::once_flag once;
  std::call_once(once, give_the_cpu_a_stream);
}

}  // namespace plait::paddle_plugin
