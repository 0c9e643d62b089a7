// The stand-ins for CUDA and HIP run the GPU's all-reduce kernel on CPU threads.
#include <atomic>
#include <memory>
#include <vector>

#define __device__  // NOLINT(bugprone-reserved-identifier): CUDA's name.
#include "comm/shots/gpu.h"

extern "C" {
#include "adaptors/device/machine.h"

/// How many were launched, for the tests.
std::atomic<int> stand_in_all_reduces;
}

namespace {

namespace shots = plait::comm::shots;
using plait::kernel::layout::Route;

struct Launch {
  plait_kernel_handle_t handle;
  shots::Work work;
  Formula formula;
  uint64_t slot_bytes;
  int blocks;
  std::vector<Route> routes = {};
};

void run(void* argument) {
  constexpr int kThreads = 2;
  const std::unique_ptr<Launch> launch(static_cast<Launch*>(argument));
  plait::kernel::launch(launch->blocks, kThreads, shots::plait_all_reduce_kernel, launch->handle,
                        launch->work, launch->formula, launch->slot_bytes);
}

}  // namespace

/// Refuses any address that the device could not reach.
extern "C" int launch_all_reduce(void* stream, unsigned blocks, void** arguments) {
  auto launch = std::make_unique<Launch>(
      *static_cast<plait_kernel_handle_t*>(arguments[0]), *static_cast<shots::Work*>(arguments[1]),
      *static_cast<Formula*>(arguments[2]), *static_cast<uint64_t*>(arguments[3]), blocks);
  bool reaches_all = true;
  const auto reach = [&]<class Item>(Item*& memory, size_t bytes) {
    memory = reinterpret_cast<Item*>(machine_reach(memory, bytes));
    return reaches_all &= memory != nullptr || bytes == 0;
  };
  plait_kernel_handle_t& handle = launch->handle;
  const int ranks = handle.teams[0].size;
  reach(launch->work.input, launch->work.bytes);
  reach(launch->work.output, launch->work.bytes);
  reach(handle.desk, sizeof(plait::kernel::layout::Desk));
  if (reach(handle.routes, ranks * sizeof(Route))) {
    const auto* const routes = static_cast<const Route*>(handle.routes);
    launch->routes.assign(routes, routes + ranks);
  }
  for (Route& route : launch->routes) {
    reach(route.data, handle.bytes);
    reach(route.is_open, sizeof *route.is_open);
  }
  handle.routes = launch->routes.data();
  ++stand_in_all_reduces;
  return reaches_all ? machine_call(stream, run, launch.release()) : kInvalid;
}
