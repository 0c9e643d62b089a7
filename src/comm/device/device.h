#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>

#include "comm/bootstrap.h"
#include "comm/device/turns.h"
#include "comm/plugins/entries.h"
#include "comm/plugins/registry.h"
#include "plait/device_adaptor.h"

namespace plait::comm {

using DeviceAdaptor = Adaptor<plait_device_adaptor_t>;

/// Throws a UsageError unless `choice`, a name or a path, has a whole table.
DeviceAdaptor load_device_adaptor(const std::string& choice);
int count_devices(const DeviceAdaptor& adaptor);

/// One open device. What it hands out keeps it open, and is given back by letting go of it.
class Device : public std::enable_shared_from_this<Device> {
 public:
  using Memory = std::shared_ptr<std::byte>;
  using Handle = std::shared_ptr<void>;

  /// The same object for as long as anyone holds it. Throws a UsageError if there is no such
  /// device.
  static std::shared_ptr<Device> open(const std::string& choice, int index);
  ~Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  const DeviceAdaptor& table() const { return table_; }
  void* handle() const { return handle_; }
  int index() const { return index_; }
  const plait_device_info_t& info() const { return info_; }
  /// "cuda:0"
  std::string name() const { return concat(table_.head.name, ':', index_); }

  /// Calls an entry on this device, and throws its failure.
  template <class... Parameters, class... Arguments>
  void call(plait_failure_t (*entry)(void*, Parameters...), Arguments... arguments) const {
    succeed(table_.head, entry(handle_, arguments...));
  }

  Memory allocate(size_t bytes) const;
  /// Memory in which a running kernel sees what others write.
  Memory allocate_coherent(size_t bytes) const;
  Memory allocate_pinned(size_t bytes) const;
  /// These two need `info().has_ipc`.
  std::string export_memory(std::byte* memory, size_t bytes) const;
  Memory import_memory(std::string exported, size_t bytes) const;
  bool can_map_host() const { return table_.map_host != nullptr; }
  /// Where kernels find the host's `memory`, which starts a page. It may be mapped again, at the
  /// same size. Unmapping is put off while a stream is held, and `memory` is kept until then.
  Memory map_host(Memory memory, size_t bytes) const;

  Handle create_stream() const;
  Handle create_event() const;
  void record(const Handle& event, void* stream) const { call(table_.record, event.get(), stream); }
  bool is_done(const Handle& event) const;
  /// Throws a Timeout.
  void wait(const Handle& event, Duration timeout) const;
  bool can_hold() const { return table_.hold != nullptr && info_.shuns_holds == 0; }
  /// Holds `stream` until the result is let go of. Null if the adaptor cannot.
  Handle hold(void* stream) const;

  /// Of the calls that a library of its memory may serve, in all groups. Such a library hangs
  /// unless every rank launches them in one order.
  Turns& library_turns() const { return *library_turns_; }

 private:
  struct Mapping {
    Memory host;
    size_t bytes;
    void* address;
    int users;
  };

  Device(DeviceAdaptor table, int index);
  template <class Item>
  std::shared_ptr<Item> owning(void* item, void (*give_back)(void*, void*)) const;
  void unmap_unused() const;

  const DeviceAdaptor table_;
  const int index_;
  plait_device_info_t info_ = {};
  void* handle_ = nullptr;
  mutable std::map<std::byte*, Mapping> mappings_;
  const std::shared_ptr<Turns> library_turns_ = std::make_shared<Turns>();
};

}  // namespace plait::comm
