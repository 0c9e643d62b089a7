#include "comm/net/convoy.h"

#include "comm/net/notices.h"

namespace plait::comm {
namespace {

class BrokenRail final : public Rail {
 public:
  size_t longest_packet() const override { return kLongestPacket; }
  bool is_reliable() const override { return true; }
  bool send(std::string_view /*packet*/) override { return true; }
  std::optional<std::string_view> receive() override { return std::nullopt; }
  std::optional<std::string> failure() const override { return "It broke."; }
  pollfd watch() const override { return {-1, 0, POLLERR}; }
};

// The poll that the convoy is given saw neither the rail's end nor the lifeline's.
TEST(Convoy, ARailThatFailsIsNamedUnlessItsPeerHasLeft) {
  for (const bool has_left : {false, true}) {
    const Notices notices;
    Job(1, [&](SharedStore&, const Group&) {
      notices.capture();
      const auto deadline = deadline_after(kPatience);
      const Socket listener = Socket::listen(Address::parse("127.0.0.1").value());
      std::vector<Route> routes(1);
      routes[0] = {std::make_unique<BrokenRail>(), Socket::connect(listener.endpoint(), deadline)};
      ASSERT_TRUE(poll_until(listener.watch(POLLIN), deadline));
      Socket peers_end = listener.accept();
      const pollfd lifeline = routes[0].lifeline.watch(POLLIN);
      Convoy convoy(std::move(routes), "rank 1");
      if (has_left) {
        peers_end = {};
        ASSERT_TRUE(poll_until(lifeline, deadline));
      }
      convoy.serve(std::vector<pollfd>(convoy.descriptors()));
      EXPECT_TRUE(convoy.is_gone());
    }).expect_success();
    EXPECT_EQ(notices.have("to rank 1 at 127.0.0.1 is given up: It broke."), !has_left);
  }
}

}  // namespace
}  // namespace plait::comm
