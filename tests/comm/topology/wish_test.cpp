#include "comm/rendezvous.h"
#include "comm/topology/discovery.h"
#include "comm/topology/file.h"
#include "comm/topology/findings.h"
#include "comm/topology/scratch_file.h"
#include "comm/topology/two_links.h"

namespace plait::comm::hardware {
namespace {

using NearestLink = OnTwoLinks;

// The first core that this process may use is node 0, and its others are node 1.
Cores cores_of_node(int node) {
  const Cores own = cores_of(0);
  Cores first = 1;
  while ((first & own).none()) {
    first <<= 1;
  }
  return node == 0 ? first : own & ~first;
}

void bind_to_node(int node) {
  const Cores cores = cores_of_node(node);
  cpu_set_t set = {};
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (cores[core]) {
      CPU_SET(core, &set);
    }
  }
  ASSERT_EQ(sched_setaffinity(0, sizeof set, &set), 0);
}

ScratchFile file_with(const std::vector<Nic>& nics) {
  return {kTopologySetting, text_of({{.name = "*",
                                      .numa = {{0, 0, cores_of_node(0)}, {1, 1, cores_of_node(1)}},
                                      .devices = {{"0000:3b:00.0", {0}}},
                                      .nics = nics}})};
}

const std::vector<Nic> kApart = {{"spare", "", {0}}, {"wire", "", {1}}};
const std::vector<Nic> kTogether = {{"spare", "", {0}}, {"wire", "", {0}}};

std::string names_chosen(const InterfaceWish& wish) {
  std::string names;
  for (const Interface& each : choose_interfaces(list_interfaces(), Scope::kNetwork, wish)) {
    names += each.name + ' ';
  }
  return names;
}

// Each rank of host 0 sends its twin on host 1 so many MiB, once it is `prepared`.
Job send_across(
    const TwoHosts& hosts, const std::vector<size_t>& mebibytes,
    const std::function<void(int rank)>& prepared = [](int) {}) {
  const int pairs = static_cast<int>(mebibytes.size());
  return {2 * pairs, [&](SharedStore& store, const Group& group) {
            hosts.enter(group.rank / pairs);
            prepared(group.rank);
            Communicator peers(store, group, kPatience);
            std::vector<uint8_t> data(mebibytes[group.rank % pairs] << 20);
            const int twin = (group.rank + pairs) % group.ranks;
            peers.run(group.rank < pairs
                          ? Task::send(data.data(), data.size(), DataType::kUInt8, twin)
                          : Task::receive(data.data(), data.size(), DataType::kUInt8, twin));
          }};
}

// The whole MiB that have arrived on host 1.
size_t arrived_on(const TwoHosts& hosts, const std::string& link) {
  hosts.enter(1);
  std::ifstream counters("/proc/thread-self/net/dev");
  for (std::string word; counters >> word && word != link + ':';) {
  }
  size_t bytes = 0;
  EXPECT_TRUE(counters >> bytes) << link;
  return bytes >> 20;
}

TEST_F(NearestLink, CarriesEachRanksTrafficUnlessAnotherIsNamedOrItDoesNotReach) {
  if (cores_of(0).count() < 2) {
    GTEST_SKIP() << "This needs two cores.";
  }
  const ScratchFile file = file_with(kApart);
  with_links([](const TwoHosts& hosts) {
    const auto expect_totals = [&](size_t spare, size_t wire) {
      send_across(hosts, {1, 2}, [](int rank) { bind_to_node(rank % 2); }).expect_success();
      EXPECT_EQ(arrived_on(hosts, "spare"), spare);
      EXPECT_EQ(arrived_on(hosts, "wire"), wire);
    };
    expect_totals(1, 2);
    {
      const Setting named(kInterfaceSetting, "spare");
      expect_totals(4, 2);
    }
    hosts.ip(0, "route add prohibit 10.8.0.2");
    hosts.ip(1, "route add prohibit 10.8.0.1");
    expect_totals(4, 5);
  });
}

void check_turns(const TwoHosts& hosts) {
  const ScratchFile file = file_with(kTogether);
  SharedStore pair;
  Job(5, [&](SharedStore& store, const Group& group) {
    hosts.enter(group.rank / 3);
    const Rendezvous all(store, group, kPatience);
    const std::string expected = group.rank % 3 == 1 ? "spare wire " : "wire spare ";
    EXPECT_EQ(names_chosen(InterfaceWish::near("", &all)), expected);
    if (group.rank % 3 == 1) {
      const Group seconds = {group.rank / 3, 2, {1, 4}};
      const Rendezvous two(pair, seconds, kPatience);
      EXPECT_EQ(names_chosen(InterfaceWish::near("", &two)), expected) << "in a smaller group";
    }
    exchange(store, group, "chosen", "", kPatience);
  }).expect_success();
}

void check_stripes(const TwoHosts& hosts) {
  const Setting all(kInterfaceSetting, "nearest");
  {
    const ScratchFile file = file_with(kApart);
    EXPECT_EQ(names_chosen(InterfaceWish::near("0000:3B:00.0")), "spare wire ");
    EXPECT_FALSE(InterfaceWish::near("0000:3B:00.0").named);
  }
  const ScratchFile file = file_with(kTogether);
  EXPECT_EQ(InterfaceWish::near("").named, "spare,wire");
  send_across(hosts, {16}).expect_success();
  EXPECT_GE(arrived_on(hosts, "spare"), 1);
  EXPECT_GE(arrived_on(hosts, "wire"), 1);
}

// hwloc places no veth, and the sanitizers' builds are without it.
void check_unknown_places(const TwoHosts& hosts) {
  send_across(hosts, {1}).expect_success();
  const Setting all(kInterfaceSetting, "nearest");
  send_across(hosts, {1})
      .expect({0, 1},
              {"UsageError",
               examine_topology(kPatience).at(0).subject == "host"
                   ? "PLAIT_INTERFACE=nearest needs to know where this host's fastest "
                     "interfaces are. Describe them in PLAIT_TOPOLOGY, or name them instead."
                   : "Cannot tell which NIC is nearest. This build of Plait has no hwloc"});
  const ScratchFile file = file_with({{"spar"}});
  send_across(hosts, {1})
      .expect({0, 1},
              {"UsageError", concat("gives the host \"*\" the interface spar, but ", host_name(),
                                    " has none of that name. Correct it, or describe this host")});
}

// One test, since links take two seconds to come up.
TEST_F(NearestLink, EquallyNearOnesAreTakenInTurnsOrTogetherAndUnknownOnesAreNamed) {
  with_links([](const TwoHosts& hosts) {
    check_turns(hosts);
    check_stripes(hosts);
    check_unknown_places(hosts);
  });
}

}  // namespace
}  // namespace plait::comm::hardware
