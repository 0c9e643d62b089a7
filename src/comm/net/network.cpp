#include "comm/net/network.h"

#include <algorithm>

#include "comm/net/interfaces.h"
#include "comm/plugins/network_table.h"

namespace plait::comm {
namespace {

constexpr size_t kShortestLongestPacket = 512;

}  // namespace

NetworkAdaptor load_network_adaptor(const std::string& choice) {
  NetworkAdaptor table(PLAIT_NETWORK_ADAPTOR, choice);
  require_entries(
      choice, {PLAIT_ENTRY(table, open), PLAIT_ENTRY(table, close), PLAIT_ENTRY(table, open_link),
               PLAIT_ENTRY(table, connect), PLAIT_ENTRY(table, close_link),
               PLAIT_ENTRY(table, send), PLAIT_ENTRY(table, receive), PLAIT_ENTRY(table, watch)});
  require_all_or_none(choice,
                      {PLAIT_ENTRY(table, register_memory), PLAIT_ENTRY(table, deregister_memory),
                       PLAIT_ENTRY(table, read), PLAIT_ENTRY(table, test)});
  return table;
}

Network::~Network() {
  for (const auto& [address, port] : ports_) {
    table_.close(port);
  }
}

size_t Network::port_at(const Address& address) {
  const size_t index =
      std::ranges::find(ports_, address, &std::pair<Address, void*>::first) - ports_.begin();
  if (index == ports_.size()) {
    const auto all = list_interfaces();
    const auto own = std::ranges::find(all, address, &Interface::address);
    if (own == all.end()) {
      fail("connect", "No interface has the address ", address, " any more. Check the network.");
    }
    void* port = nullptr;
    succeed<UsageError>(
        table_.head, table_.open(table_.self, own->name.c_str(), concat(address).c_str(), &port));
    ports_.emplace_back(address, port);
  }
  return index;
}

NetworkLink::NetworkLink(const Network& network, size_t port, bool is_for_memory)
    : table_(network.table()),
      port_(port),
      is_for_memory_(is_for_memory),
      link_(nullptr, table_.close_link) {
  plait_bytes_t address = {};
  void* link = nullptr;
  succeed(table_.head, table_.open_link(network.port(port), is_for_memory, &address, &link));
  link_.reset(link);
  require(address.size <= PLAIT_MOST_ADDRESS_BYTES, "connect", "The ", table_.head.name,
          " adaptor gave an address of ", address.size, " bytes. The most is ",
          PLAIT_MOST_ADDRESS_BYTES, '.');
  greeting_ = concat(static_cast<char>(port), view_of(address));
}

void NetworkLink::connect(std::string_view greeting, const Socket& connection) {
  peers_port_ = unpack<uint8_t>(greeting);
  succeed(table_.head, table_.connect(link_.get(), bytes_in(greeting.substr(1)),
                                      connection.watch(0).fd, &info_));
  require(is_for_memory_ || info_.longest_packet >= kShortestLongestPacket, "connect", "The ",
          table_.head.name, " adaptor's longest packet has ", info_.longest_packet,
          " bytes. It must carry at least ", kShortestLongestPacket, '.');
}

// After a failure, packets count as lost.
bool NetworkLink::send(std::string_view packet) {
  int taken = 0;
  return failure_ || !note(table_.send(link_.get(), bytes_in(packet), &taken)) || taken != 0;
}

std::optional<std::string_view> NetworkLink::receive() {
  plait_bytes_t packet = {};
  if (failure_ || !note(table_.receive(link_.get(), &packet)) || packet.data == nullptr) {
    return std::nullopt;
  }
  return view_of(packet);
}

pollfd NetworkLink::watch() const {
  if (failure_) {
    return {-1, 0, POLLERR};
  }
  plait_watch_t watch = {};
  table_.watch(link_.get(), &watch);
  return {watch.descriptor, static_cast<short>(POLLIN | (watch.wants_room != 0 ? POLLOUT : 0)),
          static_cast<short>(watch.is_ready != 0 ? POLLIN : 0)};
}

void NetworkLink::read(const plait_read_t& read) {
  if (!failure_) {
    note(table_.read(link_.get(), &read));
  }
}

size_t NetworkLink::test() {
  int finished = 0;
  return failure_ || !note(table_.test(link_.get(), &finished)) ? 0 : std::max(0, finished);
}

bool NetworkLink::note(plait_failure_t failure) {
  if (failure != nullptr) [[unlikely]] {
    failure_ = failure;
  }
  return failure == nullptr;
}

}  // namespace plait::comm
