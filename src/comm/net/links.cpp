#include "comm/net/links.h"

#include <algorithm>
#include <exception>
#include <map>
#include <optional>
#include <sstream>
#include <thread>
#include <utility>

#include "base/error.h"
#include "comm/net/descriptor.h"
#include "comm/net/handshake.h"

namespace plait::comm {
namespace {

constexpr size_t kSpareDescriptors = 8;
constexpr std::array kChannels = {Channel::kCollective, Channel::kPointToPoint, Channel::kControl};

using Links = std::vector<std::vector<Link>>;

// Each rank of a pair dials the other, so each notices at once if the other has died.
bool dials(int from, int to, Channel channel) {
  return channel == Channel::kControl ? from > to : from < to;
}

// What a rank publishes. Rank 0's token is the group's.
struct Listing {
  Token token;
  std::vector<OfferedEndpoint> offers = {};

  std::string text() const {
    std::string text = concat(kProtocolVersion, ' ', token.text());
    for (const auto& [endpoint, is_bridge] : offers) {
      text += concat(' ', endpoint.address, ' ', endpoint.port, ' ', is_bridge);
    }
    return text;
  }

  static Listing parse(const std::string& text, const std::string& author) {
    const auto check = [&](bool holds) {
      if (!holds) {
        fail("connect", "Cannot read where ", author, " listens. Run the same version of Plait on ",
             "every rank, and give this job a store of its own.");
      }
    };
    std::istringstream words(text);
    uint16_t version = 0;
    std::string digits;
    words >> version >> digits;
    const auto token = Token::parse(digits);
    check(version == kProtocolVersion && token);
    Listing listing{*token};
    for (std::string address, port; words >> address;) {
      bool is_bridge = false;
      words >> port >> is_bridge;
      const auto endpoint = Endpoint::parse(address, port);
      check(words && endpoint && listing.offers.size() < kMostOffers);
      listing.offers.push_back({*endpoint, is_bridge});
    }
    return listing;
  }
};

// Admits peers in a thread, so that no rank's dialling waits for another's. The thread fills only
// the sockets that this rank does not dial.
class Porter {
 public:
  Porter(Doorway doorway, const Token& token, int rank, Links& links)
      : thread_([=, this, &links, doorway = std::move(doorway)]() mutable {
          try {
            serve(std::move(doorway), token, rank, links);
          } catch (const std::exception&) {
            failure_ = std::current_exception();
          }
        }) {}
  ~Porter() { stop(); }

  // Closes the doorway, and throws what made it close earlier.
  void finish() {
    stop();
    if (failure_) {
      std::rethrow_exception(failure_);
    }
  }

 private:
  void stop() {
    if (thread_.joinable()) {
      stop_.ring();
      thread_.join();
    }
  }

  void serve(Doorway doorway, const Token& token, int rank, Links& links) const {
    const auto is_expected = [&](const Hello& hello) {
      const int from = static_cast<int>(hello.from);
      return std::cmp_equal(hello.to, rank) && hello.channel != Channel::kStore &&
             hello.from < links.size() && hello.rail < links[from].size() &&
             dials(from, rank, hello.channel);
    };
    for (;;) {
      std::vector<pollfd> descriptors = {stop_.watch()};
      doorway.watch(descriptors);
      poll_until(descriptors, kNever);
      if (descriptors.front().revents != 0) {
        return;
      }
      for (auto& [hello, socket] : doorway.admit(token, is_expected)) {
        links[hello.from][hello.rail][static_cast<size_t>(hello.channel)] = std::move(socket);
      }
    }
  }

  Wakeup stop_;
  std::exception_ptr failure_;
  std::thread thread_;
};

Scope scope_of(const std::vector<Process>& processes) {
  const auto is_here = [&](const Process& other) { return other.shares_host_with(processes[0]); };
  return std::ranges::all_of(processes, is_here) ? Scope::kLoopback : Scope::kNetwork;
}

// One link of a pair, as the dialling rank sees it.
struct Way {
  int peer;
  uint8_t rail;
  std::vector<Endpoint> endpoints;
  std::optional<Address> source;
  const Interface* preferred = nullptr;
};

// The addresses that reached hosts whose first choice did not. A network that is silent would cost
// its trial again for every peer, but one host alone tells nothing of the others.
class Detours {
 public:
  std::optional<Address> to(const Process& peer) const {
    const auto own = find(peer);
    if (own != taken_.end()) {
      return own->second;
    }
    return taken_.size() > 1 ? std::optional(taken_.back().second) : std::nullopt;
  }

  void add(const Process& peer, const Address& tried, const Address& reached) {
    if (const auto own = find(peer); own != taken_.end()) {
      taken_.erase(own);
    } else if (taken_.size() == 1) {
      notify("network", concat("Cannot reach two hosts at their first addresses, such as ", tried,
                               ", so all others are tried first on the network of ", reached,
                               ". Check that link, or set ", kInterfaceSetting, '.'));
    }
    taken_.emplace_back(&peer, reached);
  }

 private:
  using Taken = std::vector<std::pair<const Process*, Address>>;

  Taken::const_iterator find(const Process& peer) const {
    return std::ranges::find_if(
        taken_, [&](const auto& each) { return each.first->shares_host_with(peer); });
  }

  Taken taken_;
};

void dial_peer(const Rendezvous& rendezvous, Way& way, const Wiring& wiring, const Token& token,
               Clock::time_point deadline, Link& link) {
  const int peer = way.peer;
  const Group& group = rendezvous.group();
  for (const Channel channel : kChannels) {
    if (!dials(group.rank, peer, channel) ||
        (channel == Channel::kPointToPoint && wiring.needs_relay())) {
      continue;
    }
    const Hello hello{channel, static_cast<uint32_t>(group.rank), static_cast<uint32_t>(peer),
                      way.rail};
    Dialled dialled = dial(way.endpoints, hello, token, deadline, way.source, way.preferred);
    if (!dialled.socket) {
      const std::string who =
          concat(group.name(peer), " on ", rendezvous.processes()[peer].host, " at ");
      if (dialled.is_deserted) {
        fail<PeerLost>("connect", "Lost ", who, dialled.failures, ": its process died or exited, ",
                       "or a firewall refuses the connection. Look at that rank's output.");
      }
      fail("connect", "Cannot reach ", who, dialled.failures, ". Check the firewall, or set ",
           kInterfaceSetting, " on each host to an interface that reaches the others.");
    }
    link[static_cast<size_t>(channel)] = std::move(dialled.socket);
  }
}

}  // namespace

Links connect_links(Rendezvous& rendezvous, const std::vector<int>& peers, const Wiring& wiring) {
  const Group& group = rendezvous.group();
  require(group.ranks <= kMostConnectedRanks, "connect", "TCP joins at most ", kMostConnectedRanks,
          " ranks, not ", group.ranks, ". Use smaller groups.");

  const int named = wiring.interfaces_of(group.rank);
  Links links(group.ranks);
  size_t sockets = kSpareDescriptors;
  for (const int peer : peers) {
    links[peer].resize(std::max(named, wiring.interfaces_of(peer)));
    sockets += (links[peer].size() + (wiring.needs_relay() ? 1 : 0)) * kChannels.size();
  }
  std::vector<Interface> interfaces;
  std::vector<OfferedEndpoint> own;
  std::optional<Doorway> doorway;
  const auto listings = rendezvous.step("tcp-listen", [&] {
    Listing listing{group.rank == 0 ? Token::random() : Token{}};
    if (!peers.empty()) {
      interfaces = list_interfaces();
      doorway.emplace(choose_interfaces(interfaces, scope_of(rendezvous.processes()), wiring.wish),
                      kMostOffers);
      listing.offers = own = doorway->offers();
      require(std::ssize(own) >= named, "connect", "Can listen on only ", own.size(), " of the ",
              named, " interfaces in ", kInterfaceSetting, ". Check that each has its address.");
      // Later, the other ranks would see only a connection that fails.
      require_descriptors(sockets);
    }
    return listing.text();
  });

  std::optional<Porter> porter;
  const auto dial_peers = [&] {
    if (peers.empty()) {
      return "";
    }
    const Token token = Listing::parse(listings[0], group.name(0)).token;
    porter.emplace(std::move(*doorway), token, group.rank, links);
    const auto deadline = deadline_after(own_share_of(rendezvous.timeout()));
    std::map<size_t, Detours> detours;
    for (size_t turn = 0; turn < peers.size(); ++turn) {
      const int peer = peers[(group.rank + turn) % peers.size()];  // Not all at the same door.
      const auto offers = Listing::parse(listings[peer], group.name(peer)).offers;
      for (size_t rail = 0; rail < links[peer].size(); ++rail) {
        Way way = {peer, static_cast<uint8_t>(rail), {}, {}};
        std::vector<Interface> sources = interfaces;
        if (named > 1) {
          way.source = own[rail % named].endpoint.address;
          std::erase_if(sources, [&](const Interface& each) { return each.address != way.source; });
        } else if (wiring.network != "tcp" && wiring.network != "udp" && !own.empty()) {
          // The source chooses the NIC, whereas routes would give all ranks the subnet's first.
          const auto first =
              std::ranges::find(interfaces, own[0].endpoint.address, &Interface::address);
          way.preferred = first != interfaces.end() ? &*first : nullptr;
        }
        const bool is_named = wiring.interfaces_of(peer) > 1 && !offers.empty();
        way.endpoints = is_named ? std::vector{offers[rail % offers.size()].endpoint}
                                 : order_offers(offers, sources);
        prefer_alike(way.endpoints, detours[rail].to(rendezvous.processes()[peer]));
        const std::vector<Endpoint> planned = way.endpoints;
        dial_peer(rendezvous, way, wiring, token, deadline, links[peer][rail]);
        if (way.endpoints != planned) {
          detours[rail].add(rendezvous.processes()[peer], planned[0].address,
                            way.endpoints[0].address);
        }
      }
    }
    return "";
  };
  try {
    rendezvous.step("tcp-connect", dial_peers);
  } catch (const Error&) {
    if (porter) {
      porter->finish();
    }
    throw;
  }
  porter.reset();  // Every rank's dialling has been welcomed, so none is still to come.
  return links;
}

}  // namespace plait::comm
