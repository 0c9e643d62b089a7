#include "comm/net/interfaces.h"

#include "comm/net/tcp_job.h"

namespace plait::comm {
namespace {

using enum Scope;

Address address(const std::string& text) { return Address::parse(text).value(); }

// With a name that resolves to 127.0.1.1, as Debian sets it up.
std::vector<Interface> busy_host() {
  return {
      {.name = "lo", .address = address("::1"), .prefix = 128, .is_loopback = true},
      {.name = "lo", .address = address("127.0.1.1"), .prefix = 8, .is_loopback = true},
      {.name = "lo", .address = address("127.0.0.1"), .prefix = 8, .is_loopback = true},
      {.name = "docker0", .address = address("172.17.0.1"), .prefix = 16},
      {.name = "eth1", .address = address("192.0.2.9"), .prefix = 24, .is_up = false},
      {.name = "usb0", .address = address("169.254.3.1"), .prefix = 16},
      {.name = "ib0", .address = address("10.1.4.7"), .prefix = 22},
      {.name = "eth0", .address = address("fe80::7"), .prefix = 64, .has_default_route = true},
      {.name = "eth0", .address = address("fd00::7"), .prefix = 64, .has_default_route = true},
      {.name = "eth0", .address = address("10.0.0.7"), .prefix = 24, .has_default_route = true}};
}

std::string chosen(const std::vector<Interface>& all, Scope scope,
                   const std::optional<std::string>& setting = {}) {
  std::string text;
  const std::string outcome = outcome_of([&] {
    for (const Interface& interface : choose_interfaces(all, scope, setting)) {
      text += concat(interface.address, ' ');
    }
  });
  return outcome == "ok" ? text : outcome;
}

TEST(Interfaces, TheRoutedOneComesFirstAndLoopbackNever) {
  for (const Scope scope : {kNetwork, kNetworkOrLoopback}) {
    EXPECT_EQ(chosen(busy_host(), scope), "10.0.0.7 fd00::7 10.1.4.7 172.17.0.1 ");
  }
}

TEST(Interfaces, AskingForTheNearestNamesNoInterface) {
  EXPECT_EQ(chosen(busy_host(), kNetwork, "nearest"), chosen(busy_host(), kNetwork));
  EXPECT_EQ(chosen(busy_host(), kLoopback, "nearest"), "127.0.0.1 ");
}

TEST(Interfaces, OneHostUsesLoopbackAlone) {
  EXPECT_EQ(chosen(busy_host(), kLoopback), "127.0.0.1 ");
  EXPECT_EQ(chosen({busy_host().front(), busy_host().back()}, kLoopback), "::1 ");
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "Found no loopback interface",
                      chosen({busy_host().back()}, kLoopback));
}

TEST(Interfaces, AHostWithOnlyLoopbackNamesTheSetting) {
  const std::vector all = {busy_host()[2], busy_host()[4], busy_host()[7]};
  EXPECT_EQ(chosen(all, kNetworkOrLoopback), "127.0.0.1 ");
  EXPECT_EQ(chosen(all, kNetwork),
            "UsageError [connect] Found no interface that reaches other hosts. This host has lo "
            "(127.0.0.1), eth1 (192.0.2.9, down), eth0 (fe80::7, link-local). Bring one up, or set "
            "PLAIT_INTERFACE to the name or address to use.");
}

TEST(Interfaces, TheSettingTakesANameOrAnAddress) {
  EXPECT_EQ(chosen(busy_host(), kLoopback, "eth0"), "10.0.0.7 fd00::7 ");
  EXPECT_EQ(chosen(busy_host(), kNetwork, "fd00:0::7"), "fd00::7 ");
  EXPECT_EQ(chosen(busy_host(), kNetwork, "usb0"), "169.254.3.1 ");
  for (const char* bad : {"eth", "eth1", "fe80::7", "10.0.0.8", "localhost"}) {
    const std::string error = chosen(busy_host(), kNetwork, bad);
    EXPECT_TRUE(error.starts_with(concat("UsageError [connect] PLAIT_INTERFACE=", bad, " is not")));
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "ib0 (10.1.4.7)", error);
  }
}

std::string ordered(const std::vector<std::string>& addresses, const std::vector<Interface>& own) {
  std::vector<OfferedEndpoint> offers;
  offers.reserve(addresses.size());
  for (const std::string& text : addresses) {
    offers.push_back({{address(text), 80}, text.starts_with("172.")});
  }
  std::string text;
  for (const Endpoint& endpoint : order_offers(offers, own)) {
    text += concat(endpoint, ' ');
  }
  return text;
}

TEST(Interfaces, ANetworkThatReachedOnePeerIsTriedFirstForTheNext) {
  std::vector<Endpoint> endpoints = {
      {address("10.8.0.3"), 80}, {address("fd07::3"), 80}, {address("10.7.0.3"), 80}};
  prefer_alike(endpoints, std::nullopt);
  EXPECT_EQ(endpoints[0].address, address("10.8.0.3"));
  prefer_alike(endpoints, address("10.7.0.2"));
  EXPECT_EQ(endpoints[0].address, address("10.7.0.3"));
  EXPECT_EQ(endpoints[1].address, address("10.8.0.3"));
}

TEST(Interfaces, APeerIsTriedFirstOnASharedSubnet) {
  EXPECT_EQ(ordered({"10.1.8.1", "172.17.0.1", "172.17.0.2", "192.0.2.1", "10.1.7.1"}, busy_host()),
            "10.1.7.1:80 10.1.8.1:80 192.0.2.1:80 172.17.0.2:80 172.17.0.1:80 ");
  EXPECT_EQ(ordered({"10.0.0.1", "fd01::1"}, {busy_host()[2], busy_host()[8]}),
            "[fd01::1]:80 10.0.0.1:80 ");
}

}  // namespace
}  // namespace plait::comm
