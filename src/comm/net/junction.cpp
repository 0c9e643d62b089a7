#include "comm/net/junction.h"

#include <utility>

#include "comm/net/descriptor.h"
#include "comm/plugins/network_table.h"

namespace plait::comm {
namespace {

// Greetings on a link's connection, each after its length. Not a byte beyond them is read, since
// the adaptor may go on to use the connection.
class Parley {
 public:
  Parley(const Socket& socket, std::string peer, Clock::time_point deadline)
      : socket_(socket), peer_(std::move(peer)), deadline_(deadline) {}

  void say(const std::string& greeting) const {
    const std::string whole = concat(pack(static_cast<uint32_t>(greeting.size())), greeting);
    for (size_t said = 0; said < whole.size();) {
      await(POLLOUT);
      said += count(socket_.send(std::string_view(whole).substr(said)));
    }
  }

  std::string hear() const {
    const auto length = unpack<uint32_t>(hear(sizeof(uint32_t)));
    if (length > PLAIT_MOST_ADDRESS_BYTES + 1) {
      fail("connect", "The address from ", peer_, " makes no sense. Give every rank the same ",
           "build of Plait.");
    }
    return hear(length);
  }

 private:
  std::string hear(size_t length) const {
    std::string bytes(length, '\0');
    for (size_t heard = 0; heard < length;) {
      await(POLLIN);
      heard += count(socket_.receive(&bytes[heard], length - heard));
    }
    return bytes;
  }

  void await(short event) const {
    count({.has_ended = !poll_until(socket_.watch(event), deadline_)});
  }

  size_t count(const Pipe::Moved& moved) const {
    if (moved.has_ended) {
      fail<PeerLost>("connect", "Lost ", peer_,
                     " before it gave its address. Look at that rank's output.");
    }
    return moved.bytes;
  }

  const Socket& socket_;
  std::string peer_;
  Clock::time_point deadline_;
};

}  // namespace

// So that no rank waits for another's turn, each says all its greetings before it hears any.
std::map<int, std::vector<Junction>> connect_junctions(Rendezvous& rendezvous,
                                                       const std::vector<int>& peers,
                                                       const Wiring& wiring, Network& network) {
  auto links = connect_links(rendezvous, peers, wiring);
  std::map<int, std::vector<Junction>> junctions;
  const auto step = [&](const char* topic, const auto& action) {
    rendezvous.step(topic, [&] {
      const auto deadline = deadline_after(own_share_of(rendezvous.timeout()));
      for (const int peer : peers) {
        junctions[peer].resize(links[peer].size());
        for (size_t index = 0; index < links[peer].size(); ++index) {
          Link& link = links[peer][index];
          action(link, Parley(link.front(), rendezvous.group().name(peer), deadline),
                 junctions[peer][index]);
        }
      }
      return "";
    });
  };
  step("ports", [&](Link& link, const Parley& parley, Junction& junction) {
    const size_t port = network.port_at(link.front().endpoint().address);
    junction.packets = std::make_unique<NetworkLink>(network, port, false);
    parley.say(junction.packets->greeting());
    if (network.can_read()) {
      junction.memory = std::make_unique<NetworkLink>(network, port, true);
      parley.say(junction.memory->greeting());
    }
  });
  step("junctions", [&](Link& link, const Parley& parley, Junction& junction) {
    const std::string greeting = parley.hear();
    const std::string for_memory = junction.memory ? parley.hear() : "";
    junction.packets->connect(greeting, link.front());
    if (junction.memory) {
      junction.memory->connect(for_memory, link.front());
    }
    link.front() = {};
    junction.lifeline = std::move(link.back());
    junction.lifeline.keep_alive(rendezvous.timeout());
  });
  return junctions;
}

}  // namespace plait::comm
