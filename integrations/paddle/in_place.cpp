// In a dynamic graph, a kernel that falls back to the CPU gives its result new memory, so a view
// that it changes in place would part from its base. Each operator that can work in place gets a
// kernel on the device instead, which runs the CPU's and puts the results where the outputs were.
#include <algorithm>
#include <array>
#include <cstring>
#include <sstream>
#include <utility>
#include <vector>

#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/core/compat/convert_utils.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"
#include "plugin.h"

// Paddle calls a kernel through a bare pointer, so each needs an entry of its own. Entry i puts i
// in the place of the first argument, the context, and goes on to AnyKernel::run.
asm(".pushsection .text\n.balign 16\nplait_entries:\n.set plait_entry, 0\n.rept 4096\n"
#ifdef __aarch64__
    "mov x0, plait_entry\nadrp x16, plait_run\nldr x16, [x16, :lo12:plait_run]\nbr x16\n"
#else
    "mov $plait_entry, %edi\njmp *plait_run(%rip)\n"
#endif
    ".balign 16\n.set plait_entry, plait_entry + 1\n.endr\n.popsection");
extern "C" [[gnu::visibility("hidden")]] char plait_entries[4096][16];

namespace plait::paddle_plugin {
namespace {

// After the context, a kernel's arguments are reals, of which registers hold eight, and words. To
// take and pass on more of either than it has does no harm.
constexpr size_t kReals = 8, kWords = 40;
using Outputs = std::vector<phi::DenseTensor*>;

struct CpuKernel {  // NOLINT(bugprone-exception-escape): moving a Kernel may allocate.
  phi::Kernel kernel;
  size_t first_output;  // Among the words.
};
std::vector<CpuKernel> cpu_kernels;

phi::DeviceContext* cpu_context() {
  return phi::DeviceContextPool::Instance().Get(phi::CPUPlace());
}

template <class Call>
void keep_outputs_in_place(const CpuKernel& cpu, const std::array<void*, kWords>& words,
                           const Call& call) {
  std::vector<std::pair<phi::DenseTensor*, phi::DenseTensor>> outputs;
  size_t word = cpu.first_output;
  for (const phi::TensorArgDef& output : cpu.kernel.args_def().output_defs()) {
    void* argument = words.at(word++);
    for (phi::DenseTensor* tensor : output.type_index == typeid(Outputs)
                                        ? *static_cast<Outputs*>(argument)
                                        : Outputs{static_cast<phi::DenseTensor*>(argument)}) {
      if (tensor != nullptr) {
        outputs.emplace_back(tensor, *tensor);
      }
    }
  }
  call();
  for (const auto& [tensor, before] : outputs) {
    if (!tensor->initialized() || phi::is_custom_place(tensor->place())) {
      continue;
    }
    const phi::DenseTensor result = *tensor;
    tensor->ShareBufferWith(before);
    const phi::Place place =
        phi::TransToPhiPlace(paddle::experimental::StringToBackend(kDeviceType));
    void* memory = phi::DeviceContextPool::Instance().Get(place)->Alloc(tensor, result.dtype());
    std::memmove(memory, result.data(), result.numel() * phi::SizeOf(result.dtype()));
  }
}

template <class Type, size_t>
using Each = Type;

template <class Reals, class Words>
struct AnyKernel;

template <size_t... kReal, size_t... kWord>
struct AnyKernel<std::index_sequence<kReal...>, std::index_sequence<kWord...>> {
  static void run(size_t entry, Each<double, kReal>... reals, Each<void*, kWord>... words) {
    using Function = void (*)(void*, Each<double, kReal>..., Each<void*, kWord>...);
    const CpuKernel& cpu = cpu_kernels[entry];
    keep_outputs_in_place(cpu, {words...}, [&] {
      cpu.kernel.GetVariadicKernelFn<Function>()(cpu_context(), reals..., words...);
    });
  }
};

/// Its arguments stay declared as the CPU's, so Paddle brings the inputs there.
phi::Kernel kernel_for_device(const std::string& name, const phi::Kernel& cpu) {
  const phi::KernelArgsDef& arguments = cpu.args_def();
  const size_t reals = std::ranges::count_if(arguments.attribute_defs(), [](const auto& each) {
    return each.type_index == phi::AttributeType::FLOAT32 ||
           each.type_index == phi::AttributeType::FLOAT64;
  });
  const size_t first_output =
      arguments.input_defs().size() + arguments.attribute_defs().size() - std::min(reals, kReals);
  if (cpu_kernels.size() == std::size(plait_entries) ||
      first_output + arguments.output_defs().size() > kWords) {
    fail("[paddle] The plugin has no room for the kernel " + name + ". Use Paddle's own build.");
  }
  const auto in_graph = [cpu](phi::KernelContext* context) {
    context->SetDeviceContext(cpu_context());
    cpu(context);
  };
  phi::Kernel kernel(in_graph, plait_entries[cpu_kernels.size()]);
  *kernel.mutable_args_def() = arguments;
  kernel.get_kerneltype_forvar_fn_ = cpu.get_kerneltype_forvar_fn_;
  cpu_kernels.push_back({cpu, first_output});
  return kernel;
}

bool gives_dense_tensors(const phi::Kernel& kernel) {
  return kernel.GetKernelRegisteredType() == phi::KernelRegisteredType::FUNCTION &&
         std::ranges::all_of(kernel.args_def().output_defs(), [](const auto& each) {
           return each.type_index == typeid(phi::DenseTensor*) ||
                  each.type_index == typeid(Outputs);
         });
}

using Any = AnyKernel<std::make_index_sequence<kReals>, std::make_index_sequence<kWords>>;
[[gnu::used]] const auto kRun asm("plait_run") = &Any::run;

}  // namespace

void keep_views() {
  const phi::Backend device = paddle::experimental::StringToBackend(kDeviceType);
  phi::KernelNameMap& all = phi::KernelFactory::Instance().kernels();
  std::istringstream names(PLAIT_IN_PLACE_OPERATORS);
  for (std::string name; names >> name;) {
    if (all.count(name) == 0) {
      continue;
    }
    for (const auto& [key, kernel] : phi::KernelKeyMap(all[name])) {
      const phi::KernelKey own(device, key.layout(), key.dtype());
      if (key.backend() == phi::Backend::CPU && key.layout() != phi::DataLayout::STRIDED &&
          all[name].count(own) == 0 && gives_dense_tensors(kernel)) {
        all[name].emplace(own, kernel_for_device(name, kernel));
      }
    }
  }
}

}  // namespace plait::paddle_plugin
