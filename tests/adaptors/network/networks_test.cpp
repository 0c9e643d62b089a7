#include "adaptors/network/networks.h"

#include "comm/conformance/collectives.h"
#include "comm/net/network.h"
#include "comm/net/notices.h"
#include "comm/window/checks.h"

namespace plait::comm {
namespace {

class OnNetwork : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { SKIP_WITHOUT_NETWORK(GetParam()); }
};

INSTANTIATE_TEST_SUITE_P(Each, OnNetwork,
                         testing::Values("tcp", "udp", "ucx", "verbs", "verbs-uc",
                                         PLAIT_EXAMPLE_NETWORK),
                         [](const auto& info) {
                           std::string name = info.param.starts_with('/') ? "example" : info.param;
                           std::erase(name, '-');
                           return name;
                         });

TEST_P(OnNetwork, CollectivesConform) {
  const bool is_lossy = GetParam() == "verbs-uc";
  const Setting links("PLAIT_INTERFACE", GetParam() == "tcp" ? "lo,lo" : "");
  on_network(GetParam(), GetParam() == "ucx" ? 3 : 2, [&](Communicator& peers) {
    if (is_lossy) {
      verbs_stand_in().drop_one_in = 20;
    }
    conform(peers);
    if (is_lossy) {
      EXPECT_GT(verbs_stand_in().dropped, 0);
      verbs_stand_in().drop_one_in = 0;
    }
    peers.run(Task::barrier());
  }).expect_success();
}

TEST_P(OnNetwork, WindowsKeepTheirOrderAndBounds) {
  on_network(GetParam(), 2, [](Communicator& peers) {
    for (const auto check : kWindowChecks) {
      check(peers);
    }
  }).expect_success();
}

// The child holds whatever descriptors the network's library does not guard.
TEST_P(OnNetwork, AKilledRankIsNamedThoughItsChildLives) {
  on_network(GetParam(), 3, [](SharedStore& store, const Group& group) {
    auto peers = std::make_unique<Communicator>(store, group, kPatience);
    if (group.rank == 2 && fork() == 0) {
      peers.reset();
      store.await("outcome/0");
      store.await("outcome/1");
      _exit(0);
    }
    sum_and_check(*peers, 100'003);
    exchange(store, group, "ready", "", kPatience);
    if (group.rank == 2) {
      raise(SIGKILL);
    }
    sum_and_check(*peers, 100'003);
  }).expect({0, 1}, {"PeerLost", "Lost rank 2: its process"});
}

TEST(Networks, APluginMayServeOnlyBetweenHostsAndIsInTheSignature) {
  const Setting clusters("PLAIT_CLUSTERS", "0,0,1");
  on_network("shm+" PLAIT_EXAMPLE_NETWORK, 3, [](Communicator& peers) {
    EXPECT_EQ(peers.topology().host_of, std::vector({0, 0, 1}));
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "; unix on 1 interfaces", peers.signature());
    sum_and_check(peers, 1001);
  }).expect_success();
}

Job with_nets(
    const std::array<const char*, 2>& nets,
    const std::function<void(Communicator&)>& body = [](Communicator&) {}) {
  return {2, [&](SharedStore& store, const Group& group) {
            setenv("PLAIT_NET", nets.at(group.rank), 1);
            Communicator peers(store, group, kPatience);
            body(peers);
          }};
}

TEST(Networks, RanksMayMixOnlyTcpAndUdp) {
  with_nets({"tcp", "shm+udp"}, [](Communicator& peers) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "; udp on 1 interfaces", peers.signature());
  }).expect_success();
  with_nets({"", PLAIT_EXAMPLE_NETWORK})
      .expect({0, 1}, {"UsageError [connect] The ranks ask for different networks: tcp and, on "
                       "rank 1, unix. Give all the same PLAIT_NET."});
}

TEST(Networks, OneRanksWrongPluginIsNamedOnAll) {
  with_nets({PLAIT_EXAMPLE_NETWORK, "/absent.so"})
      .expect({0, 1}, {"UsageError", "On rank 1: Cannot load /absent.so"});
  with_nets({"shm+shm", ""})
      .expect({0, 1}, {"On rank 0: PLAIT_NET=shm+shm is not possible here. Use one of auto, shm, "
                       "tcp, udp, ucx, verbs, verbs-uc, or the path of a plugin"});
}

TEST(Networks, ATableThatIsIncompleteOrUnfitIsNamedOnAll) {
  const auto expect = [](void (*spoil)(plait_network_adaptor_t&), const std::string& words) {
    const std::string path = PLAIT_BUILD_DIR "/stand-ins/libblank_network.so";
    on_network(path, 2, [&](SharedStore& store, const Group& group) {
      void* const blank = SharedObject({path}, "").get("blank_network");
      auto& table = *static_cast<plait_network_adaptor_t*>(blank);
      table = load_network_adaptor("udp");
      if (group.rank == 1) {
        spoil(table);
      }
      const Communicator peers(store, group, kPatience);
    }).expect({0, 1}, {"UsageError [connect] On rank 1: ", words});
  };
  expect([](auto& table) { table.watch = nullptr; }, "lacks the entry `watch`");
  expect([](auto& table) { table.deregister_memory = [](void*, void*) {}; },
         "lacks the entry `register_memory`");
  expect([](auto& table) { table.connect = [](auto...) -> plait_failure_t { return nullptr; }; },
         "The udp adaptor's longest packet has 0 bytes. It must carry at least 512.");
}

TEST(Ucx, LeavesSignalsTheCLibraryAndTheEnvironmentAlone) {
  SKIP_WITHOUT_NETWORK("ucx");
  on_network("ucx", 2, [](SharedStore& store, const Group& group) {
    const auto code = [] { return std::string(static_cast<char*>(dlsym(nullptr, "munmap")), 16); };
    const std::string before = code();
    const Communicator peers(store, group, kPatience);
    EXPECT_EQ(code(), before);
    for (const int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGHUP}) {
      const auto handler = signal(number, SIG_DFL);
      EXPECT_TRUE(handler == SIG_DFL || handler == SIG_IGN) << number;
    }
    EXPECT_EQ(getenv("UCX_MEM_EVENTS"), nullptr);
  }).expect_success();
}

TEST(Verbs, APairThatFailsIsNamedAndAnotherCarriesOn) {
  SKIP_WITHOUT_NETWORK("verbs");
  const Setting links("PLAIT_INTERFACE", "lo,lo");
  const std::array<Notices, 2> all_notices;
  on_network("verbs", 2, [&](SharedStore& store, const Group& group) {
    all_notices[group.rank].capture();
    {
      Communicator peers(store, group, kPatience);
      verbs_stand_in().cut_pair = 0;
      sum_and_check(peers, 300'007);
      all_notices[group.rank].repeat_until_all_have(
          peers, "at 127.0.0.1 is given up: The NIC reports \"no answer\".",
          [&] { sum_and_check(peers, 1001); });
    }
    EXPECT_EQ(verbs_stand_in().objects, 0);
  }).expect_success();
}

TEST(Verbs, AnInterfaceWithNoActivePortIsNamedOnAll) {
  SKIP_WITHOUT_NETWORK("verbs");
  on_network("verbs", 2,
             [](SharedStore& store, const Group& group) {
               verbs_stand_in().is_port_down = group.rank == 1;
               const Communicator peers(store, group, kPatience);
             })
      .expect({0, 1},
              {"UsageError",
               "On rank 1: In the verbs adaptor: Port 2 of roce, behind lo, is not active."});
}

TEST(Verbs, InfiniBandIsFoundByTheInterfacesHardwareAddress) {
  SKIP_WITHOUT_NETWORK("verbs");
  SKIP_WITHOUT_HOSTS();
  Job(1, [](SharedStore&, const Group&) {
    const TwoHosts hosts({"10.7.0.1/24", "10.7.0.2/24"});
    const Setting interface("PLAIT_INTERFACE", "10.7.0.2");
    const auto sum = [](Communicator& peers) { sum_and_check(peers, 10'007); };
    on_network("verbs", 2, sum)
        .expect({0, 1}, {"No InfiniBand or RoCE v2 port is behind wire (10.7.0.2). This host's "
                         "RDMA devices: ib, roce. Set PLAIT_INTERFACE"});
    describe_interfaces({"wire"}, "address",
                        "00:00:10:49:fe:80:00:00:00:00:00:00:00:01:00:02:00:03:00:04");
    on_network("verbs", 2, sum).expect_success();
  }).expect_success();
}

// No GID has that address, so the error tells which was chosen.
TEST(Dialling, ARankKeepsItsOwnAddressAmongSeveralInASubnet) {
  SKIP_WITHOUT_NETWORK("verbs");
  SKIP_WITHOUT_HOSTS();
  Job(1, [](SharedStore&, const Group&) {
    const TwoHosts hosts({"10.7.0.1/24", "10.7.0.2/24"});
    hosts.ip(0, "address add 10.7.0.3/24 dev wire");
    on_network("verbs", 2, [&](SharedStore& store, const Group& group) {
      hosts.enter(group.rank);
      const Setting own(kInterfaceSetting, group.rank == 0 ? "10.7.0.3" : "wire");
      const Communicator peers(store, group, kPatience);
    }).expect({0}, {"is behind wire (10.7.0.3)"});
  }).expect_success();
}

TEST(UcxSettings, TheUsersDevicesAreKept) {
  SKIP_WITHOUT_NETWORK("ucx");
  const Setting devices("UCX_NET_DEVICES", "absent");
  const Setting quiet("UCX_LOG_LEVEL", "fatal");
  on_network("ucx", 2, [](Communicator&) {}).expect({0, 1}, {"UCX_LOG_LEVEL=info tells more."});
}

}  // namespace
}  // namespace plait::comm
