// The protocol, one step at a time, on pipes in memory.
#include "comm/transfer/connection.h"

#include "comm/net/tcp_job.h"

namespace plait::comm::transfer {
namespace {

/// Holds only a little, so that every message is cut up.
class NarrowPipe final : public Pipe {
 public:
  static constexpr size_t kRoom = 101;

  NarrowPipe(std::string& in, std::string& out) : in_(in), out_(out) {}

  Moved send(std::span<const iovec> pieces) const override {
    Moved moved;
    for (const iovec& piece : pieces) {
      moved.bytes += send({static_cast<const char*>(piece.iov_base), piece.iov_len}).bytes;
    }
    return moved;
  }
  Moved send(std::string_view bytes) const override {
    bytes = bytes.substr(0, kRoom - out_.size());
    out_ += bytes;
    return {bytes.size()};
  }
  Moved receive(void* memory, size_t bytes) const override {
    bytes = in_.copy(static_cast<char*>(memory), bytes);
    in_.erase(0, bytes);
    return {bytes};
  }
  pollfd watch(short events) const override { return {-1, events, 0}; }
  Delivery delivery() const override { return Delivery::kAssured; }
  void shut_down(int /*directions*/) const override {}
  bool has_data_in_flight() const override { return false; }

 private:
  std::string& in_;
  std::string& out_;
};

Extent extent_in(std::string& bytes) {
  return {reinterpret_cast<std::byte*>(bytes.data()), bytes.size()};
}

class TransferProtocol : public testing::Test {
 protected:
  TransferProtocol() {
    far_depot.regions.emplace(key.bytes, Depot::Region{extent_in(region)});
    pump(2);
  }

  void pump(int turns) {
    for (int turn = 0; turn < turns; ++turn) {
      near.pump();
      far.pump();
    }
  }

  std::shared_ptr<Transfer> start(Kind kind, std::string& bytes, const std::string& notice = "") {
    auto transfer = std::make_shared<Transfer>("test", nullptr);
    Payload payload;
    payload.add(extent_in(bytes));
    near.start({kind, {{{key, 0, bytes.size()}}, notice}, payload, transfer});
    return transfer;
  }

  std::string outcome(const std::shared_ptr<Transfer>& transfer) {
    pump(100);
    return transfer->is_done() ? outcome_of([&] { transfer->wait(); }) : "unfinished";
  }

  void deregister() { *far_depot.regions.extract(key.bytes).mapped().is_registered = false; }

  const Token key = Token::random();
  std::string region = random_bytes(3000, 1), local = random_bytes(3000, 2), there, back;
  Depot near_depot{"near", kPatience}, far_depot{"far", kPatience};
  Connection near{near_depot, 1, std::make_unique<NarrowPipe>(back, there), "here"};
  Connection far{far_depot, 1, std::make_unique<NarrowPipe>(there, back), "there"};
};

TEST_F(TransferProtocol, ANoticeFollowsItsDataAndAWriteFollowsARead) {
  const std::string before = region;
  std::string fetched(region.size(), 0);
  const auto read = start(Kind::kRead, fetched), write = start(Kind::kWrite, local, "news");
  for (int turn = 0; turn < 100 && far_depot.notices.empty(); ++turn) {
    pump(1);
  }
  EXPECT_EQ(far_depot.notices.at(0).text, "news");
  EXPECT_TRUE(region == local && fetched == before);
  EXPECT_EQ(outcome(read) + outcome(write), "okok");
}

TEST_F(TransferProtocol, DeregisteringStopsAWriteAndWithholdsItsNotice) {
  const auto write = start(Kind::kWrite, local, "news");
  pump(5);
  deregister();
  const std::string then = region;
  EXPECT_EQ(outcome(write),
            "UsageError [test] A region on 'far' at here was deregistered during the transfer, of "
            "which a part may have been moved. Deregister it later.");
  EXPECT_TRUE(region == then && region.starts_with(local.substr(0, 100)) && region != local);
  EXPECT_TRUE(far_depot.notices.empty() && !near.fault());
}

TEST_F(TransferProtocol, DeregisteringStopsARead) {
  const auto read = start(Kind::kRead, local);
  pump(5);
  deregister();
  std::ranges::fill(region, 's');
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "was deregistered during", outcome(read));
  EXPECT_EQ(local.find("ssss"), std::string::npos);
  EXPECT_FALSE(near.fault());
}

TEST_F(TransferProtocol, AFullMailboxRefusesTheWholeWrite) {
  far_depot.notice_bytes = Depot::kMostNoticeBytes;
  const std::string before = region;
  EXPECT_EQ(outcome(start(Kind::kWrite, local, "news")),
            "Error [test] Too many notices wait on 'far' at here: the limits are 65536 and 64 MiB. "
            "Nothing was moved. Have it receive them.");
  EXPECT_TRUE(region == before);
}

TEST_F(TransferProtocol, AnAnswerBeforeItsRequestHasLeftEndsTheConnection) {
  const auto write = start(Kind::kWrite, local);
  pump(2);
  back = encode({.kind = Kind::kReply});
  EXPECT_EQ(outcome(write),
            "Error [test] Ended the connection to 'far' at here. It sent what makes no sense. Run "
            "the same version of Plait on both.");
}

TEST_F(TransferProtocol, MutatedMessagesTouchOnlyWhatTheyHaveAKeyFor) {
  const Body two{{{key, 0, 8}, {key, 24, 8}}};
  const std::string sound = encode({.kind = Kind::kName}, {.text = "fuzz"}) +
                            encode({.kind = Kind::kWrite, .bytes = 16}, {two.places, "news"}) +
                            std::string(16, 'w') + encode({.kind = Kind::kRead, .bytes = 16}, two) +
                            encode({.kind = Kind::kData, .bytes = 16}) + std::string(16, 'd') +
                            encode({.kind = Kind::kReply});
  std::mt19937 random(12);
  int refused = 0, completed = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string bytes = sound, in, out, memory(128, '.');
    for (int change = 0; change < round % 4; ++change) {
      const size_t at = random() % bytes.size();
      const std::array<char, 4> values = {0, -1, static_cast<char>(random()),
                                          static_cast<char>(bytes[at] + 1)};
      bytes.replace(at, random() % 8 == 0 ? random() % 9 : 1, 1, values[random() % 4]);
    }
    std::byte* const base = extent_in(memory).data;
    far_depot.regions.at(key.bytes).extent = {base + 16, 32};
    Connection victim(far_depot, 2, std::make_unique<NarrowPipe>(in, out), "fuzz");
    const auto read = std::make_shared<Transfer>("test", nullptr);
    Payload payload;
    payload.add({base + 80, 16});
    victim.start({Kind::kRead, two, payload, read});
    for (size_t fed = 0, step = 0; fed < bytes.size(); fed += step) {
      in += bytes.substr(fed, step = 1 + random() % 60);
      victim.pump();
      out.clear();
    }
    const std::string rest = memory.substr(0, 16) + memory.substr(48, 32) + memory.substr(96);
    ASSERT_EQ(rest, std::string(80, '.')) << "in round " << round;
    const bool is_whole = read->is_done() && outcome_of([&] { read->wait(); }) == "ok";
    ASSERT_TRUE(is_whole || round % 4 != 0) << "in round " << round;
    refused += victim.fault() ? 1 : 0;
    completed += is_whole ? 1 : 0;
  }
  EXPECT_GT(refused, 1000);
  EXPECT_GT(completed, 900);
}

}  // namespace
}  // namespace plait::comm::transfer
