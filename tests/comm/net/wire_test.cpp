#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "comm/net/wire_fuzz.h"

namespace plait::comm {
namespace {

constexpr Call kWideCall{Collective::kReceive, DataType::kBool, Reduction::kXor, -1, 1ULL << 50};

Status some_status() {
  return {.presence = Status::Presence::kLeft,
          .entered = 11,
          .completed = 10,
          .current = kWideCall,
          .recent = {Call{}, kWideCall, Call{}},
          .failure = Failure{Failure::Kind::kDisagreement, "why"},
          .note = "meet me"};
}

std::string encode_header(const Header& header) {
  const auto bytes = encode(header);
  return {bytes.begin(), bytes.end()};
}

TEST(Wire, AHelloNeedsEveryBitOfItsMagicVersionAndToken) {
  const Token token = Token::random();
  const Hello hello{Channel::kControl, 1023, 7};
  const std::string bytes = encode(hello, token);
  EXPECT_EQ(bytes.size(), Hello::kBytes);
  EXPECT_EQ(decode_hello(bytes, token), hello);
  EXPECT_EQ(decode_hello(bytes, Token::parse(token.text()).value()), hello);
  for (size_t bit = 0; bit < 8 * bytes.size(); ++bit) {
    std::string changed = bytes;
    changed[bit / 8] ^= 1 << bit % 8;
    EXPECT_NE(decode_hello(changed, token), hello) << "bit " << bit;
  }
  EXPECT_FALSE(decode_hello(encode(Hello{Channel::kControl, 1024}, token), token));
}

TEST(Wire, AHeaderIsCheckedForItsLengthAndEnumerations) {
  const std::string bytes = encode_header({kWideCall, 3, 1001});
  EXPECT_EQ(decode_header(bytes, 1001).value().call, kWideCall);
  EXPECT_FALSE(decode_header(bytes, 1000));
  EXPECT_FALSE(decode_header(bytes.substr(0, bytes.size() - 1), 1001));
  constexpr std::array kCounts = {kCollectives, kMovedTypes, kReductions};
  for (size_t enumeration = 0; enumeration < kCounts.size(); ++enumeration) {
    std::string changed = bytes;
    changed[enumeration] = static_cast<char>(kCounts[enumeration]);
    EXPECT_FALSE(decode_header(changed, 1001));
  }
}

TEST(Wire, AnOverlongStatusIsCut) {
  Status status = some_status();
  status.recent.resize(Status::kMostRecent + 3);
  status.recent.back().count = 77;
  status.failure->text.resize(9999, 'f');
  status.note.resize(9999, 'n');
  const std::string bytes = encode(Bulletin{5, status});
  EXPECT_LE(bytes.size(), Bulletin::kLongest);
  const Status read = decode_bulletin(bytes).value().status.value();
  EXPECT_EQ(read.recent, std::vector(status.recent.begin() + 3, status.recent.end()));
  EXPECT_EQ(read.failure.value().text, status.failure->text.substr(0, Status::kLongestFailure));
  EXPECT_EQ(read.note, status.note.substr(0, Status::kLongestNote));
}

TEST(Wire, NoTruncatedOrPaddedMessageIsAccepted) {
  const auto expect_exact = [](const std::string& bytes, const auto& decode) {
    EXPECT_TRUE(decode(bytes));
    EXPECT_FALSE(decode(bytes + '\0'));
    for (size_t length = 0; length < bytes.size(); ++length) {
      EXPECT_FALSE(decode(bytes.substr(0, length))) << length << " bytes";
    }
  };
  expect_exact(encode(Bulletin{5, some_status()}), decode_bulletin);
  expect_exact(encode(StoreRequest{StoreRequest::Kind::kSet, 0, "key", "value"}), decode_request);
  expect_exact(encode(StoreReply{StoreReply::Kind::kLost, "text"}), decode_reply);
}

TEST(Wire, MutatedMessagesAreRefusedOrSound) {
  const std::vector<std::string> seeds = {
      encode(Hello{Channel::kPointToPoint, 2, 3}, kFuzzedToken),
      encode_header({kWideCall, 3, 1001}),
      encode(Bulletin{.stamp = 9}),
      encode(Bulletin{9, some_status()}),
      encode(StoreRequest{StoreRequest::Kind::kJoin, 4, "key", "value"}),
      encode(StoreReply{StoreReply::Kind::kMisused, "text"}),
      kFuzzedToken.text()};
  constexpr int kRounds = 10'000;
  std::mt19937 random(1);
  for (const std::string& seed : seeds) {
    EXPECT_GT(decode_every_way(seed), 0);
    int accepted = 0;
    for (int round = 0; round < kRounds; ++round) {
      std::string bytes = seed;
      for (int edits = 1 + round % 3; edits > 0 && !bytes.empty(); --edits) {
        const size_t place = random() % bytes.size();
        const size_t removed = random() % 4 == 0 ? random() % 5 : 1;
        const size_t added = random() % 4 == 0 ? random() % 5 : removed;
        const char byte = static_cast<char>(random() >> random() % 32);
        bytes.replace(place, removed, added, byte);
      }
      // In memory of its exact size, so that the address sanitizer sees a read past the end.
      const std::vector<char> exact(bytes.begin(), bytes.end());
      accepted += decode_every_way({exact.data(), exact.size()}) > 0 ? 1 : 0;
    }
    EXPECT_GT(accepted, 0);
    EXPECT_LT(accepted, kRounds);
  }
}

}  // namespace
}  // namespace plait::comm
