// OpenCL 1.2. A stream is a cl_command_queue of the device's context. Buffers have no addresses, so
// each gets a range of the host's that can be neither read nor written.
#include <CL/cl.h>
#include <CL/cl_ext.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "adaptors/device/table.h"
#include "base/arithmetic.h"
#include "comm/device/launch.h"
#include "kernel_text.h"

namespace plait::comm {
namespace {

void check(cl_int status, const char* function) {
  if (status != CL_SUCCESS) {
    fail("opencl", function, " failed with error ", status, ", which CL/cl.h names.");
  }
}
#define PLAIT_CL(function, ...) check(function(__VA_ARGS__), #function)

/// For the functions that give their status through their last argument.
template <class Function, class... Arguments>
auto create(const char* name, Function function, Arguments... arguments) {
  cl_int status = CL_SUCCESS;
  const auto made = function(arguments..., &status);
  check(status, name);
  return made;
}
#define PLAIT_CL_CREATE(function, ...) create(#function, function, __VA_ARGS__)

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cl_int (*)(Handle)>;

/// Those of all platforms, in their order.
std::vector<cl_device_id> list_devices() {
  static std::mutex mutex;  // Some platforms start up in the first call, and not safely.
  const std::scoped_lock lock(mutex);
  cl_uint count = 0;
  require(clGetPlatformIDs(0, nullptr, &count) == CL_SUCCESS && count > 0, "opencl",
          "OpenCL has no platform. Install the device's driver, or PoCL for the processor.");
  std::vector<cl_platform_id> platforms(count);
  PLAIT_CL(clGetPlatformIDs, count, platforms.data(), nullptr);
  std::vector<cl_device_id> devices;
  for (const cl_platform_id platform : platforms) {
    if (clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 0, nullptr, &count) == CL_SUCCESS) {
      devices.resize(devices.size() + count);
      PLAIT_CL(clGetDeviceIDs, platform, CL_DEVICE_TYPE_ALL, count, &*(devices.end() - count),
               nullptr);
    }
  }
  return devices;
}

class OpenCl {
 public:
  OpenCl(int index, plait_device_info_t& info) : id_(list_devices().at(index)) {
    std::snprintf(info.model, sizeof info.model, "%.127s",
                  property<std::array<char, 1024>>(CL_DEVICE_NAME).data());
    // Domain, bus, device and function, of cl_khr_pci_bus_info.
    if (const auto at = property<std::array<cl_uint, 4>>(0x410F); at != decltype(at){}) {
      std::snprintf(info.pci, sizeof info.pci, "%04x:%02x:%02x.%x", at[0], at[1] & 0xff,
                    at[2] & 0xff, at[3] & 0xf);
    }
    build_kernel();
  }

  void select() {}

  void allocate(size_t bytes, void** memory) {
    Owned<cl_mem> buffer = create_buffer(CL_MEM_READ_WRITE, bytes);
    *memory = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*memory == MAP_FAILED) {
      fail("opencl", "Cannot reserve addresses for ", bytes, " bytes: ", system_error_text(), '.');
    }
    add(buffers_, *memory, {std::move(buffer), bytes});
  }

  void free(void* memory) { munmap(memory, remove(buffers_, memory).bytes); }

  void allocate_pinned(size_t bytes, void** memory) {
    Owned<cl_mem> buffer = create_buffer(CL_MEM_ALLOC_HOST_PTR, bytes);
    *memory = PLAIT_CL_CREATE(clEnqueueMapBuffer, chores_.get(), buffer.get(), CL_TRUE,
                              CL_MAP_READ | CL_MAP_WRITE, 0, bytes, 0, nullptr, nullptr);
    add(pinned_, *memory, {std::move(buffer), bytes});
  }

  void free_pinned(void* memory) {
    const Buffer buffer = remove(pinned_, memory);
    PLAIT_CL(clEnqueueUnmapMemObject, chores_.get(), buffer.object.get(), memory, 0, nullptr,
             nullptr);
    PLAIT_CL(clFinish, chores_.get());
  }

  void create_stream(void** stream) { *stream = create_queue().release(); }
  void destroy_stream(void* stream) { clReleaseCommandQueue(queue_of(stream)); }

  void copy(void* stream, void* to, const void* from, size_t bytes, plait_direction_t direction) {
    const cl_command_queue queue = queue_of(stream);
    const Place source = direction == PLAIT_TO_DEVICE ? Place() : locate(from, bytes);
    const Place target = direction == PLAIT_TO_HOST ? Place() : locate(to, bytes);
    if (direction == PLAIT_TO_DEVICE) {
      PLAIT_CL(clEnqueueWriteBuffer, queue, target.buffer, CL_FALSE, target.offset, bytes, from, 0,
               nullptr, nullptr);
    } else if (direction == PLAIT_TO_HOST) {
      PLAIT_CL(clEnqueueReadBuffer, queue, source.buffer, CL_FALSE, source.offset, bytes, to, 0,
               nullptr, nullptr);
    } else {
      PLAIT_CL(clEnqueueCopyBuffer, queue, source.buffer, target.buffer, source.offset,
               target.offset, bytes, 0, nullptr, nullptr);
    }
    PLAIT_CL(clFlush, queue);
  }

  // An event of Plait's holds the cl_event that it last recorded.
  void create_event(void** event) { *event = new Owned<cl_event>(nullptr, clReleaseEvent); }
  void destroy_event(void* event) { delete static_cast<Owned<cl_event>*>(event); }

  void record(void* event, void* stream) {
    cl_event marker = nullptr;
    PLAIT_CL(clEnqueueMarkerWithWaitList, queue_of(stream), 0, nullptr, &marker);
    static_cast<Owned<cl_event>*>(event)->reset(marker);
    PLAIT_CL(clFlush, queue_of(stream));
  }

  void test(void* event, int* done) {
    cl_int state = CL_COMPLETE;
    if (const auto& marker = *static_cast<Owned<cl_event>*>(event)) {
      PLAIT_CL(clGetEventInfo, marker.get(), CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof state,
               &state, nullptr);
    }
    check(std::min(state, CL_SUCCESS), "Queued work");
    *done = state == CL_COMPLETE;
  }

  void hold(void* stream, void** gate) {
    cl_event event = PLAIT_CL_CREATE(clCreateUserEvent, context_.get());
    Owned<cl_event> owned(event, clReleaseEvent);
    PLAIT_CL(clEnqueueBarrierWithWaitList, queue_of(stream), 1, &event, nullptr);
    *gate = owned.release();
  }

  void release(void* gate) {
    clSetUserEventStatus(static_cast<cl_event>(gate), CL_COMPLETE);
    clReleaseEvent(static_cast<cl_event>(gate));
  }

  bool can_reduce(plait_type_t type, int reduction) const {
    const auto formula = formula_for(type, reduction);
    if (!formula || formula->format < kBinary16) {
      return formula.has_value();
    }
    if (formula->format == kBinary64) {
      return has_doubles_;
    }
    return has_floats(CL_FP_DENORM | CL_FP_INF_NAN | CL_FP_ROUND_TO_NEAREST) &&
           (reduction != PLAIT_AVERAGE || has_floats(CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT));
  }

  void reduce(void* stream, const plait_reduce_t* work) {
    Launch launch(*work);
    std::array<cl_mem, kBuffers> objects = {};
    for (int i = 0; i < kBuffers; ++i) {
      const Place place = locate(launch.buffers.at(i), launch.bytes_of(i));
      objects.at(i) = place.buffer;
      launch.formula.offsets[i] = place.offset;
    }
    start(queue_of(stream), objects, launch.formula);
  }

  void find_buffer(const void* memory, void** buffer, size_t* offset) {
    const Place place = locate(memory, 1);
    *buffer = place.buffer;
    *offset = place.offset;
  }

 private:
  struct Buffer {
    Owned<cl_mem> object;
    size_t bytes;
  };
  using Buffers = std::map<uintptr_t, Buffer>;
  struct Place {
    cl_mem buffer = nullptr;
    size_t offset = 0;
  };

  /// Zeros if the device does not know it.
  template <class Value>
  Value property(cl_device_info name) const {
    Value value = {};
    clGetDeviceInfo(id_, name, sizeof value, &value, nullptr);
    return value;
  }
  bool has_floats(cl_device_fp_config needs) const { return (floats_ & needs) == needs; }

  Owned<cl_command_queue> create_queue() const {
    return {PLAIT_CL_CREATE(clCreateCommandQueue, context_.get(), id_, 0), clReleaseCommandQueue};
  }
  cl_command_queue queue_of(void* stream) const {
    return stream != nullptr ? static_cast<cl_command_queue>(stream) : default_.get();
  }

  Owned<cl_mem> create_buffer(cl_mem_flags flags, size_t bytes) const {
    const auto most = property<cl_ulong>(CL_DEVICE_MAX_MEM_ALLOC_SIZE);
    require(bytes <= most, "opencl", "Cannot allocate ", bytes,
            " bytes: a buffer of this device holds at most ", most, ". Use several.");
    return {PLAIT_CL_CREATE(clCreateBuffer, context_.get(), flags, bytes, nullptr),
            clReleaseMemObject};
  }

  void add(Buffers& buffers, const void* memory, Buffer buffer) {
    const std::scoped_lock lock(mutex_);
    buffers.emplace(reinterpret_cast<uintptr_t>(memory), std::move(buffer));
  }

  Buffer remove(Buffers& buffers, const void* memory) {
    const std::scoped_lock lock(mutex_);
    Buffer buffer = std::move(buffers.at(reinterpret_cast<uintptr_t>(memory)));
    buffers.erase(reinterpret_cast<uintptr_t>(memory));
    return buffer;
  }

  Place locate(const void* memory, size_t bytes) {
    const auto address = reinterpret_cast<uintptr_t>(memory);
    const std::scoped_lock lock(mutex_);
    if (const auto next = buffers_.upper_bound(address); next != buffers_.begin()) {
      const auto& [start, buffer] = *std::prev(next);
      if (bytes <= buffer.bytes && address - start <= buffer.bytes - bytes) {
        return {buffer.object.get(), address - start};
      }
    }
    fail<UsageError>("opencl", "The ", bytes, " bytes at ", memory,
                     " are not within one buffer of this device. Allocate them through Plait.");
  }

  // Some platforms finish compiling at the first launch, which must not come while a stream is
  // held.
  void build_kernel() {
    const char* text = kKernelText;
    const Owned<cl_program> program(
        PLAIT_CL_CREATE(clCreateProgramWithSource, context_.get(), 1, &text, nullptr),
        clReleaseProgram);
    const char* const options = has_floats(CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT)
                                    ? "-cl-std=CL1.2 -cl-fp32-correctly-rounded-divide-sqrt"
                                    : "-cl-std=CL1.2";
    if (clBuildProgram(program.get(), 1, &id_, options, nullptr, nullptr) != CL_SUCCESS) {
      std::string log(1 << 16, '\0');
      clGetProgramBuildInfo(program.get(), id_, CL_PROGRAM_BUILD_LOG, log.size(), log.data(),
                            nullptr);
      fail("opencl", "The device cannot compile Plait's kernel, which needs OpenCL 1.2 and 64-bit ",
           "integers. ", log.c_str());
    }
    kernel_.reset(PLAIT_CL_CREATE(clCreateKernel, program.get(), kKernelName));
    PLAIT_CL(clGetKernelWorkGroupInfo, kernel_.get(), id_, CL_KERNEL_WORK_GROUP_SIZE, sizeof group_,
             &group_, nullptr);
    group_ = is_processor_ ? 1 : std::min<size_t>(group_, 256);
    start(chores_.get(), {}, {});
    PLAIT_CL(clFinish, chores_.get());
  }

  // A processor's few threads each take a long run. PoCL compiles anew for another size of group,
  // and for more than 65535 threads.
  void start(cl_command_queue queue, const std::array<cl_mem, kBuffers>& objects, Formula formula) {
    const size_t count = std::max<size_t>(formula.count, 1);
    formula.run = is_processor_ ? std::max<size_t>(ceil_div(count, 256), 4096) : 1;
    const size_t threads = round_up(ceil_div(count, formula.run), group_);
    const std::scoped_lock lock(mutex_);
    for (int i = 0; i < kBuffers; ++i) {
      PLAIT_CL(clSetKernelArg, kernel_.get(), i, sizeof(cl_mem),
               static_cast<const void*>(&objects.at(i)));
    }
    PLAIT_CL(clSetKernelArg, kernel_.get(), kBuffers, sizeof formula, &formula);
    PLAIT_CL(clEnqueueNDRangeKernel, queue, kernel_.get(), 1, nullptr, &threads, &group_, 0,
             nullptr, nullptr);
    PLAIT_CL(clFlush, queue);
  }

  const cl_device_id id_;
  const bool is_processor_ = (property<cl_device_type>(CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU) != 0;
  const bool has_doubles_ = property<cl_device_fp_config>(CL_DEVICE_DOUBLE_FP_CONFIG) != 0;
  const cl_device_fp_config floats_ = property<cl_device_fp_config>(CL_DEVICE_SINGLE_FP_CONFIG);
  const Owned<cl_context> context_{
      PLAIT_CL_CREATE(clCreateContext, nullptr, 1, &id_, nullptr, nullptr), clReleaseContext};
  const Owned<cl_command_queue> default_ = create_queue();
  const Owned<cl_command_queue> chores_ = create_queue();  // Nobody can hold this one.
  Owned<cl_kernel> kernel_{nullptr, clReleaseKernel};
  size_t group_ = 1;
  std::mutex mutex_;  // For the kernel's arguments, and these two.
  Buffers buffers_;
  Buffers pinned_;
};

constexpr plait_device_adaptor_t kOpenCl = [] {
  plait_device_adaptor_t table = table_for<OpenCl>("opencl");
  table.count = [](const plait_adaptor_t*, int* devices) {
    return guarded([&] { *devices = static_cast<int>(list_devices().size()); });
  };
  table.open = [](const plait_adaptor_t*, int index, plait_device_info_t* info, void** device) {
    return guarded([&] { *device = new OpenCl(index, *info); });
  };
  table.find_buffer = EntryFor<&OpenCl::find_buffer>::call;
  return table;
}();

}  // namespace
}  // namespace plait::comm

const plait_adaptor_t* plait_adaptor_entry(plait_adaptor_kind_t kind, const char* /*name*/) {
  return kind == PLAIT_DEVICE_ADAPTOR ? &plait::comm::kOpenCl.head : nullptr;
}
