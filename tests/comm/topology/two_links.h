#pragma once

#include "comm/net/two_hosts.h"

namespace plait::comm {

/// Two hosts joined by "wire", on 10.7.0.0/24, and by "spare", on 10.8.0.0/24. They have one name.
class OnTwoLinks : public testing::Test {
 protected:
  void SetUp() override {
    if (!TwoHosts::are_possible()) {
      GTEST_SKIP() << "This needs network namespaces, veth and iproute2.";
    }
  }

  static void with_links(const std::function<void(const TwoHosts&)>& body) {
    Job(1, [&](SharedStore&, const Group&) {
      const TwoHosts hosts({"10.7.0.1/24", "10.7.0.2/24"});
      hosts.add_link("spare", {"10.8.0.1/24", "10.8.0.2/24"});
      body(hosts);
    }).expect_success();
  }
};

}  // namespace plait::comm
