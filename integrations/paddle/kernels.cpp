// The collective operators of static graphs. Paddle has only some for a plugin's device. An
// operator on a CPU kernel's result runs as a CPU kernel too, which would take Plait's communicator
// for Gloo's, so these replace the CPU's as well.
#include <algorithm>
#include <unordered_map>
#include <vector>

#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/capi/include/type_utils.h"
#include "paddle/phi/core/compat/convert_utils.h"
#include "paddle/phi/core/distributed/collective/process_group.h"
#include "paddle/phi/core/distributed/comm_context_manager.h"
#include "paddle/phi/core/distributed/xccl_comm_context.h"
#include "paddle/phi/core/kernel_registry.h"
#include "plugin.h"

// What send_v2 and recv_v2 get for their arguments. Paddle exports these, but ships no header.
namespace paddle::framework {
class ExecutionContext : public phi::KernelContext {
 public:
  virtual ~ExecutionContext();
  /// A variant, which starts with its value.
  const int& GetAttr(const std::string& name) const;
  template <class T>
  const T& Attr(const std::string& name) const;
  template <class T>
  const std::vector<const T*> MultiInput(const std::string& name) const;
  template <class T>
  std::vector<T*> MultiOutput(const std::string& name) const;
};
}  // namespace paddle::framework

namespace plait::paddle_plugin {
namespace {

using paddle::framework::ExecutionContext;
using Tensor = phi::DenseTensor;

phi::DeviceContext* common_context(const phi::Place& place) {
  return phi::DeviceContextPool::Instance().Get(place);
}

void allocate(Tensor* tensor, const phi::Place& place, const phi::DDim& shape,
              phi::DataType dtype) {
  tensor->Resize(shape);
  common_context(place)->Alloc(tensor, dtype);
}

C_DataType type_of(const Tensor& tensor) { return phi::capi::ToPDDataType(tensor.dtype()); }

/// Those that this rank is in, connected or not. Paddle's register is one private map.
size_t count_groups() {
  using Map = std::unordered_map<int, phi::distributed::ProcessGroup*>;
  using Register = phi::distributed::ProcessGroupMapFromGid;
  static_assert(sizeof(Register) == sizeof(Map));
  return reinterpret_cast<const Map*>(Register::getInstance().get())->size();
}

/// One run of an operator.
struct Run {
  Run(const std::string& name, const phi::distributed::CommContext* group, const phi::Place& place)
      : name(name) {
    const auto* ring = dynamic_cast<const phi::distributed::XCCLCommContext*>(group);
    if (ring == nullptr) {
      refuse(
          "Its group has not connected through Plait. Call paddle.distributed.barrier(group) "
          "before paddle.enable_static().");
    }
    comm = static_cast<plait_comm_t>(ring->GetXcclComm());
    ranks = ring->GetSize();
    rank = ring->GetRank();
    if (phi::is_custom_place(place)) {
      common_context(place)->Wait();
    }
  }

  [[noreturn]] void refuse(const std::string& reason) const { fail("[" + name + "] " + reason); }

  phi::DDim one_part(const Tensor& whole) const {
    phi::DDim shape = whole.dims();
    if (shape.size() == 0 || shape[0] % ranks != 0) {
      refuse(std::to_string(ranks) + " ranks do not divide the first dimension of [" +
             shape.to_str() + "]. Pad the tensor.");
    }
    shape[0] /= ranks;
    return shape;
  }

  /// Of paddle.distributed.ReduceOp.
  C_CCLReduceOp reduction(int number) const {
    static constexpr C_CCLReduceOp kReductions[] = {SUM, MAX, MIN, PRODUCT, AVG};
    if (number < 0 || number >= std::ssize(kReductions)) {
      refuse("There is no reduction " + std::to_string(number) + ". Use a ReduceOp.");
    }
    return kReductions[number];
  }

  const std::string& name;
  plait_comm_t comm;
  int ranks, rank;
};

void all_reduce_kernel(const Run& run, const Tensor& x, int reduction, Tensor* out) {
  allocate(out, x.place(), x.dims(), x.dtype());
  const Elements all(x.numel(), type_of(x));
  check(plait_all_reduce(x.data(), out->data(), all.count, all.type,
                         all.reduction(run.reduction(reduction)), run.comm, nullptr));
}

void reduce_kernel(const Run& run, const Tensor& x, int root, int reduction, Tensor* out) {
  allocate(out, x.place(), x.dims(), x.dtype());
  const Elements all(x.numel(), type_of(x));
  check(plait_reduce(x.data(), out->data(), all.count, all.type,
                     all.reduction(run.reduction(reduction)), root, run.comm, nullptr));
  if (run.rank != root && out->data() != x.data()) {
    std::copy_n(static_cast<const char*>(x.data()), all.bytes, static_cast<char*>(out->data()));
  }
}

void broadcast_kernel(const Run& run, const Tensor& x, int root, Tensor* out) {
  allocate(out, x.place(), x.dims(), x.dtype());
  const Elements all(x.numel(), type_of(x));
  check(plait_broadcast(x.data(), out->data(), all.count, all.type, root, run.comm, nullptr));
}

void all_gather_kernel(const Run& run, const Tensor& x, int /*ranks*/, Tensor* out) {
  phi::DDim shape = x.dims().size() == 0 ? phi::DDim{1} : x.dims();
  shape[0] *= run.ranks;
  allocate(out, x.place(), shape, x.dtype());
  const Elements part(x.numel(), type_of(x));
  check(plait_all_gather(x.data(), out->data(), part.count, part.type, run.comm, nullptr));
}

void reduce_scatter_kernel(const Run& run, const Tensor& x, int /*ranks*/, Tensor* out) {
  allocate(out, x.place(), run.one_part(x), x.dtype());
  const Elements part(out->numel(), type_of(x));
  check(plait_reduce_scatter(x.data(), out->data(), part.count, part.type, PLAIT_SUM, run.comm,
                             nullptr));
}

void all_to_all_kernel(const Run& run, const Tensor& x, Tensor* out) {
  const Elements part(common::product(run.one_part(x)), type_of(x));
  allocate(out, x.place(), x.dims(), x.dtype());
  check(plait_all_to_all(x.data(), out->data(), part.count, part.type, run.comm, nullptr));
}

void scatter_kernel(const Run& run, const Tensor& x, int /*ring*/, int root, int /*ranks*/,
                    bool /*on_calc_stream*/, Tensor* out) {
  allocate(out, x.place(), run.one_part(x), x.dtype());
  const Elements part(out->numel(), type_of(x));
  check(plait_scatter(x.data(), out->data(), part.count, part.type, root, run.comm, nullptr));
}

void barrier_kernel(const Run& run, const Tensor& x, Tensor* out) {
  check(plait_barrier(run.comm, nullptr));
  *out = x;
}

void send_kernel(const Run& run, const ExecutionContext& arguments, const phi::KernelKey& /*key*/) {
  const Tensor& x = *arguments.MultiInput<Tensor>("X").at(0);
  const Elements all(x.numel(), type_of(x));
  check(plait_send(x.data(), all.count, all.type, arguments.GetAttr("peer"), 0, run.comm, nullptr));
}

void recv_kernel(const Run& run, const ExecutionContext& arguments, const phi::KernelKey& key) {
  Tensor* out = arguments.MultiOutput<Tensor>("Out").at(0);
  allocate(out, phi::TransToPhiPlace(key.backend()), out->dims(), key.dtype());
  const Elements all(out->numel(), type_of(*out));
  check(plait_recv(out->data(), all.count, all.type, arguments.GetAttr("peer"), 0, run.comm,
                   nullptr));
}

/// Registers `make(key)` for each place and type.
template <class Make>
void offer_everywhere(const std::string& name, const Make& make) {
  using enum phi::DataType;
  for (const char* backend : {"CPU", kDeviceType}) {
    for (const phi::DataType dtype : {BOOL, INT8, UINT8, INT16, INT32, INT64, FLOAT16, BFLOAT16,
                                      FLOAT32, FLOAT64, COMPLEX64, COMPLEX128}) {
      const phi::KernelKey key(paddle::experimental::StringToBackend(backend),
                               phi::DataLayout::ALL_LAYOUT, dtype);
      phi::KernelFactory::Instance().kernels()[name][key] = make(key);
    }
  }
}

/// An operator of Paddle's older kind, which can read its own ring_id.
void offer_older(const std::string& name, decltype(&send_kernel) function) {
  offer_everywhere(name, [&](const phi::KernelKey& key) {
    const auto call = [=](phi::KernelContext* context) {
      const auto& arguments = *static_cast<ExecutionContext*>(context);
      const auto& rings = phi::distributed::CommContextManager::GetInstance();
      const std::string ring = std::to_string(arguments.GetAttr("ring_id"));
      const Run run(name, rings.Has(ring) ? rings.Get(ring) : nullptr,
                    phi::TransToPhiPlace(key.backend()));
      if (arguments.Attr<bool>("dynamic_shape")) {
        run.refuse("dynamic_shape is not supported. Give the receiver the shape.");
      }
      function(run, arguments, key);
    };
    return phi::Kernel(call, nullptr);
  });
}

template <auto kFunction>
struct Operator;

template <class... Arguments, void (*kFunction)(const Run&, Arguments...)>
struct Operator<kFunction> {
  static inline std::string name;

  // A CPU kernel may get either kind of context.
  static void call(const phi::CPUContext& context, Arguments... arguments) {
    kFunction(Run(name, context.GetCommContext(), context.GetPlace()), arguments...);
  }
  using Adapter = phi::KernelImpl<decltype(&call), &call>;

  // A common context keeps the first group that the executor meets, whatever later operators ask.
  static void call_in_graph(phi::KernelContext* arguments) {
    const auto& context = arguments->GetDeviceContext<phi::DeviceContext>();
    if (&context == common_context(context.GetPlace()) && count_groups() > 1) {
      fail("[" + name + "] Paddle does not say which of several groups this operator is for. " +
           "Run on the place plait, and call the operator's set_execution_stream() with a name " +
           "for its group.");
    }
    Adapter::Compute(arguments);
  }

  static void offer(const std::string& operation) {
    name = operation;
    offer_everywhere(name, [](const phi::KernelKey& key) {
      phi::Kernel kernel(call_in_graph, reinterpret_cast<void*>(&Adapter::VariadicCompute));
      phi::KernelArgsParseFunctor<decltype(&call)>::Parse(key, kernel.mutable_args_def());
      return kernel;
    });
  }
};

}  // namespace

void register_kernels() {
  Operator<all_reduce_kernel>::offer("all_reduce");
  Operator<reduce_kernel>::offer("reduce");
  Operator<broadcast_kernel>::offer("broadcast");
  Operator<all_gather_kernel>::offer("all_gather");
  Operator<reduce_scatter_kernel>::offer("reduce_scatter");
  Operator<all_to_all_kernel>::offer("all_to_all");
  Operator<scatter_kernel>::offer("c_scatter");
  Operator<barrier_kernel>::offer("barrier");
  offer_older("send_v2", send_kernel);
  offer_older("recv_v2", recv_kernel);
}

}  // namespace plait::paddle_plugin
