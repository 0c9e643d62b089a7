// The vendors whose runtimes Plait loads, and the plugin's tables for them.
#include <cstring>

#include "adaptors/device/accelerator.h"
#include "adaptors/device/gpu.h"
#include "adaptors/device/table.h"

namespace plait::comm {
namespace {

class Cambricon final : public Accelerator {
 public:
  using Accelerator::Accelerator;

  void copy(void* stream, void* to, const void* from, size_t bytes,
            plait_direction_t direction) override {
    const int way = direction == PLAIT_TO_DEVICE ? 0 : direction == PLAIT_TO_HOST ? 2 : 1;
    runtime_.call("MemcpyAsync_V2", to, from, bytes, stream, way);
  }

  void import_memory(const char* handle, size_t /*bytes*/, void** memory) override {
    uintptr_t value = 0;
    std::memcpy(&value, handle, sizeof value);
    runtime_.call("MapMemHandle", memory, value, *vendor_.ipc_flags[0]);
  }
};

class Ascend final : public Accelerator {
 public:
  Ascend(const Vendor& vendor, int index) : Accelerator(vendor, index) {
    constexpr int kStartedAlready = 100002;
    const int status = runtime_.result_of("Init", nullptr);
    runtime_.check("Init", status == kStartedAlready ? 0 : status);
  }

  // Setting the device counts its users, so that is done once.
  void open(plait_device_info_t& info) override {
    Accelerator::select();
    runtime_.call("rtGetCurrentContext", &context_);
    if (const auto* const model = runtime_.result_of<const char*>("rtGetSocName")) {
      std::string_view(model).copy(info.model, sizeof info.model - 1);
    }
  }
  void select() override { runtime_.call("rtSetCurrentContext", context_); }

  void allocate(size_t bytes, void** memory) override {
    constexpr int kHugePagesFirst = 0;
    runtime_.call("rtMalloc", memory, bytes, kHugePagesFirst);
  }

  void copy(void* stream, void* to, const void* from, size_t bytes,
            plait_direction_t direction) override {
    runtime_.call("rtMemcpyAsync", to, bytes, from, bytes, kind_of(direction), stream);
  }

  // Only this kind can be recorded again without being reset.
  void create_event(void** event) override {
    constexpr uint32_t kFollowsProgress = 2;
    runtime_.call("rtCreateEventExWithFlag", event, kFollowsProgress);
  }
  void test(void* event, int* done) override { runtime_.call("rtQueryEventStatus", event, done); }

 private:
  void* context_ = nullptr;
};

template <class Kind>
std::unique_ptr<Accelerator> make(const Vendor& vendor, int index) {
  return std::make_unique<Kind>(vendor, index);
}

constexpr auto kVendors = std::to_array<Vendor>({
    {.name = "cuda",
     .product = "the CUDA runtime",
     .make = make<Cuda>,
     .runtime = {"libcudart", "cuda", {".so", ".so.13", ".so.12", ".so.11.0"}},
     .driver = {"libcuda",
                "cu",
                {".so.1"},
                {{{"GetErrorString", ""},
                  {"MemGetAddressRange", "MemGetAddressRange_v2"},
                  {"StreamWaitValue64", "StreamWaitValue64_v2"}}}},
     .compiler = {"libnvrtc",
                  "nvrtc",
                  {".so", ".so.13", ".so.12", ".so.11.2"},
                  {{{"GetCode", "GetCUBIN"}, {"GetCodeSize", "GetCUBINSize"}}}},
     .ipc_flags = {1}},
    {.name = "hip",
     .product = "ROCm",
     .make = make<Hip>,
     .runtime = {"libamdhip64",
                 "hip",
                 {".so", ".so.7", ".so.6", ".so.5"},
                 {{{"HostAlloc", "HostMalloc"}, {"FreeHost", "HostFree"}}}},
     .driver = {.prefix = "hip", .renamed = {{{"LaunchKernel", "ModuleLaunchKernel"}}}},
     .compiler = {"libhiprtc", "hiprtc", {".so", ".so.7", ".so.6", ".so.5"}},
     .ipc_flags = {1, 0}},  // Old releases demand 0.
    {.name = "musa",
     .product = "Moore Threads' MUSA toolkit",
     .make = make<Accelerator>,
     .runtime = {"libmusart", "musa"},
     .ipc_flags = {1}},
    {.name = "maca",
     .product = "MetaX's MACA toolkit",
     .make = make<Accelerator>,
     .runtime = {.stem = "libmcruntime",
                 .prefix = "mc",
                 .renamed = {{{"HostAlloc", "MallocHost"}}}},
     .driver = {.prefix = "mc"},
     .ipc_flags = {0}},
    {.name = "tops",
     .product = "Enflame's TopsRider",
     .make = make<Accelerator>,
     .runtime = {.stem = "libtopsrt",
                 .prefix = "tops",
                 .renamed = {{{"HostAlloc", "HostMalloc"}, {"FreeHost", "HostFree"}}}},
     .ipc_flags = {0}},
    {.name = "tx",
     .product = "TsingMicro's runtime",
     .make = make<Accelerator>,
     .runtime = {"libhpgr", "tx"},
     .takes_flags = false,
     .can_map_host = false},
    {.name = "cnrt",
     .product = "Cambricon's Neuware",
     .make = make<Cambricon>,
     .runtime = {.stem = "libcnrt",
                 .prefix = "cnrt",
                 .renamed = {{{"GetErrorString", "GetErrorStr"},
                              {"MallocHost", "HostMalloc"},
                              {"StreamCreate", "QueueCreate"},
                              {"StreamDestroy", "QueueDestroy"},
                              {"EventCreate", "NotifierCreate"},
                              {"EventDestroy", "NotifierDestroy"},
                              {"EventRecord", "PlaceNotifier"},
                              {"EventQuery", "QueryNotifier"},
                              {"LaunchHostFunc", "InvokeHostFunc"},
                              {"IpcGetMemHandle", "AcquireMemHandle"},
                              {"IpcCloseMemHandle", "UnMapMemHandle"}}}},
     .takes_flags = false,
     .can_map_host = false,
     .ipc_flags = {0}},
    {.name = "ascend",
     .product = "Huawei's CANN",
     .make = make<Ascend>,
     .runtime = {.stem = "libascendcl",
                 .prefix = "acl",
                 .renamed = {{{"GetDeviceCount", "rtGetDeviceCount"},
                              {"SetDevice", "rtSetDevice"},
                              {"Free", "rtFree"},
                              {"MallocHost", "rtMallocHost"},
                              {"FreeHost", "rtFreeHost"},
                              {"StreamCreate", "rtCreateStream"},
                              {"StreamDestroy", "rtDestroyStream"},
                              {"EventDestroy", "rtDestroyEvent"},
                              {"EventRecord", "rtRecordEvent"}}}},
     .takes_flags = false,
     .can_hold = false,
     .can_map_host = false},
});

const Vendor& vendor_of(const plait_adaptor_t* table) {
  return *std::ranges::find(kVendors, std::string_view(table->name), &Vendor::name);
}

constexpr plait_device_adaptor_t table_of(const Vendor& vendor) {
  plait_device_adaptor_t table = table_for<Accelerator>(vendor.name);
  table.count = [](const plait_adaptor_t* self, int* devices) {
    return guarded([&] { *devices = vendor_of(self).make(vendor_of(self), 0)->count(); });
  };
  table.open = [](const plait_adaptor_t* self, int index, plait_device_info_t* info,
                  void** device) {
    return guarded([&] {
      std::unique_ptr<Accelerator> made = vendor_of(self).make(vendor_of(self), index);
      made->open(*info);
      *device = made.release();
    });
  };
  if (!vendor.can_hold) {
    table.hold = nullptr;
    table.release = nullptr;
  }
  if (vendor.can_map_host) {
    table.map_host = EntryFor<&Accelerator::map_host>::call;
    table.unmap_host = EntryFor<&Accelerator::unmap_host>::call_quietly;
  }
  if (!vendor.compiler.stem.empty()) {
    table.load_kernel = EntryFor<&Gpu::load_kernel>::call;
    table.launch = EntryFor<&Gpu::launch>::call;
  }
  if (std::string_view(vendor.name) == "hip") {
    table.allocate_coherent = EntryFor<&Hip::allocate_coherent>::call;
  }
  table.export_memory = EntryFor<&Accelerator::export_memory>::call;
  table.import_memory = EntryFor<&Accelerator::import_memory>::call;
  table.close_import = EntryFor<&Accelerator::close_import>::call_quietly;
  table.export_dmabuf = EntryFor<&Accelerator::export_dmabuf>::call;
  return table;
}

constexpr auto kTables = [] {
  std::array<plait_device_adaptor_t, kVendors.size()> tables = {};
  std::ranges::transform(kVendors, tables.begin(), table_of);
  return tables;
}();

}  // namespace
}  // namespace plait::comm

const plait_adaptor_t* plait_adaptor_entry(plait_adaptor_kind_t kind, const char* name) {
  for (const plait_device_adaptor_t& table : plait::comm::kTables) {
    if (kind == PLAIT_DEVICE_ADAPTOR && std::strcmp(table.head.name, name) == 0) {
      return &table.head;
    }
  }
  return nullptr;
}
