#include <filesystem>

#include "comm/topology/discovery.h"
#include "comm/topology/file.h"
#include "comm/topology/findings.h"
#include "comm/topology/lines.h"
#include "comm/topology/scratch_file.h"
#include "comm/topology/two_links.h"

namespace plait::comm::hardware {
namespace {

bool is_built() { return std::filesystem::exists(PLAIT_BUILD_DIR "/src/plait-adaptors/hwloc.so"); }

bool has_loaded_hwloc() {
  return concat(std::ifstream("/proc/self/maps").rdbuf()).find("libhwloc") != std::string::npos;
}

std::string object(const std::string& type, const std::string& attributes,
                   const std::string& children = "") {
  return concat("<object type=\"", type, "\" ", attributes, ">\n", children, "</object>\n");
}

std::string cpu_object(const std::string& type, int index, int cores, int nodes,
                       const std::string& children = "") {
  return object(
      type,
      concat("os_index=\"", index, std::hex, "\" cpuset=\"0x", cores, "\" complete_cpuset=\"0x",
             cores, "\" nodeset=\"0x", nodes, "\" complete_nodeset=\"0x", nodes, '"'),
      children);
}

std::string pci_attributes(const std::string& address, const std::string& kind) {
  return concat("pci_busid=\"0000:", address, "\" pci_type=\"", kind, " [0000:0000] 00\"");
}

// `buses` are those below it. A host bridge has no address.
std::string bridge(const std::string& address, const std::string& buses,
                   const std::string& children) {
  return object("Bridge",
                concat("bridge_type=\"", address.empty() ? 0 : 1, "-1\" bridge_pci=\"0000:[", buses,
                       "]\" ", address.empty() ? "" : pci_attributes(address, "0604 [1000:c010]")),
                children);
}

std::string gpu(const std::string& address, const std::string& kind = "0302 [10de:2330]") {
  return object("PCIDev", pci_attributes(address, kind));
}

std::string nic(const std::string& address, const std::string& interface, const std::string& rdma) {
  const auto named = [](const std::string& name, int type) {
    return name.empty() ? ""
                        : object("OSDev", concat("name=\"", name, "\" osdev_type=\"", type, '"'));
  };
  return object("PCIDev", pci_attributes(address, "0200 [15b3:1021]"),
                named(interface, 2) + named(rdma, 3));
}

// Socket 0 has a GPU and "spare" on one switch, and an accelerator on another port of that host
// bridge. Socket 1 has a GPU, and on another host bridge "wire", a bare RDMA device and a console.
std::string two_sockets() {
  const std::string on_switch = bridge("12:00.0", "13-13", gpu("13:00.0")) +
                                bridge("12:01.0", "14-14", nic("14:00.0", "spare", "mlx5_0"));
  const std::array below = {
      bridge("", "10-15",
             bridge("10:01.0", "11-14", bridge("11:00.0", "12-14", on_switch)) +
                 bridge("10:02.0", "15-15", gpu("15:00.0", "1200 [cabc:0370]"))),
      bridge("", "80-81", bridge("80:01.0", "81-81", gpu("81:00.0"))) +
          bridge("", "90-90",
                 nic("90:01.0", "wire", "") + nic("90:02.0", "", "mlx5_1") +
                     gpu("90:03.0", "0300 [1a03:2000]"))};
  std::string sockets;
  for (const int socket : {0, 1}) {
    const int node = 1 << socket;
    sockets += cpu_object("Package", socket, 5 << socket, node,
                          cpu_object("NUMANode", socket, 5 << socket, node) +
                              cpu_object("PU", socket, 1 << socket, node) +
                              cpu_object("PU", socket + 2, 4 << socket, node) + below[socket]);
  }
  return "<?xml version=\"1.0\"?>\n<topology version=\"2.0\">\n" +
         cpu_object("Machine", 0, 15, 3, sockets) + "</topology>\n";
}

TEST(Hwloc, FindsWhatLinuxSaysOfThisHost) {
  Job(1, [](SharedStore&, const Group&) {
    if (!is_built()) {
      EXPECT_EQ(lines_of(examine_topology(kPatience)),
                "unknown: This build of Plait has no hwloc plugin. Install hwloc 2 (libhwloc-dev), "
                "and rebuild Plait.\n");
      return;
    }
    Machine machine = found_machine();
    Cores cores;
    for (const NumaNode& node : machine.numa) {
      cores |= node.cores;
    }
    EXPECT_EQ(text_of(cores) + '\n',
              concat(std::ifstream("/sys/devices/system/cpu/online").rdbuf()));
    for (const Interface& each : list_interfaces()) {
      std::error_code absent;
      const std::string path = std::filesystem::canonical("/sys/class/net/" + each.name, absent);
      if (path.starts_with("/sys/devices/pci") && path.find("/usb") == std::string::npos) {
        ASSERT_NE(machine.find_nic(each.name), nullptr) << each.name;
        EXPECT_TRUE(
            path.starts_with("/sys/devices/pci" + machine.find_nic(each.name)->place.under.at(0)));
      }
    }
    machine.file = "file";
    EXPECT_TRUE(parse_machines(text_of({machine}), "file").at(0) == machine);
  }).expect_success();
}

class TwoSockets : public OnTwoLinks {
 protected:
  void SetUp() override {
    OnTwoLinks::SetUp();
    if (!is_built()) {
      GTEST_SKIP() << "This needs hwloc.";
    }
  }

 private:
  ScratchFile xml_{"HWLOC_XMLFILE", two_sockets()};
};

void check_places() {
  const std::string expected = "host: " + host_name() + R"(, as hwloc finds it
NUMA node 0: socket 0, cores 0,2; nearest spare (same NUMA node)
NUMA node 1: socket 1, cores 1,3; nearest wire (same NUMA node)
0000:13:00.0: device; NUMA node 0, under 0000:10 > 0000:11:00.0; nearest spare (same switch)
0000:15:00.0: device; NUMA node 0, under 0000:10; nearest spare (same host bridge)
0000:81:00.0: device; NUMA node 1, under 0000:80; nearest wire (same NUMA node)
spare: NIC, RDMA device mlx5_0, 10 Gbit/s; NUMA node 0, under 0000:10 > 0000:11:00.0
wire: NIC, 10 Gbit/s; NUMA node 1, under 0000:90
mlx5_1: NIC, RDMA device mlx5_1, no interface; NUMA node 1, under 0000:90
)";
  EXPECT_EQ(lines_of(examine_topology(kPatience)), expected);
  EXPECT_FALSE(has_loaded_hwloc());
  for (const auto& [pci, name] :
       {std::pair("0000:13:00.0", "spare"), {"0000:81:00.0", "wire"}, {"0000:15:00.0", "spare"}}) {
    const InterfaceWish wish = InterfaceWish::near(pci);
    EXPECT_EQ(choose_interfaces(list_interfaces(), Scope::kNetwork, wish).at(0).name, name);
    unsetenv("HWLOC_XMLFILE");
  }
}

TEST_F(TwoSockets, ArePlacedOnceAndOnlyIfThereIsAChoice) {
  with_links([](const TwoHosts& hosts) {
    Job(1, [](SharedStore&, const Group&) { check_places(); }).expect_success();
    const auto expect_loading = [&](bool is_across, bool loads) {
      Job(2, [&](SharedStore& store, const Group& group) {
        hosts.enter(is_across ? group.rank : 0);
        const Communicator peers(store, group, kPatience);
        EXPECT_EQ(has_loaded_hwloc(), loads);
      }).expect_success();
    };
    const Setting net("PLAIT_NET", "tcp");
    expect_loading(false, false);
    expect_loading(true, true);
    hosts.ip(0, "link delete spare");
    expect_loading(true, false);
  });
}

}  // namespace
}  // namespace plait::comm::hardware
