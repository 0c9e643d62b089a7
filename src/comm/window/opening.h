#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>

#include "comm/regions.h"
#include "comm/window/porter.h"

namespace plait::comm {

/// What one rank brings to a window.
struct WindowWish {
  size_t bytes = 0;
  bool on_device = false;
  std::optional<void*> memory = {};                ///< The caller's, or else fresh zeros.
  std::shared_ptr<const LibraryWindow> made = {};  ///< By the cluster's library, for those zeros.
};

struct OpenWindow {
  std::shared_ptr<Window> window;
  std::shared_ptr<Region> region;  ///< Its host memory, if others can map that. The file is open.
};

/// A collective. `link` is one too: it makes the porter's connections, if they are first needed.
OpenWindow open_window(const WindowWish& wish, const Fabric& fabric, Engine& engine,
                       const std::shared_ptr<Porter>& porter,
                       const std::function<std::unique_ptr<Fabric>()>& link);

}  // namespace plait::comm
