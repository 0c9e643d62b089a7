#include "adaptors/device/accelerator.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstring>
#include <future>

#include "base/arithmetic.h"
#include "comm/plugins/entries.h"

namespace plait::comm {
namespace {

constexpr unsigned kWithoutTiming = 2;
constexpr int kDmaBufHandle = 1;

// Of all devices, since freeing host memory waits for them all.
std::mutex holding;
int closed_gates = 0;

}  // namespace

Accelerator::Accelerator(const Vendor& vendor, int index)
    : vendor_(vendor), index_(index), runtime_(vendor.runtime, vendor.product) {}

Accelerator::~Accelerator() {
  if (!debts_.empty()) {
    guarded([&] {
      Accelerator::select();
      settle_debts();
    });
  }
}

int Accelerator::count() {
  int devices = 0;
  const int status = runtime_.result_of("GetDeviceCount", &devices);
  if (const auto failure = guarded([&] { runtime_.check("GetDeviceCount", status); })) {
    fail<UsageError>("device", failure, " Check that this host has the device and its driver.");
  }
  return devices;
}

void Accelerator::open(plait_device_info_t& info) {
  select();
  if (!vendor_.driver.prefix.empty()) {
    guarded([&] {  // Each use of the driver has a way without it.
      driver_.emplace(vendor_.driver, runtime_, "DeviceGet");
      driver_->call("DeviceGet", &ordinal_, index_);
      driver_->call("DeviceGetName", +info.model, int{sizeof info.model}, ordinal_);
    });
  }
  if (runtime_.has("DeviceGetPCIBusId") &&
      runtime_.result_of("DeviceGetPCIBusId", +info.pci, int{sizeof info.pci}, index_) == 0) {
    std::ranges::transform(info.pci, info.pci, [](char digit) { return std::tolower(digit); });
  }
  info.has_ipc = vendor_.ipc_flags[0] && runtime_.has("IpcGetMemHandle");
  info.has_dmabuf = can_export_dmabuf();
  load_kernels();
  learn_not_ready();
  runtime_.forget_error();
}

void Accelerator::select() { runtime_.call("SetDevice", index_); }

void Accelerator::allocate(size_t bytes, void** memory) {
  give_back({}, nullptr);
  runtime_.call("Malloc", memory, bytes);
}

void Accelerator::allocate_pinned(size_t bytes, void** memory) {
  give_back({}, nullptr);
  vendor_.takes_flags ? runtime_.call("HostAlloc", memory, bytes, 0U)
                      : runtime_.call("MallocHost", memory, bytes);
}

void Accelerator::create_stream(void** stream) {
  vendor_.takes_flags ? runtime_.call("StreamCreateWithFlags", stream, kNonBlocking)
                      : runtime_.call("StreamCreate", stream);
}

void Accelerator::copy(void* stream, void* to, const void* from, size_t bytes,
                       plait_direction_t direction) {
  runtime_.call("MemcpyAsync", to, from, bytes, kind_of(direction), stream);
}

void Accelerator::create_event(void** event) {
  vendor_.takes_flags ? runtime_.call("EventCreateWithFlags", event, kWithoutTiming)
                      : runtime_.call("EventCreate", event);
}

void Accelerator::test(void* event, int* done) {
  const int status = runtime_.result_of("EventQuery", event);
  *done = status == 0;
  status == not_ready_ ? runtime_.forget_error() : runtime_.check("EventQuery", status);
}

void Accelerator::hold(void* stream, void** gate) {
  const std::scoped_lock lock(holding);
  *gate = close_gate(stream);
  ++closed_gates;
}

void Accelerator::release(void* gate) {
  const std::scoped_lock lock(holding);
  open_gate(gate);
  --closed_gates;
}

void* Accelerator::close_gate(void* stream) {
  auto gate = std::make_unique<std::promise<void>>();
  auto opened = std::make_unique<std::future<void>>(gate->get_future());
  void (*const wait)(void*) = [](void* future) {
    std::unique_ptr<std::future<void>>(static_cast<std::future<void>*>(future))->wait();
  };
  runtime_.call("LaunchHostFunc", stream, wait, opened.get());
  std::ignore = opened.release();
  return gate.release();
}

void Accelerator::open_gate(void* gate) {
  std::unique_ptr<std::promise<void>>(static_cast<std::promise<void>*>(gate))->set_value();
}

void Accelerator::reduce(void* /*stream*/, const plait_reduce_t* /*work*/) {
  fail<UsageError>("reduce", "Plait has no kernel for this device. Ask can_reduce first.");
}

void Accelerator::export_memory(void* memory, size_t /*bytes*/, char* handle) {
  runtime_.call("IpcGetMemHandle", handle, memory);
}

// A handle goes by value, and so through memory, where a longer one does no harm.
void Accelerator::import_memory(const char* handle, size_t /*bytes*/, void** memory) {
  std::array<char, PLAIT_IPC_HANDLE_BYTES> value;
  std::memcpy(value.data(), handle, value.size());
  int status = runtime_.result_of("IpcOpenMemHandle", memory, value, *vendor_.ipc_flags[0]);
  if (status != 0 && vendor_.ipc_flags[1]) {
    runtime_.forget_error();
    status = runtime_.result_of("IpcOpenMemHandle", memory, value, *vendor_.ipc_flags[1]);
  }
  runtime_.check("IpcOpenMemHandle", status);
}

// In whole pages, from the start of the allocation, as not every runtime can begin within one.
void Accelerator::export_dmabuf(void* memory, size_t bytes, int* descriptor, uint64_t* offset) {
  require(driver_.has_value(), "export", "This device has no DMA-BUF. Ask has_dmabuf first.");
  uintptr_t start = 0;
  size_t size = 0;
  driver_->call("MemGetAddressRange", &start, &size, memory);
  const size_t page = getpagesize();
  start -= start % page;
  *offset = reinterpret_cast<uintptr_t>(memory) - start;
  driver_->call("MemGetHandleForAddressRange", descriptor, start, round_up(*offset + bytes, page),
                kDmaBufHandle, 0ULL);
}

void Accelerator::map_host(void* memory, size_t bytes, void** address) {
  runtime_.call("HostRegister", memory, bytes, kMapped);
  const int status = runtime_.result_of("HostGetDevicePointer", address, memory, 0U);
  if (status != 0) {
    runtime_.result_of("HostUnregister", memory);
  }
  runtime_.check("HostGetDevicePointer", status);
}

void Accelerator::give_back(std::string_view function, void* memory) {
  const std::scoped_lock lock(holding);
  if (memory != nullptr) {
    debts_.emplace_back(function, memory);
  }
  if (closed_gates == 0) {
    settle_debts();
  }
}

void Accelerator::settle_debts() {
  for (const auto& [function, memory] : std::exchange(debts_, {})) {
    runtime_.call(function, memory);
  }
}

std::shared_ptr<void> Accelerator::scoped(void (Accelerator::*create)(void**),
                                          std::string_view destroy) {
  void* item = nullptr;
  (this->*create)(&item);
  return {item, [this, destroy](void* made) { guarded([&] { runtime_.call(destroy, made); }); }};
}

// The status of an event that is not done differs by vendor and release, so ask about one.
void Accelerator::learn_not_ready() {
  const auto stream = scoped(&Accelerator::create_stream, "StreamDestroy");
  const auto event = scoped(&Accelerator::create_event, "EventDestroy");
  void* gate = nullptr;
  hold(stream.get(), &gate);
  const std::shared_ptr<void> held(gate, [this](void* closed) { release(closed); });
  record(event.get(), stream.get());
  not_ready_ = runtime_.result_of("EventQuery", event.get());
  require(not_ready_ != 0, "device", "A stream of ", vendor_.product,
          " went on although it was held. Use a later release of it.");
}

// That depends on the device and the kernel's module as well as on the runtime, so try it.
bool Accelerator::can_export_dmabuf() {
  if (!driver_ || !driver_->has("MemGetHandleForAddressRange")) {
    return false;
  }
  constexpr size_t kBytes = size_t{2} << 20;
  void* memory = nullptr;
  allocate(kBytes, &memory);
  int descriptor = -1;
  uint64_t offset = 0;
  const bool can = guarded([&] { export_dmabuf(memory, kBytes, &descriptor, &offset); }) == nullptr;
  if (can) {
    close(descriptor);
  }
  free(memory);
  return can;
}

}  // namespace plait::comm
