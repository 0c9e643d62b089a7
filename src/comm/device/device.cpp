#include "comm/device/device.h"

#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "base/arithmetic.h"

namespace plait::comm {
namespace {

// Of all devices, since unmapping may wait for them all. It guards their mappings too, and what a
// mapping keeps may own others.
std::recursive_mutex mapping_mutex;
std::atomic<int> held_streams = 0;

}  // namespace

DeviceAdaptor load_device_adaptor(const std::string& choice) {
  const DeviceAdaptor t(PLAIT_DEVICE_ADAPTOR, choice);
  require_entries(
      choice, {PLAIT_ENTRY(t, count), PLAIT_ENTRY(t, open), PLAIT_ENTRY(t, close),
               PLAIT_ENTRY(t, allocate), PLAIT_ENTRY(t, free), PLAIT_ENTRY(t, allocate_pinned),
               PLAIT_ENTRY(t, free_pinned), PLAIT_ENTRY(t, create_stream),
               PLAIT_ENTRY(t, destroy_stream), PLAIT_ENTRY(t, copy), PLAIT_ENTRY(t, create_event),
               PLAIT_ENTRY(t, destroy_event), PLAIT_ENTRY(t, record), PLAIT_ENTRY(t, test)});
  require_all_or_none(choice, {PLAIT_ENTRY(t, hold), PLAIT_ENTRY(t, release)});
  require_all_or_none(choice, {PLAIT_ENTRY(t, can_reduce), PLAIT_ENTRY(t, reduce)});
  require_all_or_none(choice, {PLAIT_ENTRY(t, export_memory), PLAIT_ENTRY(t, import_memory),
                               PLAIT_ENTRY(t, close_import)});
  require_all_or_none(choice, {PLAIT_ENTRY(t, map_host), PLAIT_ENTRY(t, unmap_host)});
  require_all_or_none(choice, {PLAIT_ENTRY(t, load_kernel), PLAIT_ENTRY(t, launch)});
  return t;
}

int count_devices(const DeviceAdaptor& adaptor) {
  int devices = 0;
  succeed<UsageError>(adaptor.head, adaptor.count(adaptor.self, &devices));
  return devices;
}

std::shared_ptr<Device> Device::open(const std::string& choice, int index) {
  static std::mutex mutex;
  static std::map<std::pair<const plait_adaptor_t*, int>, std::weak_ptr<Device>> devices;
  DeviceAdaptor table = load_device_adaptor(choice);
  const std::scoped_lock lock(mutex);
  auto& known = devices[{table.self, index}];
  auto device = known.lock();
  if (!device) {
    device.reset(new Device(std::move(table), index));
    known = device;
  }
  return device;
}

Device::Device(DeviceAdaptor table, int index) : table_(std::move(table)), index_(index) {
  const int devices = count_devices(table_);
  require(0 <= index && index < devices, "device", "There is no ", name(), ": this host has ",
          devices, " of them. Number them from 0.");
  succeed<UsageError>(table_.head, table_.open(table_.self, index, &info_, &handle_));
  info_.model[sizeof info_.model - 1] = info_.pci[sizeof info_.pci - 1] = '\0';
  info_.has_ipc = info_.has_ipc != 0 && table_.export_memory != nullptr;
  info_.has_dmabuf = info_.has_dmabuf != 0 && table_.export_dmabuf != nullptr;
}

Device::~Device() {
  for (const auto& [memory, mapping] : mappings_) {
    table_.unmap_host(handle_, memory);
  }
  table_.close(handle_);
}

template <class Item>
std::shared_ptr<Item> Device::owning(void* item, void (*give_back)(void*, void*)) const {
  return {static_cast<Item*>(item),
          [self = shared_from_this(), give_back](Item* owned) { give_back(self->handle_, owned); }};
}

Device::Memory Device::allocate(size_t bytes) const {
  void* memory = nullptr;
  call(table_.allocate, std::max<size_t>(bytes, 1), &memory);
  return owning<std::byte>(memory, table_.free);
}

Device::Memory Device::allocate_coherent(size_t bytes) const {
  if (table_.allocate_coherent == nullptr) {
    return allocate(bytes);
  }
  void* memory = nullptr;
  call(table_.allocate_coherent, std::max<size_t>(bytes, 1), &memory);
  return owning<std::byte>(memory, table_.free);
}

Device::Memory Device::allocate_pinned(size_t bytes) const {
  void* memory = nullptr;
  call(table_.allocate_pinned, std::max<size_t>(bytes, 1), &memory);
  return owning<std::byte>(memory, table_.free_pinned);
}

std::string Device::export_memory(std::byte* memory, size_t bytes) const {
  std::string exported(PLAIT_IPC_HANDLE_BYTES, '\0');
  call(table_.export_memory, memory, bytes, exported.data());
  return exported;
}

Device::Memory Device::import_memory(std::string exported, size_t bytes) const {
  exported.resize(PLAIT_IPC_HANDLE_BYTES);
  void* memory = nullptr;
  call(table_.import_memory, exported.data(), bytes, &memory);
  return owning<std::byte>(memory, table_.close_import);
}

Device::Memory Device::map_host(Memory memory, size_t bytes) const {
  const size_t page = getpagesize();
  std::byte* const start = memory.get();
  require(can_map_host(), "map", "Kernels on ", name(),
          " cannot reach the host's memory. Use a device whose adaptor has map_host.");
  require(bytes > 0 && reinterpret_cast<uintptr_t>(start) % page == 0, "map", "The ", bytes,
          " bytes at ", static_cast<void*>(start), " do not start a page. Align them to ", page,
          '.');
  bytes = round_up(bytes, page);
  const std::scoped_lock lock(mapping_mutex);
  unmap_unused();
  if (!mappings_.contains(start)) {
    void* address = nullptr;
    call(table_.map_host, start, bytes, &address);
    mappings_.emplace(start, Mapping{std::move(memory), bytes, address, 0});
  }
  Mapping& mapping = mappings_.at(start);
  require(mapping.bytes == bytes, "map", "Cannot map ", bytes, " bytes where ", mapping.bytes,
          " are mapped. Use one size.");
  ++mapping.users;
  return {static_cast<std::byte*>(mapping.address),
          [self = shared_from_this(), &mapping](std::byte*) {
            const std::scoped_lock lock(mapping_mutex);
            --mapping.users;
            self->unmap_unused();
          }};
}

void Device::unmap_unused() const {
  std::vector<Memory> unmapped;
  for (auto next = mappings_.begin(); held_streams == 0 && next != mappings_.end();) {
    const auto each = next++;
    if (each->second.users == 0) {
      table_.unmap_host(handle_, each->first);
      unmapped.push_back(std::move(mappings_.extract(each).mapped().host));
    }
  }
}

Device::Handle Device::create_stream() const {
  void* stream = nullptr;
  call(table_.create_stream, &stream);
  return owning<void>(stream, table_.destroy_stream);
}

Device::Handle Device::create_event() const {
  void* event = nullptr;
  call(table_.create_event, &event);
  return owning<void>(event, table_.destroy_event);
}

bool Device::is_done(const Handle& event) const {
  int done = 0;
  call(table_.test, event.get(), &done);
  return done != 0;
}

void Device::wait(const Handle& event, Duration timeout) const {
  using namespace std::chrono_literals;
  for (const auto start = Clock::now(); !is_done(event);) {
    const auto spent = std::chrono::floor<Duration>(Clock::now() - start);
    if (spent >= timeout) {
      fail<Timeout>("device", "Waited ", in_seconds(timeout), " for ", name(),
                    ". Look for a kernel that hangs there, or raise the timeout.");
    }
    spent < 2ms ? void(sched_yield()) : pause_polling(start);
  }
}

Device::Handle Device::hold(void* stream) const {
  if (!can_hold()) {
    return nullptr;
  }
  void* gate = nullptr;
  const std::scoped_lock lock(mapping_mutex);
  call(table_.hold, stream, &gate);
  ++held_streams;
  // A gate may be null, so the result points elsewhere.
  return {&held_streams, [self = shared_from_this(), gate](void*) {
            self->table_.release(self->handle_, gate);
            --held_streams;
          }};
}

}  // namespace plait::comm
