#include "comm/device/device.h"

#include <sched.h>

#include <map>
#include <mutex>
#include <utility>

namespace plait::comm {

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

Device::~Device() { table_.close(handle_); }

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
  call(table_.hold, stream, &gate);
  return std::make_shared<Handle>(owning<void>(gate, table_.release));  // A gate may be null.
}

}  // namespace plait::comm
