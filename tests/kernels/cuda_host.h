// Runs the threads of the CUDA kernels one after another on the host.
#pragma once

#include "kernels/cuda/table.h"

namespace plait::kernels::cuda {

struct Host {
  static Failure check(int /*device*/) { return nullptr; }

  template <class Body>
  static Failure each(Launch /*launch*/, int64_t count, Body body) {
    for (int64_t thread = 0; thread < count; ++thread) {
      body(thread);
    }
    return nullptr;
  }

  template <class Body>
  static Failure rows(Launch /*launch*/, int64_t count, Body body) {
    for (int64_t row = 0; row < count; ++row) {
      auto all = body.scan(row, 0);
      for (int thread = 1; thread < body.team; ++thread) {
        all = merge(all, body.scan(row, thread));
      }
      for (int thread = 0; thread < body.team; ++thread) {
        body.finish(row, thread, all);
      }
    }
    return nullptr;
  }
};

}  // namespace plait::kernels::cuda
