#pragma once

#include <dlfcn.h>
#include <sys/mount.h>

#include <filesystem>

#include "adaptors/network/stand_in_controls.h"
#include "base/shared_object.h"
#include "comm/net/two_hosts.h"
#include "comm/values.h"

namespace plait::comm {

inline bool is_built(const std::string& network) {
  const std::string module = network.substr(0, network.find('-'));
  return (module != "ucx" && module != "verbs") ||
         std::filesystem::exists(concat(PLAIT_BUILD_DIR "/src/plait-adaptors/", module, ".so"));
}

#define SKIP_WITHOUT_NETWORK(network)                         \
  if (!is_built(network)) {                                   \
    GTEST_SKIP() << "This build has no " << (network) << "."; \
  }

#define SKIP_WITHOUT_HOSTS()                                             \
  if (!TwoHosts::are_possible()) {                                       \
    GTEST_SKIP() << "This needs network namespaces, veth and iproute2."; \
  }

/// In a forked rank. From then on the stand-in is the process's libibverbs.
inline VerbsControls& verbs_stand_in() {
  static const SharedObject library({PLAIT_BUILD_DIR "/stand-ins/verbs/libibverbs.so.1"}, "");
  return *static_cast<VerbsControls*>(library.get("stand_in_verbs"));
}

/// Ranks with PLAIT_NET=`net`, on the stand-in if that is verbs.
inline Job on_network(const std::string& net, int ranks,
                      const std::function<void(SharedStore&, const Group&)>& body) {
  return {ranks, [&](SharedStore& store, const Group& group) {
            setenv("PLAIT_NET", net.c_str(), 1);
            if (net.find("verbs") != std::string::npos) {
              verbs_stand_in();
            }
            body(store, group);
          }};
}

inline Job on_network(const std::string& net, int ranks,
                      const std::function<void(Communicator&)>& body) {
  return on_network(net, ranks, [&](SharedStore& store, const Group& group) {
    Communicator peers(store, group, kPatience);
    body(peers);
  });
}

/// Gives this process a /sys/class/net of its own, with a file of that text for each interface.
/// UCX lists interfaces there, where those of another network namespace are missing.
inline void describe_interfaces(const std::vector<std::string>& names, const std::string& file,
                                const std::string& text) {
  require(unshare(CLONE_NEWNS) == 0 &&
              mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
              mount("none", "/sys/class/net", "tmpfs", 0, nullptr) == 0,
          "test", "Cannot replace /sys/class/net.");
  std::filesystem::create_directory("/sys/class/net/.all");
  std::ofstream("/sys/class/net/.all/" + file) << text << '\n';
  for (const std::string& name : names) {
    std::filesystem::create_symlink(".all", "/sys/class/net/" + name);
  }
}

/// Runs `body` on two ranks, each in a namespace of its own, with UCX on the links "wire" and
/// "spare" between them.
inline void on_two_ucx_links(const std::function<void(Communicator&, const TwoHosts&)>& body) {
  Job(1, [&](SharedStore&, const Group&) {
    const TwoHosts hosts({"10.7.0.1/24", "10.7.0.2/24"});
    hosts.add_link("spare", {"10.8.0.1/24", "10.8.0.2/24"});
    const Setting interfaces("PLAIT_INTERFACE", "wire,spare");
    on_network("shm+ucx", 2, [&](SharedStore& store, const Group& group) {
      hosts.enter(group.rank);
      describe_interfaces({"wire", "spare"}, "dev_port", "0");
      Communicator peers(store, group, kPatience);
      body(peers, hosts);
    }).expect_success();
  }).expect_success();
}

inline void sum_and_check(Communicator& peers, size_t count) {
  Values memory(room_for(count, 1));
  run_and_check(peers, {.call = {Collective::kAllReduce, kInt, {}, 0, count}}, true, memory.data());
}

}  // namespace plait::comm
