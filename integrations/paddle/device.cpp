// The entry point, and the devices: each is this host's memory.
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "paddle/common/enforce.h"
#include "plugin.h"

namespace plait::paddle_plugin {
namespace {

// Paddle's launcher wants one for each rank of a host.
constexpr size_t kDevices = 64;
constexpr size_t kAlignment = 64;

std::atomic<int> current_device = 0;

C_Status allocate(C_Device /*device*/, void** memory, size_t bytes) {
  return posix_memalign(memory, kAlignment, bytes) == 0 ? C_SUCCESS : C_FAILED;
}

C_Status deallocate(C_Device /*device*/, void* memory, size_t /*bytes*/) {
  std::free(memory);
  return C_SUCCESS;
}

C_Status copy(C_Device /*device*/, void* to, const void* from, size_t bytes) {
  if (bytes > 0) {
    std::memmove(to, from, bytes);
  }
  return C_SUCCESS;
}

C_Status copy_in_order(C_Device device, C_Stream stream, void* to, const void* from, size_t bytes) {
  finish(stream);
  return copy(device, to, from, bytes);
}

}  // namespace

void fail(const std::string& reason) {
  throw common::enforce::EnforceNotMet(common::ErrorSummary(common::ErrorCode::UNAVAILABLE, reason),
                                       "Plait", 0);
}

void check(plait_status_t status) {
  if (status != PLAIT_SUCCESS) {
    fail(plait_last_error());
  }
}

void add_device(C_DeviceInterface& table) {
  table.get_device_count = [](size_t* count) { return *count = kDevices, C_SUCCESS; };
  table.get_device_list = [](size_t* ids) { return std::iota(ids, ids + kDevices, 0), C_SUCCESS; };
  table.set_device = [](C_Device device) { return current_device = device->id, C_SUCCESS; };
  table.get_device = [](C_Device device) { return device->id = current_device, C_SUCCESS; };
  table.device_memory_allocate = table.host_memory_allocate = allocate;
  table.device_memory_deallocate = table.host_memory_deallocate = deallocate;
  table.device_memory_set = [](C_Device, void* memory, unsigned char value, size_t bytes) {
    return std::memset(memory, value, bytes), C_SUCCESS;
  };
  table.device_min_chunk_size = [](C_Device, size_t* bytes) {
    return *bytes = kAlignment, C_SUCCESS;
  };
  table.device_memory_stats = [](C_Device, size_t* total, size_t* available) {
    *total = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    *available = sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
    return C_SUCCESS;
  };
  table.memory_copy_h2d = table.memory_copy_d2h = table.memory_copy_d2d = copy;
  table.async_memory_copy_h2d = table.async_memory_copy_d2h = copy_in_order;
  table.async_memory_copy_d2d = copy_in_order;
}

}  // namespace plait::paddle_plugin

void InitPlugin(CustomRuntimeParams* params) {
  using namespace plait::paddle_plugin;
  if (params->size != sizeof(*params) || params->interface->size != sizeof(C_DeviceInterface)) {
    fail(
        "[paddle] The plugin was built for another Paddle. Start the program with `plait paddle`.");
  }
  params->version = {PADDLE_CUSTOM_RUNTIME_MAJOR_VERSION, PADDLE_CUSTOM_RUNTIME_MINOR_VERSION,
                     PADDLE_CUSTOM_RUNTIME_PATCH_VERSION};
  params->device_type = params->sub_device_type = const_cast<char*>(kDeviceType);
  add_device(*params->interface);
  add_streams(*params->interface);
  add_collectives(*params->interface);
  register_kernels();
  mend_executor();
  keep_views();
}
