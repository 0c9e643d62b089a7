#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "adaptors/device/vendor_library.h"
#include "plait/device_adaptor.h"

namespace plait::comm {

class Accelerator;

/// How a vendor's runtime differs from CUDA's.
struct Vendor {
  const char* name;
  std::string_view product;
  std::unique_ptr<Accelerator> (*make)(const Vendor&, int index);
  LibraryNames runtime;
  /// What has the functions of CUDA's driver, and of NVRTC.
  LibraryNames driver = {};
  LibraryNames compiler = {};
  /// Whether streams, events and pinned memory are created with flags.
  bool takes_flags = true;
  bool can_hold = true;
  bool can_map_host = true;
  /// The flags to try in turn for opening another process's memory. None if it cannot.
  std::array<std::optional<unsigned>, 2> ipc_flags = {};
};

/// A device of a runtime that is shaped like CUDA's. Its methods are the entries of the table.
class Accelerator {
 public:
  Accelerator(const Vendor& vendor, int index);
  virtual ~Accelerator();
  Accelerator(const Accelerator&) = delete;
  Accelerator& operator=(const Accelerator&) = delete;

  int count();
  virtual void open(plait_device_info_t& info);
  virtual void select();

  virtual void allocate(size_t bytes, void** memory);
  void free(void* memory) { give_back("Free", memory); }
  void allocate_pinned(size_t bytes, void** memory);
  void free_pinned(void* memory) { give_back("FreeHost", memory); }

  virtual void create_stream(void** stream);
  void destroy_stream(void* stream) { runtime_.call("StreamDestroy", stream); }
  virtual void copy(void* stream, void* to, const void* from, size_t bytes,
                    plait_direction_t direction);

  virtual void create_event(void** event);
  void destroy_event(void* event) { runtime_.call("EventDestroy", event); }
  void record(void* event, void* stream) { runtime_.call("EventRecord", event, stream); }
  virtual void test(void* event, int* done);

  void hold(void* stream, void** gate);
  void release(void* gate);

  virtual bool can_reduce(plait_type_t /*type*/, int /*reduction*/) const { return false; }
  virtual void reduce(void* stream, const plait_reduce_t* work);

  void export_memory(void* memory, size_t bytes, char* handle);
  virtual void import_memory(const char* handle, size_t bytes, void** memory);
  void close_import(void* memory) { give_back("IpcCloseMemHandle", memory); }
  void export_dmabuf(void* memory, size_t bytes, int* descriptor, uint64_t* offset);

  void map_host(void* memory, size_t bytes, void** address);
  void unmap_host(void* memory) { runtime_.call("HostUnregister", memory); }

 protected:
  static constexpr unsigned kNonBlocking = 1;
  static constexpr unsigned kMapped = 2;

  /// The number that CUDA gives a direction.
  static int kind_of(plait_direction_t direction) { return direction + 1; }

  /// As the device opens, before any stream is held.
  virtual void load_kernels() {}
  /// By a host function that waits.
  virtual void* close_gate(void* stream);
  virtual void open_gate(void* gate);

  /// Runtimes wait for every stream before they free memory, so that is put off while one is held.
  /// A null `memory` only catches up.
  void give_back(std::string_view function, void* memory);
  void settle_debts();
  /// What `create` makes, until the function `destroy` gets it.
  std::shared_ptr<void> scoped(void (Accelerator::*create)(void**), std::string_view destroy);

  const Vendor& vendor_;
  const int index_;
  const VendorLibrary runtime_;
  std::optional<VendorLibrary> driver_;  ///< Some imitations of CUDA have none.
  int ordinal_ = index_;                 ///< The driver's number for this device.

 private:
  void learn_not_ready();
  bool can_export_dmabuf();

  int not_ready_ = 0;
  std::vector<std::pair<std::string_view, void*>> debts_;
};

}  // namespace plait::comm
