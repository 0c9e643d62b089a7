// Makes a network's table out of two classes, whose members throw their failures.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "comm/plugins/entries.h"
#include "plait/network_adaptor.h"

namespace plait::comm {

inline std::string_view view_of(plait_bytes_t bytes) {
  return {static_cast<const char*>(bytes.data), bytes.size};
}
inline plait_bytes_t bytes_in(std::string_view text) { return {text.data(), text.size()}; }

/// Between an address or a key and its bytes.
template <class Record>
std::string_view pack(const Record& record) {
  return {reinterpret_cast<const char*>(&record), sizeof record};
}
template <class Record>
Record unpack(std::string_view bytes) {
  Record record{};
  if (bytes.copy(reinterpret_cast<char*>(&record), sizeof record) != sizeof record) {
    fail("connect", "The peer's address is too short. Give every rank the same build of Plait.");
  }
  return record;
}

[[noreturn]] inline void fail_as_closed() { fail("network", ""); }

template <class Port, class Link>
constexpr plait_network_adaptor_t network_table(const char* name) {
  plait_network_adaptor_t table{};
  table.head = head_of<plait_network_adaptor_t>(name);
  table.open = [](const plait_adaptor_t* self, const char* interface, const char* ip, void** port) {
    return guarded([&] { *port = new Port(self->name, interface, ip); });
  };
  table.close = [](void* port) { delete static_cast<Port*>(port); };
  table.open_link = [](void* port, int is_for_memory, plait_bytes_t* address, void** link) {
    return guarded([&] {
      auto made = std::make_unique<Link>(*static_cast<Port*>(port), is_for_memory != 0);
      *address = bytes_in(made->address());
      *link = made.release();
    });
  };
  table.connect = [](void* link, plait_bytes_t address, int connection, plait_link_info_t* info) {
    return guarded(
        [&] { *info = static_cast<Link*>(link)->connect(view_of(address), connection); });
  };
  table.close_link = [](void* link) { delete static_cast<Link*>(link); };
  table.send = [](void* link, plait_bytes_t packet, int* taken) {
    return guarded([&] { *taken = static_cast<Link*>(link)->send(view_of(packet)); });
  };
  table.receive = [](void* link, plait_bytes_t* packet) {
    return guarded([&] { *packet = bytes_in(static_cast<Link*>(link)->receive()); });
  };
  table.watch = [](void* link, plait_watch_t* watch) {
    *watch = static_cast<const Link*>(link)->watch();
  };
  return table;
}

template <class Port, class Link, class Registration>
constexpr plait_network_adaptor_t network_table_with_memory(const char* name) {
  plait_network_adaptor_t table = network_table<Port, Link>(name);
  table.register_memory = [](void* port, const plait_memory_t* memory, plait_bytes_t* key,
                             void** registration) {
    return guarded([&] {
      auto made = std::make_unique<Registration>(*static_cast<Port*>(port), *memory);
      *key = bytes_in(made->key());
      *registration = made.release();
    });
  };
  table.deregister_memory = [](void* /*port*/, void* registration) {
    delete static_cast<Registration*>(registration);
  };
  table.read = [](void* link, const plait_read_t* read) {
    return guarded([&] {
      static_cast<Link*>(link)->read(*read, *static_cast<Registration*>(read->registration));
    });
  };
  table.test = [](void* link, int* finished) {
    return guarded([&] { *finished = static_cast<Link*>(link)->test(); });
  };
  return table;
}

}  // namespace plait::comm
