#include "comm/topology/findings.h"

#include "comm/topology/lines.h"

namespace plait::comm::hardware {
namespace {

TEST(Apart, WhateverBecomesOfTheChildIsAFinding) {
  const auto fate_of = [](const std::function<Findings()>& check, Duration patience = kPatience) {
    return lines_of(check_apart("x", patience, check));
  };
  EXPECT_EQ(fate_of([] { return Findings{{"a \"b\"", "c\nd", true}, {"", "e"}}; }),
            "! a \"b\": c\nd\n: e\n");
  EXPECT_EQ(fate_of([] { return Findings(); }), "");
  EXPECT_EQ(fate_of([]() -> Findings { fail("test", "No."); }), "! x: [test] No.\n");
  const std::string end = " when it was tried. Check its library and driver.\n";
  EXPECT_EQ(fate_of([]() -> Findings { abort(); }), "! x: crashed (Aborted)" + end);
  EXPECT_EQ(fate_of([]() -> Findings { _exit(0); }), "! x: exited with status 0" + end);
  EXPECT_EQ(fate_of([]() -> Findings { _exit(pause()); }, kBrief), "! x: hung for 0.2 s" + end);
}

TEST(Findings, AdaptorsAreGroupedAndOnlyACrashIsAProblem) {
  std::vector<Shipped> adaptors = {{PLAIT_DEVICE_ADAPTOR, "host"},
                                   {PLAIT_NETWORK_ADAPTOR, "udp"},
                                   {PLAIT_NETWORK_ADAPTOR, "x", "absent", "libx-dev"},
                                   {PLAIT_NETWORK_ADAPTOR, "y", "absent", "libx-dev"}};
  for (const char* name : {"a", "lib1", "old", "older", "crash", "b", "lib2"}) {
    adaptors.push_back({PLAIT_LIBRARY_ADAPTOR, name});
  }
  const auto trial = [](const Shipped& each) {
    if (!each.module.empty()) {
      load_module(each.module, each.needs);
    } else if (each.name.starts_with("lib")) {
      const SharedObject absent({concat(each.name, ".so.2")}, "Install it.");
    } else if (each.name == "crash") {
      abort();
    }
    require(!each.name.starts_with("old"), "test", "It is too old.");
    return each.kind == PLAIT_LIBRARY_ADAPTOR ? "" : try_adaptor(each);
  };
  EXPECT_EQ(lines_of(examine_adaptors(adaptors, kPatience, trial)),
            "device adaptors: host (1)\n"
            "library adaptors: a, b\n"
            "network adaptors: udp\n"
            "not built: x, y. Install libx-dev, and rebuild Plait.\n"
            "library missing: lib1 (lib1.so.2), lib2 (lib2.so.2)\n"
            "old, older: It is too old.\n"
            "! crash: crashed (Aborted) when it was tried. Check its library and driver.\n");
}

}  // namespace
}  // namespace plait::comm::hardware
