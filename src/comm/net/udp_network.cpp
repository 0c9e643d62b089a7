#include <netinet/in.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "comm/net/descriptor.h"
#include "comm/net/socket.h"
#include "comm/net/socket_networks.h"
#include "comm/net/wire.h"
#include "comm/plugins/network_table.h"

namespace plait::comm {
namespace {

constexpr int kLongestDatagram = 9000;
constexpr int kDatagramHeaders = 48;  // IPv6 and UDP.
constexpr int kMostTries = 8;
constexpr int kWantedBuffer = 4 << 20;

// A datagram starts with its receiver's cookie, which only the admitted peer was told.
struct Greeting {
  uint64_t cookie = 0;
  uint64_t port = 0;
};

struct UdpPort {
  UdpPort(const char* /*name*/, const char* /*interface*/, const char* ip)
      : address(Address::parse(ip).value()) {}

  Address address;
};

class UdpLink {
 public:
  UdpLink(const UdpPort& port, bool /*is_for_memory*/)
      : socket_([&] {
          return ::socket(port.address.family, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        }) {
    sockaddr_storage system = Endpoint{port.address}.to_system();
    socklen_t length = sizeof system;
    auto* const name = reinterpret_cast<sockaddr*>(&system);
    if (!socket_ || bind(socket_.number(), name, length) != 0 ||
        getsockname(socket_.number(), name, &length) != 0) {
      fail_system_call("open a UDP socket");
    }
    setsockopt(socket_.number(), SOL_SOCKET, SO_RCVBUF, &kWantedBuffer, sizeof kWantedBuffer);
    std::memcpy(&own_.cookie, Token::random().bytes.data(), sizeof own_.cookie);
    own_.port = Endpoint::from(system).port;
  }

  std::string_view address() const { return pack(own_); }

  plait_link_info_t connect(std::string_view address, int connection) {
    peers_ = unpack<Greeting>(address);
    const Endpoint peer = {Socket::copy_of(connection).peer().address,
                           static_cast<uint16_t>(peers_.port)};
    const sockaddr_storage system = peer.to_system();
    const bool is_four = peer.address.family == AF_INET;
    int mtu = 0;
    socklen_t length = sizeof mtu;
    const int number = socket_.number();
    if (::connect(number, reinterpret_cast<const sockaddr*>(&system), sizeof system) != 0 ||
        getsockopt(number, is_four ? int{IPPROTO_IP} : int{IPPROTO_IPV6},
                   is_four ? IP_MTU : IPV6_MTU, &mtu, &length) != 0) {
      fail_system_call("address a UDP socket");
    }
    return {std::clamp(mtu, 576, kLongestDatagram) - kDatagramHeaders - sizeof own_.cookie, 0};
  }

  // Any other error counts as a loss, since the link may come back.
  bool send(std::string_view packet) {
    std::array<iovec, 2> pieces = {{{&peers_.cookie, sizeof peers_.cookie},
                                    {const_cast<char*>(packet.data()), packet.size()}}};
    msghdr message{};
    message.msg_iov = pieces.data();
    message.msg_iovlen = pieces.size();
    is_full_ = sendmsg(socket_.number(), &message, 0) < 0 && errno == EAGAIN;
    return !is_full_;
  }

  std::string_view receive() {
    is_full_ = false;  // The sender tries again after this.
    // The error that an earlier send met comes ahead of any datagram.
    for (int tries = 0; tries < kMostTries; ++tries) {
      const ssize_t bytes = recv(socket_.number(), datagram_.data(), datagram_.size(), 0);
      if (bytes < 0 && errno == EAGAIN) {
        break;
      }
      if (std::cmp_greater_equal(bytes, sizeof own_.cookie) &&
          std::memcmp(datagram_.data(), &own_.cookie, sizeof own_.cookie) == 0) {
        return std::string_view(datagram_.data(), bytes).substr(sizeof own_.cookie);
      }
    }
    return {};
  }

  plait_watch_t watch() const { return {socket_.number(), is_full_, 0}; }

 private:
  Descriptor socket_;
  Greeting own_;
  Greeting peers_;
  bool is_full_ = false;
  std::array<char, kLongestDatagram> datagram_ = {};
};

}  // namespace

const plait_adaptor_t* udp_adaptor() {
  static constexpr auto kTable = network_table<UdpPort, UdpLink>("udp");
  return &kTable.head;
}

}  // namespace plait::comm
