// The devices of the C API.
#include "plait/device.h"

#include <algorithm>

#include "comm/api/boundary.h"

using namespace plait::comm;
using namespace plait::comm::api;
using plait::require;

namespace {

constexpr Duration kLongestCopy = std::chrono::minutes(10);

const Device& device_of(plait_device_t device, std::string_view operation) {
  return *pointee(device, operation, "device").device;
}

}  // namespace

plait_status_t plait_device_count(const char* adaptor, int* count) {
  return status_of([&] {
    pointee(count, "device_count", "count") =
        count_devices(load_device_adaptor(&pointee(adaptor, "device_count", "adaptor")));
  });
}

plait_status_t plait_device_open(plait_device_t* device, const char* adaptor, int index) {
  return status_of([&] {
    plait_device_t& result = cleared(device, "device_open", "device");
    result = new plait_device{Device::open(&pointee(adaptor, "device_open", "adaptor"), index)};
  });
}

plait_status_t plait_device_close(plait_device_t device) {
  return status_of([&] { delete device; });
}

plait_status_t plait_device_alloc(plait_device_t device, size_t bytes, void** memory) {
  return status_of([&] {
    void*& result = cleared(memory, "device_alloc", "memory");
    const Device& own = device_of(device, "device_alloc");
    own.call(own.table().allocate, std::max<size_t>(bytes, 1), &result);
  });
}

plait_status_t plait_device_free(plait_device_t device, void* memory) {
  return status_of([&] {
    const Device& own = device_of(device, "device_free");
    if (memory != nullptr) {
      own.table().free(own.handle(), memory);
    }
  });
}

plait_status_t plait_device_copy(plait_device_t device, void* to, const void* from, size_t bytes,
                                 plait_direction_t direction) {
  return status_of([&] {
    constexpr std::string_view kOperation = "device_copy";
    auto& [own, mutex, staging] = pointee(device, kOperation, "device");
    require(direction >= PLAIT_TO_DEVICE && direction <= PLAIT_WITHIN_DEVICE, kOperation,
            "There is no direction ", direction, ". Use a constant such as PLAIT_TO_DEVICE.");
    if (bytes > 0 && (to == nullptr || from == nullptr)) {
      refuse_null(kOperation, to == nullptr ? "to" : "from");
    }
    const std::scoped_lock lock(mutex);
    if (!staging) {
      staging.emplace(own, kLongestCopy);
    }
    try {
      staging->copy(
          {.data = static_cast<const std::byte*>(from), .on_device = direction != PLAIT_TO_DEVICE},
          {.data = static_cast<std::byte*>(to), .on_device = direction != PLAIT_TO_HOST}, bytes);
      staging->finish();
    } catch (...) {
      staging->abandon();
      throw;
    }
  });
}

plait_status_t plait_device_table(plait_device_t device, const plait_device_adaptor_t** table,
                                  void** handle) {
  return status_of([&] {
    const Device& own = device_of(device, "device_table");
    pointee(table, "device_table", "table") = &own.table();
    pointee(handle, "device_table", "handle") = own.handle();
  });
}

plait_status_t plait_comm_set_stream(plait_comm_t comm, void* stream) {
  return status_of([&] {
    plait_comm& own = pointee(comm, "comm_set_stream", "comm");
    require(own.has_device, "comm_set_stream",
            "The communicator has no device. Make it with plait_comm_init_on.");
    own.stream = stream;
  });
}

plait_status_t plait_comm_counter(plait_comm_t comm, plait_counter_t counter, uint64_t* value) {
  return status_of([&] {
    const Communicator& communicator = communicator_of(comm, "comm_counter");
    require(counter == PLAIT_STAGED_BYTES || counter == PLAIT_LIBRARY_CALLS, "comm_counter",
            "There is no counter ", counter, ". Use a constant such as PLAIT_STAGED_BYTES.");
    pointee(value, "comm_counter", "value") =
        counter == PLAIT_STAGED_BYTES ? communicator.staged_bytes() : communicator.library_calls();
  });
}
