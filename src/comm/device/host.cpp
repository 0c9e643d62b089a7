#include "comm/device/host.h"

#include <array>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "base/arithmetic.h"
#include "comm/net/segment.h"
#include "comm/numbering.h"
#include "comm/plugins/entries.h"
#include "comm/process.h"
#include "comm/reduce.h"

namespace plait::comm {
namespace {

class HostMemory {
 public:
  static HostMemory& of(void* device) { return *static_cast<HostMemory*>(device); }

  void* add(Segment segment) {
    const std::scoped_lock lock(mutex_);
    return segments_.emplace(segment.data(), std::move(segment)).first->first;
  }
  void remove(void* memory) {
    const std::scoped_lock lock(mutex_);
    segments_.erase(memory);
  }
  std::string address_of(void* memory) {
    const std::scoped_lock lock(mutex_);
    return segments_.at(memory).address();
  }

 private:
  std::mutex mutex_;
  std::map<void*, Segment> segments_;
};

plait_failure_t allocate_on_host(void* device, size_t bytes, void** memory) {
  return guarded([&] { *memory = HostMemory::of(device).add(Segment::create(bytes, bytes)); });
}

void free_on_host(void* device, void* memory) { HostMemory::of(device).remove(memory); }

plait_failure_t create_nothing(void* device, void** handle) {
  *handle = device;
  return nullptr;
}

const Reducer* host_reducer(plait_type_t type_number, int reduction_number) {
  const auto type = type_numbered(type_number);
  const auto reduction = reduction_numbered(reduction_number);
  const Reducer* reducer = type && reduction ? &reducer_for(*type, *reduction) : nullptr;
  return reducer != nullptr && reducer->reduce != nullptr ? reducer : nullptr;
}

plait_failure_t reduce_on_host(void* /*device*/, void* /*stream*/, const plait_reduce_t* work) {
  const Reducer* const reducer = host_reducer(work->type, work->reduction);
  if (reducer == nullptr) {
    return "There is no such reduction.";
  }
  std::array<Source, PLAIT_MOST_SOURCES> sources;
  for (int i = 0; i < work->source_count; ++i) {
    sources.at(i) = {static_cast<const std::byte*>(work->sources[i]),
                     (work->wide_sources >> i & 1) != 0, (work->scaled >> i & 1) != 0};
  }
  const Target target{static_cast<std::byte*>(work->target), work->is_target_wide != 0};
  reducer->reduce({std::span(sources).first(work->source_count), std::span(&target, 1), work->count,
                   work->factor, work->divisor});
  return nullptr;
}

constexpr plait_device_adaptor_t kHost = {
    .head = head_of<plait_device_adaptor_t>("host"),
    .count = [](const plait_adaptor_t*, int* devices) { return guarded([&] { *devices = 1; }); },
    .open =
        [](const plait_adaptor_t*, int, plait_device_info_t* info, void** device) {
          return guarded([&] {
            processor_name().copy(info->model, sizeof info->model - 1);
            info->has_ipc = 1;
            *device = new HostMemory;
          });
        },
    .close = [](void* device) { delete &HostMemory::of(device); },
    .allocate = allocate_on_host,
    .free = free_on_host,
    .allocate_pinned = [](void*, size_t bytes, void** memory) -> plait_failure_t {
      *memory = std::aligned_alloc(64, round_up(bytes, size_t{64}));
      return *memory == nullptr ? "There is not enough memory." : nullptr;
    },
    .free_pinned = [](void*, void* memory) { std::free(memory); },
    .create_stream = create_nothing,
    .destroy_stream = [](void*, void*) {},
    .copy = [](void*, void*, void* to, const void* from, size_t bytes,
               plait_direction_t) { return guarded([&] { std::memcpy(to, from, bytes); }); },
    .create_event = create_nothing,
    .destroy_event = [](void*, void*) {},
    .record = [](void*, void*, void*) -> plait_failure_t { return nullptr; },
    .test = [](void*, void*, int* done) { return guarded([&] { *done = 1; }); },
    .hold = nullptr,
    .release = nullptr,
    .can_reduce = [](void*, plait_type_t type, int reduction) -> int {
      return host_reducer(type, reduction) != nullptr;
    },
    .reduce = reduce_on_host,
    .export_memory =
        [](void* device, void* memory, size_t, char* handle) {
          return guarded([&] {
            const std::string address = HostMemory::of(device).address_of(memory);
            handle[address.copy(handle, PLAIT_IPC_HANDLE_BYTES - 1)] = '\0';
          });
        },
    .import_memory =
        [](void* device, const char* handle, size_t bytes, void** memory) {
          return guarded([&] {
            Segment segment = Segment::open(handle, bytes);
            segment.close_file();
            *memory = HostMemory::of(device).add(std::move(segment));
          });
        },
    .close_import = free_on_host,
    .export_dmabuf = nullptr,
    .find_buffer = nullptr,
    .map_host = [](void*, void* memory, size_t,
                   void** address) { return guarded([&] { *address = memory; }); },
    .unmap_host = [](void*, void*) {},
    .load_kernel = nullptr,
    .launch = nullptr,
    .allocate_coherent = nullptr};

}  // namespace

const plait_adaptor_t* host_adaptor() { return &kHost.head; }

}  // namespace plait::comm
