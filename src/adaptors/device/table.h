// Makes a device adaptor's table from a class whose methods have the entries' names, and throw.
#pragma once

#include "comm/plugins/entries.h"
#include "plait/device_adaptor.h"

namespace plait::comm {

template <auto kMethod>
struct EntryFor;

template <class Self, class... Parameters, void (Self::*kMethod)(Parameters...)>
struct EntryFor<kMethod> {
  static plait_failure_t call(void* device, Parameters... arguments) {
    return guarded([&] {
      static_cast<Self*>(device)->select();
      (static_cast<Self*>(device)->*kMethod)(arguments...);
    });
  }
  /// For an entry that cannot fail. If the device is broken, the next one that can says so.
  static void call_quietly(void* device, Parameters... arguments) { call(device, arguments...); }
};

/// All but `count`, `open` and the entries that share memory.
template <class Self>
constexpr plait_device_adaptor_t table_for(const char* name) {
  plait_device_adaptor_t table = {};
  table.head = head_of<plait_device_adaptor_t>(name);
  table.close = [](void* device) { delete static_cast<Self*>(device); };
  table.allocate = EntryFor<&Self::allocate>::call;
  table.free = EntryFor<&Self::free>::call_quietly;
  table.allocate_pinned = EntryFor<&Self::allocate_pinned>::call;
  table.free_pinned = EntryFor<&Self::free_pinned>::call_quietly;
  table.create_stream = EntryFor<&Self::create_stream>::call;
  table.destroy_stream = EntryFor<&Self::destroy_stream>::call_quietly;
  table.copy = EntryFor<&Self::copy>::call;
  table.create_event = EntryFor<&Self::create_event>::call;
  table.destroy_event = EntryFor<&Self::destroy_event>::call_quietly;
  table.record = EntryFor<&Self::record>::call;
  table.test = EntryFor<&Self::test>::call;
  table.hold = EntryFor<&Self::hold>::call;
  table.release = [](void* device, void* gate) { static_cast<Self*>(device)->release(gate); };
  table.can_reduce = [](void* device, plait_type_t type, int reduction) -> int {
    return static_cast<Self*>(device)->can_reduce(type, reduction);
  };
  table.reduce = EntryFor<&Self::reduce>::call;
  return table;
}

}  // namespace plait::comm
