// The C API of plait/kernel/handle.h.
#include <map>
#include <mutex>

#include "comm/api/boundary.h"
#include "comm/kernel/proxy.h"

namespace plait::comm::api {
namespace {

/// By id, which is never given out twice, so that a stale copy of a handle is refused.
struct OpenProxies {
  static OpenProxies& all() {
    static auto* const proxies = new OpenProxies;
    return *proxies;
  }

  std::shared_ptr<Proxy> find(uint64_t id, std::string_view operation, bool removes = false) {
    const std::scoped_lock lock(mutex);
    const auto found = by_id.find(id);
    require(found != by_id.end(), operation, "The handle was closed, or never opened.");
    return removes ? std::move(by_id.extract(found).mapped()) : found->second;
  }

  std::mutex mutex;
  std::map<uint64_t, std::shared_ptr<Proxy>> by_id;
  uint64_t made = 0;
};

}  // namespace
}  // namespace plait::comm::api

using namespace plait::comm::api;

plait_status_t plait_kernel_open(plait_window_t window, int layout, plait_kernel_handle_t* handle) {
  return status_of([&] {
    plait::require(layout >= 1 && layout <= PLAIT_KERNEL_LAYOUT, "kernel_open", "The layout is ",
                   layout, ", but this library's newest is ", PLAIT_KERNEL_LAYOUT,
                   ". Pass PLAIT_KERNEL_LAYOUT, and run with a library as new as the header.");
    plait_kernel_handle_t& opened = pointee(handle, "kernel_open", "handle");
    const auto proxy = plait::comm::Proxy::open(*window_of(window, "kernel_open").window);
    OpenProxies& proxies = OpenProxies::all();
    const std::scoped_lock lock(proxies.mutex);
    proxies.by_id.emplace(++proxies.made, proxy);
    opened = proxy->handle();
    opened.id = proxies.made;
  });
}

plait_status_t plait_kernel_error(const plait_kernel_handle_t* handle) {
  return status_of([&] {
    OpenProxies::all().find(pointee(handle, "kernel_error", "handle").id, "kernel_error")->check();
  });
}

plait_status_t plait_kernel_close(plait_kernel_handle_t* handle) {
  return status_of([&] {
    if (const uint64_t id = pointee(handle, "kernel_close", "handle").id; id != 0) {
      const auto proxy = OpenProxies::all().find(id, "kernel_close", true);
      *handle = {};
      proxy->check_unread();
    }
  });
}
