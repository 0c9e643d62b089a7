// The caller's side of a network adaptor's table.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "comm/net/rail.h"
#include "comm/net/socket.h"
#include "comm/plugins/registry.h"
#include "plait/network_adaptor.h"

namespace plait::comm {

using NetworkAdaptor = Adaptor<plait_network_adaptor_t>;

/// Throws a UsageError unless `choice`, a name or a path, has a whole table.
NetworkAdaptor load_network_adaptor(const std::string& choice);

/// One rank's ports on one network. It must outlive their links.
class Network {
 public:
  explicit Network(const std::string& choice) : table_(load_network_adaptor(choice)) {}
  ~Network();
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  const NetworkAdaptor& table() const { return table_; }
  bool can_read() const { return table_.read != nullptr; }

  /// The index of the port with this address of the host's, which is opened if it is new.
  size_t port_at(const Address& address);
  size_t ports() const { return ports_.size(); }
  void* port(size_t index) const { return ports_[index].second; }

  /// For all use of the ports and their links, once they are connected.
  std::mutex mutex;

 private:
  const NetworkAdaptor table_;
  std::vector<std::pair<Address, void*>> ports_;
};

class NetworkLink final : public Rail {
 public:
  NetworkLink(const Network& network, size_t port, bool is_for_memory);

  /// What the other end's `connect` needs.
  const std::string& greeting() const { return greeting_; }
  void connect(std::string_view greeting, const Socket& connection);
  /// The indices of the ports at this end and at the other.
  size_t port() const { return port_; }
  size_t peers_port() const { return peers_port_; }

  size_t longest_packet() const override { return std::min(info_.longest_packet, kLongestPacket); }
  bool is_reliable() const override { return info_.is_reliable != 0; }
  bool send(std::string_view packet) override;
  std::optional<std::string_view> receive() override;
  std::optional<std::string> failure() const override { return failure_; }
  pollfd watch() const override;

  /// For a link that is for memory. `test` counts the reads that have finished since the last.
  void read(const plait_read_t& read);
  size_t test();

 private:
  bool note(plait_failure_t failure);

  const NetworkAdaptor& table_;
  const size_t port_;
  const bool is_for_memory_;
  size_t peers_port_ = 0;
  std::unique_ptr<void, void (*)(void*)> link_;
  std::string greeting_;
  plait_link_info_t info_ = {};
  std::optional<std::string> failure_;
};

}  // namespace plait::comm
