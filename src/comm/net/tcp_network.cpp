#include <utility>

#include "comm/net/rail.h"
#include "comm/net/socket_networks.h"
#include "comm/net/stream.h"
#include "comm/plugins/network_table.h"

namespace plait::comm {
namespace {

struct TcpPort {
  TcpPort(const char* /*name*/, const char* /*interface*/, const char* /*ip*/) {}
};

// Frames on the very connection that Plait made.
class TcpLink {
 public:
  TcpLink(TcpPort& /*port*/, bool /*is_for_memory*/) {}

  static std::string_view address() { return {}; }

  plait_link_info_t connect(std::string_view /*address*/, int connection) {
    Socket socket = Socket::copy_of(connection);
    // What waits in the kernel cannot take another rail, and acknowledgements queue behind it.
    socket.limit_unsent(2 * kLongestPacket);
    stream_.emplace(std::move(socket), kLongestPacket, "a peer");
    return {.longest_packet = kLongestPacket, .is_reliable = 1};
  }

  bool send(std::string_view packet) {
    stream_->flush();
    const bool has_room = stream_->backlog() == 0;
    if (has_room) {
      stream_->post(packet);
    }
    return has_room;
  }

  std::string_view receive() {
    stream_->flush();
    if (std::exchange(holds_packet_, false)) {
      stream_->release();
    }
    const Message message = stream_->peek();
    if (!message && stream_->has_ended()) {
      fail_as_closed();
    }
    holds_packet_ = static_cast<bool>(message);
    return message ? payload_of(message) : std::string_view();
  }

  plait_watch_t watch() const {
    return {stream_->watch(true).fd, stream_->backlog() > 0, stream_->has_ended()};
  }

 private:
  std::optional<Stream> stream_;
  bool holds_packet_ = false;
};

}  // namespace

const plait_adaptor_t* tcp_adaptor() {
  static constexpr auto kTable = network_table<TcpPort, TcpLink>("tcp");
  return &kTable.head;
}

}  // namespace plait::comm
