#include "comm/shots/leaves.h"
#include "comm/window/window.h"

namespace plait::comm {

std::unique_ptr<KernelLeaf> KernelLeaf::open(const Fabric& fabric, const Gather& gather,
                                             const OpenWindow& open_window) {
  const int ranks = fabric.group().ranks;
  if (ranks < 2 || ranks > shots::kMostRanks || !fabric.topology().is_one_host()) {
    return nullptr;
  }
  void* kernel = nullptr;
  const std::vector<std::string> places = gather([&] {
    if (!fabric.equipment().device) {
      return "host";
    }
    kernel = shots::load_on_device(fabric);
    return kernel != nullptr ? "device" : "";
  });
  if (places.front().empty() || std::ranges::count(places, places.front()) < ranks) {
    return nullptr;
  }
  auto window = kernel != nullptr ? open_window(shots::bytes_of_device_window(ranks), true)
                                  : open_window(shots::bytes_of_host_window(ranks), false);
  std::unique_ptr<KernelLeaf> leaf;
  const std::vector<std::string> flaws = gather([&] {
    for (int peer = 0; peer < ranks; ++peer) {
      if (window->data_of(peer) == nullptr) {
        return "unmapped";
      }
    }
    leaf = kernel != nullptr ? shots::make_device_leaf(fabric, window, kernel)
                             : shots::make_host_leaf(fabric, window);
    return "";
  });
  return std::ranges::count(flaws, "") == ranks ? std::move(leaf) : nullptr;
}

}  // namespace plait::comm
