// What the leaves for the CPU and for a device share.
#pragma once

#include <algorithm>

#include "base/arithmetic.h"
#include "comm/shots/all_reduce.h"
#include "comm/shots/leaf.h"

namespace plait::comm::shots {

/// The pieces are about `longest` bytes.
inline Work work_of(const Task& task, const Method& method, size_t longest) {
  const Call& call = task.call;
  const int shots = method.algorithm == Algorithm::kDirect ? 1 : 2;
  const uint64_t piece = round_up(std::clamp<size_t>(method.burst, 1, longest), kUnit);
  const uint64_t call_bits = call.count << 12 | static_cast<uint64_t>(call.type) << 6 |
                             static_cast<uint64_t>(call.reduction) << 2 | shots;
  return {.input = static_cast<const char*>(task.input),
          .output = static_cast<char*>(task.output),
          .bytes = call.bytes(),
          .piece = piece,
          .call = call_bits ^ piece << 44,  // Ranks that cut it differently would mix up pieces.
          .shots = shots};
}

size_t bytes_of_host_window(int ranks);
std::unique_ptr<KernelLeaf> make_host_leaf(const Fabric& fabric, std::shared_ptr<Window> window);

/// Compiles it for this rank's device. Null if that cannot run it, or cannot map its peers' memory.
void* load_on_device(const Fabric& fabric);
size_t bytes_of_device_window(int ranks);
std::unique_ptr<KernelLeaf> make_device_leaf(const Fabric& fabric,
                                             const std::shared_ptr<Window>& window, void* kernel);

}  // namespace plait::comm::shots
