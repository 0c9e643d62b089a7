#include "comm/topology/nearest.h"

#include "comm/job.h"

namespace plait::comm::hardware {
namespace {

// Node n has core n. Each NIC is further from the first device than the one before.
Machine ladder() {
  return {.name = "*",
          .numa = {{0, 0, 1}, {1, 0, 2}, {2, 1, 4}},
          .devices = {{"0000:01:00.0", {0, {"bridge", "outer", "inner"}}}},
          .nics = {{"inner", "", {0, {"bridge", "outer", "inner"}}},
                   {"outer", "", {0, {"bridge", "outer", "other"}}},
                   {"bridge", "", {0, {"bridge"}}},
                   {"node", "", {0, {"other", "outer"}}},
                   {"socket", "", {1}},
                   {"far", "", {2}}}};
}

// The rank's own has a star.
std::string told(const Machine& machine, const Site& site, const std::vector<Outlet>& outlets) {
  const Nearest nearest = find_nearest(machine, site, outlets);
  std::string text;
  for (size_t index = 0; index < nearest.interfaces.size(); ++index) {
    text += nearest.interfaces[index] + (index == nearest.own ? "* " : " ");
  }
  return text.empty() ? "none" : concat(text, nearest.distance);
}

TEST(Nearest, ADeviceTakesTheNicWithWhichItSharesMost) {
  std::vector<Outlet> outlets = {{"unplaced"}};
  EXPECT_EQ(told(ladder(), {"01:00.0"}, outlets), "none");
  for (const auto& [name, distance] : {std::pair("far", "across"),
                                       {"socket", "same socket"},
                                       {"node", "same NUMA node"},
                                       {"bridge", "same host bridge"},
                                       {"outer", "same switch"},
                                       {"inner", "same switch"}}) {
    outlets.insert(outlets.begin() + 1, {name, 100});
    EXPECT_EQ(told(ladder(), {"01:00.0", 4}, outlets), concat(name, "* ", distance));
  }
}

TEST(Nearest, WithoutAKnownDeviceTheCoresDecide) {
  const std::vector<Outlet> outlets = {{"inner"}, {"node"}, {"far"}};
  EXPECT_EQ(told(ladder(), {"", 4}, outlets), "far* same NUMA node");
  EXPECT_EQ(told(ladder(), {"02:00.0", 2}, outlets), "inner* node same socket");
  EXPECT_EQ(told(ladder(), {"", 7}, outlets), "inner* node far same NUMA node");
  Machine written = ladder();
  written.file = "t.json";
  EXPECT_EQ(outcome_of([&] { told(written, {"02:00.0"}, outlets); }),
            "UsageError [topology] The file t.json lacks this rank's device 02:00.0 in the host "
            "\"*\". Add it to \"devices\".");
}

TEST(Nearest, ThoseWithTheSameNicsTakeTurns) {
  const std::vector<Outlet> outlets = {{"inner"}, {"outer"}, {"far"}};
  EXPECT_EQ(told(ladder(), {"", 1, {1, 4}}, outlets), "inner outer* same NUMA node");
  EXPECT_EQ(told(ladder(), {"", 1, {1, 4, 1}}, outlets), "inner* outer same NUMA node");
  Machine machine = ladder();
  machine.devices = {{"0000:01:00.0", {0}}, {"0000:02:00.0", {2}}, {"0000:03:00.0", {0}}};
  EXPECT_EQ(told(machine, {"01:00.0", 1, {1}}, outlets), "inner* outer same NUMA node");
  EXPECT_EQ(told(machine, {"03:00.0"}, outlets), "inner outer* same NUMA node");
}

TEST(Nearest, ASlowNicDoesNotWinByBeingNear) {
  Machine machine = ladder();
  EXPECT_EQ(told(machine, {"", 1}, {{"node", 50}, {"far", 100}}), "far* across");
  EXPECT_EQ(told(machine, {"", 1}, {{"node", 56}, {"far", 100}}), "node* same NUMA node");
  EXPECT_EQ(told(machine, {"", 1}, {{"node", 0}, {"far", 100}}), "far* across");
  EXPECT_EQ(told(machine, {"", 1}, {{"bond0", 0}, {"node", 0}}), "none");
  EXPECT_EQ(told(machine, {"", 1}, {{"bond0", 100}, {"node", 100}}), "none");
  EXPECT_EQ(told(machine, {"", 1}, {{"bond0", 56}, {"node", 100}}), "node* same NUMA node");
  EXPECT_EQ(told(machine, {"", 1}, {{"node", 1}, {"bond0", 100}}), "none");
  machine.file = "t.json";
  EXPECT_EQ(told(machine, {"", 1}, {{"bond0", 100}, {"node", 1}}), "node* same NUMA node");
}

}  // namespace
}  // namespace plait::comm::hardware
