#include "comm/net/socket.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <cerrno>
#include <utility>

namespace plait::comm {
namespace {

using namespace std::chrono_literals;

Descriptor open_socket(sa_family_t family) {
  Descriptor descriptor(
      [&] { return socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (!descriptor && errno != EAFNOSUPPORT) {
    fail_system_call("open a socket");
  }
  return descriptor;
}

Endpoint ask_endpoint(const auto& ask, const Descriptor& socket) {
  sockaddr_storage system{};
  socklen_t length = sizeof system;
  if (ask(socket.number(), reinterpret_cast<sockaddr*>(&system), &length) != 0) {
    fail_system_call("read a socket's address");
  }
  return Endpoint::from(system);
}

Socket::Moved outcome_of_transfer(ssize_t result) {
  if (result >= 0) {
    return {.bytes = static_cast<size_t>(result)};
  }
  return errno == EAGAIN || errno == EINTR ? Socket::Moved{}
                                           : Socket::Moved{.has_ended = true, .error = errno};
}

}  // namespace

Socket::Socket(Descriptor descriptor) : descriptor_(std::move(descriptor)) {
  if (descriptor_) {
    set_option(IPPROTO_TCP, TCP_NODELAY, 1);
  }
}

Socket Socket::listen(const Address& address) {
  Socket socket(open_socket(address.family));
  const int number = socket.descriptor_.number();
  const sockaddr_storage system = Endpoint{address}.to_system();
  if (!socket || bind(number, reinterpret_cast<const sockaddr*>(&system), sizeof system) != 0 ||
      ::listen(number, SOMAXCONN) != 0) {
    return {};
  }
  return socket;
}

Socket Socket::connect(const Endpoint& endpoint, Clock::time_point deadline,
                       const std::optional<Address>& source) {
  Socket socket(open_socket(endpoint.address.family));
  const int number = socket.descriptor_.number();
  const sockaddr_storage system = endpoint.to_system();
  const sockaddr_storage own = Endpoint{source.value_or(Address{})}.to_system();
  if (!socket ||
      (source && bind(number, reinterpret_cast<const sockaddr*>(&own), sizeof own) != 0) ||
      (::connect(number, reinterpret_cast<const sockaddr*>(&system), sizeof system) != 0 &&
       errno != EINPROGRESS)) {
    return {};
  }
  int error = ETIMEDOUT;
  if (poll_until(socket.watch(POLLOUT), deadline)) {
    socklen_t length = sizeof error;
    getsockopt(number, SOL_SOCKET, SO_ERROR, &error, &length);
  }
  errno = error;
  return error == 0 ? std::move(socket) : Socket();
}

Socket Socket::copy_of(int descriptor) {
  Socket socket(Descriptor([&] { return fcntl(descriptor, F_DUPFD_CLOEXEC, 0); }));
  if (!socket) {
    fail_system_call("copy a socket");
  }
  return socket;
}

Socket Socket::accept() const {
  const int listener = descriptor_.number();
  return Socket(Descriptor(
      [&] { return accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); }));
}

Endpoint Socket::endpoint() const { return ask_endpoint(getsockname, descriptor_); }
Endpoint Socket::peer() const { return ask_endpoint(getpeername, descriptor_); }

Socket::Moved Socket::send(std::span<const iovec> pieces) const {
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(pieces.data());
  message.msg_iovlen = pieces.size();
  return outcome_of_transfer(sendmsg(descriptor_.number(), &message, MSG_NOSIGNAL));
}

Socket::Moved Socket::send(std::string_view bytes) const {
  return outcome_of_transfer(
      ::send(descriptor_.number(), bytes.data(), bytes.size(), MSG_NOSIGNAL));
}

Socket::Moved Socket::receive(void* memory, size_t bytes) const {
  const ssize_t result = recv(descriptor_.number(), memory, bytes, 0);
  return result == 0 ? Moved{.has_ended = true} : outcome_of_transfer(result);
}

void Socket::shut_down(int directions) const { shutdown(descriptor_.number(), directions); }

bool Socket::has_data_in_flight() const {
  int bytes = 0;  // The end of the stream counts as one.
  return ioctl(descriptor_.number(), SIOCOUTQ, &bytes) == 0 && bytes > 1;
}

void Socket::limit_unsent(int bytes) const { set_option(IPPROTO_TCP, TCP_NOTSENT_LOWAT, bytes); }

void Socket::keep_alive(Duration timeout) const {
  const auto limit = std::clamp(std::chrono::ceil<std::chrono::seconds>(timeout), 3s, 120s);
  const int interval = std::max<int>(1, static_cast<int>(limit.count() / 6));
  set_option(SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(IPPROTO_TCP, TCP_KEEPIDLE, interval);
  set_option(IPPROTO_TCP, TCP_KEEPINTVL, interval);
  // This also covers data that is never acknowledged, during which no probes are sent.
  set_option(IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(Duration(limit).count()));
}

// The default is often BBR, which spaces packets out by a timer. Reno is open to every user.
void Socket::send_unpaced() const {
  constexpr std::string_view kReno = "reno";
  setsockopt(descriptor_.number(), IPPROTO_TCP, TCP_CONGESTION, kReno.data(), kReno.size());
}

void Socket::set_option(int level, int name, int value) const {
  setsockopt(descriptor_.number(), level, name, &value, sizeof value);
}

}  // namespace plait::comm
