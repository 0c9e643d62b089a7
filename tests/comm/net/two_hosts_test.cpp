#include "comm/net/two_hosts.h"

#include <netdb.h>
#include <sys/mount.h>

#include "comm/net/notices.h"
#include "comm/unique_id.h"
#include "comm/values.h"

namespace plait::comm {
namespace {

using namespace std::chrono_literals;

const std::array<std::string, 2> kIpv4 = {"10.7.0.1/24", "10.7.0.2/24"};
const std::array<std::string, 2> kIpv6 = {"fd07::1/64", "fd07::2/64"};

class BetweenHosts : public testing::Test {
 protected:
  void SetUp() override {
    if (!TwoHosts::are_possible()) {
      GTEST_SKIP() << "This needs network namespaces, veth and iproute2.";
    }
  }

  static void with_hosts(const std::array<std::string, 2>& addresses,
                         const std::function<void(const TwoHosts&)>& body) {
    Job(1, [&](SharedStore&, const Group&) { body(TwoHosts(addresses)); }).expect_success();
  }
};

// The first half of the ranks live on host 0.
Job across(const TwoHosts& hosts, int ranks,
           const std::function<void(SharedStore&, const Group&)>& body) {
  return {ranks, [&](SharedStore& store, const Group& group) {
            hosts.enter(2 * group.rank / group.ranks);
            body(store, group);
          }};
}

std::unique_ptr<KeyValueStore> meet_by_id(SharedStore& shared, const Group& group) {
  if (group.rank == 0) {
    shared.set("id", create_unique_id(Reach::kNetwork, kPatience));
  }
  return open_store(shared.await("id"), group, kPatience);
}

std::vector<int64_t> wide_values_of(int rank, size_t count) {
  std::vector<int64_t> values(count);
  std::iota(values.begin(), values.end(), int64_t{rank + 1} << 32);
  return values;
}

void check_all_reduce(Communicator& communicator, size_t count) {
  const int64_t ranks = communicator.ranks();
  auto values = wide_values_of(communicator.rank(), count);
  communicator.run(
      Task::all_reduce(values.data(), values.data(), count, DataType::kInt64, Reduction::kSum));
  size_t wrong = 0;
  for (int64_t index = 0; std::cmp_less(index, count); ++index) {
    wrong += values[index] != (ranks * (ranks + 1) / 2 << 32) + ranks * index ? 1 : 0;
  }
  EXPECT_EQ(wrong, 0) << "of " << count;
}

void check_movements(Communicator& communicator, size_t count) {
  constexpr DataType kType = DataType::kInt64;
  const int rank = communicator.rank();
  const int ranks = communicator.ranks();
  const auto own = wide_values_of(rank, count * ranks);
  std::vector<int64_t> output(count * ranks);
  const auto expect_part = [&](int part, int author, size_t offset) {
    const auto expected = wide_values_of(author, offset + count);
    EXPECT_TRUE(std::equal(expected.begin() + offset, expected.end(), &output[part * count]))
        << "part " << part << " of " << count;
  };
  communicator.run(Task::all_gather(own.data(), output.data(), count, kType));
  for (int peer = 0; peer < ranks; ++peer) {
    expect_part(peer, peer, 0);
  }
  communicator.run(Task::all_to_all(own.data(), output.data(), count, kType));
  for (int peer = 0; peer < ranks; ++peer) {
    expect_part(peer, peer, rank * count);
  }
  communicator.run(Task::broadcast(own.data(), output.data(), count, kType, ranks - 1));
  expect_part(0, ranks - 1, 0);
  const int before = (rank + ranks - 1) % ranks;
  communicator.wait(*communicator.start({Task::send(own.data(), count, kType, (rank + 1) % ranks),
                                         Task::receive(output.data(), count, kType, before)}));
  expect_part(0, before, 0);
}

TEST_F(BetweenHosts, CollectivesPassOverIpv4AndIpv6) {
  for (const auto& addresses : {kIpv4, kIpv6}) {
    with_hosts(addresses, [](const TwoHosts& hosts) {
      for (const int ranks : {2, 4}) {
        across(hosts, ranks, [](SharedStore& shared, const Group& group) {
          Communicator communicator(*meet_by_id(shared, group), group, kPatience);
          EXPECT_EQ(communicator.topology().host_of,
                    group.ranks == 2 ? std::vector({0, 1}) : std::vector({0, 0, 1, 1}));
          for (const size_t count : {1, 1001, 300'007}) {
            check_all_reduce(communicator, count);
            check_movements(communicator, count);
          }
        }).expect_success();
      }
    });
  }
}

// Gives this process a host name of its own, which /etc/hosts resolves to 127.0.1.1.
void resolve_to_loopback(const std::string& name) {
  require(unshare(CLONE_NEWNS | CLONE_NEWUTS) == 0 &&
              mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
              mount("none", "/tmp", "tmpfs", 0, nullptr) == 0 &&
              std::ofstream("/tmp/hosts") << "127.0.1.1 " << name << '\n'
                                          << std::flush &&
              mount("/tmp/hosts", "/etc/hosts", nullptr, MS_BIND, nullptr) == 0 &&
              sethostname(name.data(), name.size()) == 0,
          "test", "Cannot replace /etc/hosts.");
  addrinfo* found = nullptr;
  ASSERT_EQ(getaddrinfo(Process::current().host.c_str(), nullptr, nullptr, &found), 0);
  EXPECT_EQ(Address::from(found->ai_addr), Address::parse("127.0.1.1"));
  freeaddrinfo(found);
}

TEST_F(BetweenHosts, AHostNameThatResolvesToLoopbackIsNotAdvertised) {
  with_hosts(kIpv4, [](const TwoHosts& hosts) {
    across(hosts, 2, [](SharedStore& shared, const Group& group) {
      resolve_to_loopback(concat("node", group.rank));
      Communicator communicator(*meet_by_id(shared, group), group, kPatience);
      EXPECT_TRUE(shared.await("id").ends_with("-10.7.0.1"));
      check_all_reduce(communicator, 5);
    }).expect_success();
  });
}

TEST_F(BetweenHosts, TheDefaultRouteAndThenASharedSubnetDecide) {
  for (const auto& addresses : {kIpv4, kIpv6}) {
    with_hosts(addresses, [&](const TwoHosts& hosts) {
      const bool is_six = addresses == kIpv6;
      const std::string stub = is_six ? "fd08::" : "10.8.0.";
      for (const int host : {0, 1}) {  // Each gets a default route that leads nowhere.
        hosts.ip(host, "link add stub up type veth peer name end");
        hosts.ip(host, "link set end up");
        hosts.ip(host, concat("address add ", stub, host + 1, " dev stub", is_six ? " nodad" : ""));
        hosts.ip(host, concat(is_six ? "-6" : "-4", " route add default dev stub"));
      }
      hosts.await_carrier("stub");
      const auto chosen = choose_interfaces(list_interfaces(), Scope::kNetwork, std::nullopt);
      ASSERT_EQ(chosen.size(), 2);
      EXPECT_TRUE(chosen[0].name == "stub" && chosen[0].has_default_route);
      EXPECT_TRUE(chosen[1].prefix == (is_six ? 64 : 24) && !chosen[1].has_default_route);
      across(hosts, 2, [](SharedStore& store, const Group& group) {
        TcpRank(store, group).greet_all(group);
      }).expect_success();
    });
  }
}

TEST_F(BetweenHosts, AHostWithNoWayOutOrNoRouteIsNamed) {
  with_hosts({"10.7.0.1/24", "10.9.0.2/24"}, [](const TwoHosts& hosts) {
    const auto connect = [](SharedStore& store, const Group& group) {
      const TcpRank rank(store, group);
    };
    across(hosts, 2, connect)
        .expect({0, 1}, {"Cannot reach rank 1 on ", " at 10.9.0.2:", "(Network is unreachable)"});
    hosts.ip(1, "address flush dev wire");
    across(hosts, 2, connect)
        .expect({0, 1}, {"UsageError", "On rank 1: Found no interface", "PLAIT_INTERFACE"});
  });
}

TEST_F(BetweenHosts, AKilledRankIsNamedOnBothHosts) {
  with_hosts(kIpv4, [](const TwoHosts& hosts) {
    across(hosts, 4, [](SharedStore& store, const Group& group) {
      Communicator communicator(store, group, kPatience);
      check_all_reduce(communicator, 1001);
      exchange(store, group, "ready", "", kPatience);
      if (group.rank == 3) {
        raise(SIGKILL);
      }
      check_all_reduce(communicator, 300'007);
    }).expect({0, 1, 2}, {"PeerLost", "rank 3"});
  });
}

TEST_F(BetweenHosts, ALinkThatGoesDownIsNamedLongBeforeACallTimesOut) {
  with_hosts(kIpv4, [](const TwoHosts& hosts) {
    Job job = across(hosts, 2, [&](SharedStore& store, const Group& group) {
      exchange(store, group, "started", "", kPatience);
      Communicator communicator(store, group, 3s);
      communicator.set_timeout(kPatience);
      check_all_reduce(communicator, 1001);
      exchange(store, group, "ready", "", kPatience);
      if (group.rank == 1) {
        hosts.ip(1, "link set wire down");
      }
      exchange(store, group, "cut", "", kPatience);
      check_all_reduce(communicator, 1001);
    });
    job.expect({0}, {"PeerLost", "rank 1"});
    job.expect({1}, {"PeerLost", "rank 0"});
  });
}

class OverLossyUdp : public BetweenHosts {
 protected:
  static constexpr const char* kOneInTwenty = "numgen random mod 100 < 5";

  void SetUp() override {
    BetweenHosts::SetUp();
    const auto probe = [](SharedStore&, const Group&) {
      require(TwoHosts(kIpv4).drop_udp(kOneInTwenty), "test", "Cannot drop packets.");
    };
    if (!IsSkipped() && Job(1, probe).outcome(0) != "ok") {
      GTEST_SKIP() << "This needs nftables.";
    }
  }

 private:
  Setting net_{"PLAIT_NET", "shm+udp"};
};

void check_uneven_exchange(Communicator& peers) {
  std::vector<Portion> sent;
  std::vector<Portion> received;
  std::vector<int64_t> expected;
  for (int peer = 0; peer < peers.ranks(); ++peer) {
    sent.push_back({.offset = 0, .count = 3001UL * peer});
    received.push_back({.offset = expected.size(), .count = 3001UL * peers.rank()});
    std::ranges::copy(wide_values_of(peer, received.back().count), std::back_inserter(expected));
  }
  const auto input = wide_values_of(peers.rank(), sent.back().count);
  std::vector<int64_t> output(expected.size());
  peers.run(Task::all_to_allv(input.data(), sent, output.data(), received, DataType::kInt64));
  EXPECT_TRUE(output == expected);
}

TEST_F(OverLossyUdp, EveryCollectiveIsRight) {
  for (const auto& [addresses, ranks] : {std::pair(kIpv4, 4), std::pair(kIpv6, 2)}) {
    with_hosts(addresses, [count = ranks](const TwoHosts& hosts) {
      ASSERT_TRUE(hosts.drop_udp(kOneInTwenty));
      across(hosts, count, [](SharedStore& store, const Group& group) {
        Communicator peers(store, group, kPatience);
        Values memory(room_for(20'011, group.ranks));
        for (const Collective collective : kEvenCollectives) {
          for (const size_t elements : {1, 20'011}) {
            const int root = has_root(collective) ? 1 : 0;
            run_and_check(peers, {.call = {collective, kInt, {}, root, elements}}, false,
                          memory.data());
          }
        }
        check_uneven_exchange(peers);
        check_movements(peers, 20'011);
      }).expect_success();
      EXPECT_TRUE(hosts.has_dropped());
    });
  }
}

TEST_F(OverLossyUdp, AFirewallThatDropsAllIsNamed) {
  with_hosts(kIpv4, [](const TwoHosts& hosts) {
    ASSERT_TRUE(hosts.drop_udp(""));
    across(hosts, 2, [](SharedStore& store, const Group& group) {
      exchange(store, group, "started", "", kPatience);
      const Communicator peers(store, group, 3s);
    }).expect({0, 1}, {"No packet arrives on the link from 10.7.0.", "firewall"});
  });
}

TEST_F(BetweenHosts, ALinkThatDiesIsNamedAndAnotherCarriesOn) {
  for (const char* protocol : {"tcp", "udp"}) {
    const Setting net("PLAIT_NET", protocol);
    with_hosts(kIpv4, [](const TwoHosts& hosts) {
      hosts.add_link("spare", {"10.8.0.1/24", "10.8.0.2/24"});
      const std::array<Notices, 2> all_notices;
      across(hosts, 2, [&](SharedStore& store, const Group& group) {
        const Notices& notices = all_notices[group.rank];
        notices.capture();
        // Rank 0 finds its own two addresses.
        const Setting interfaces("PLAIT_INTERFACE", group.rank == 0 ? "" : "spare, wire");
        Communicator peers(store, group, kPatience);
        check_all_reduce(peers, 300'007);
        if (group.rank == 1) {
          hosts.ip(1, "link set wire down");
        }
        const int peer = 1 - group.rank;
        notices.repeat_until_all_have(peers,
                                      concat("link from 10.7.0.", 1 + group.rank, " to rank ", peer,
                                             " at 10.7.0.", 1 + peer, " has died"),
                                      [&] { check_all_reduce(peers, 50'001); });
        check_movements(peers, 300'007);
        EXPECT_FALSE(notices.have("10.8.0."));
      }).expect_success();
    });
  }
}

TEST_F(BetweenHosts, HostsMayHaveUnequallyManyInterfacesAndLoseThemAll) {
  with_hosts(kIpv4, [](const TwoHosts& hosts) {
    hosts.ip(1, "address add 10.7.0.3/24 dev wire");
    hosts.ip(1, "address add 10.7.0.4/24 dev wire");
    Job job = across(hosts, 2, [&](SharedStore& store, const Group& group) {
      const Setting interfaces("PLAIT_INTERFACE",
                               group.rank == 0 ? "" : "10.7.0.2,10.7.0.3,10.7.0.4");
      exchange(store, group, "started", "", kPatience);
      Communicator peers(store, group, 3s);
      peers.set_timeout(kPatience);
      check_movements(peers, 300'007);
      exchange(store, group, "ready", "", kPatience);
      if (group.rank == 1) {
        hosts.ip(1, "link set wire down");
      }
      exchange(store, group, "cut", "", kPatience);
      check_all_reduce(peers, 1001);
    });
    job.expect({0}, {"PeerLost", "rank 1"});
    job.expect({1}, {"PeerLost", "rank 0"});
  });
}

}  // namespace
}  // namespace plait::comm
