// Through the C API.
#include <bit>
#include <thread>

#include "comm/api/ranks.h"
#include "comm/net/strangers.h"
#include "comm/process.h"
#include "comm/transfer/messages.h"
#include "plait/transfer.h"

namespace plait::comm {
namespace {

using PieceList = std::vector<plait_piece_t>;

class Worker {
 public:
  explicit Worker(const char* name, Duration timeout = kPatience) {
    EXPECT_OK(plait_engine_create(&engine, name, PLAIT_REACH_THIS_HOST, timeout.count()));
    EXPECT_OK(plait_engine_address(engine, &address));
  }
  ~Worker() { EXPECT_OK(plait_engine_destroy(engine)); }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  plait_key_t offer(std::string& memory) const {
    plait_key_t key{};
    EXPECT_OK(plait_engine_register(engine, memory.data(), memory.size(), nullptr, &key));
    return key;
  }
  plait_peer_t connect(const std::string& other) const {
    plait_peer_t peer = 0;
    EXPECT_OK(plait_engine_connect(engine, other.c_str(), &peer));
    return peer;
  }
  plait_transfer_t write(plait_peer_t peer, const PieceList& pieces,
                         const std::string& notice = "") const {
    plait_transfer_t transfer = nullptr;
    EXPECT_OK(plait_engine_write(engine, peer, pieces.data(), pieces.size(), notice.data(),
                                 notice.size(), &transfer));
    return transfer;
  }
  plait_transfer_t read(plait_peer_t peer, const PieceList& pieces) const {
    plait_transfer_t transfer = nullptr;
    EXPECT_OK(plait_engine_read(engine, peer, pieces.data(), pieces.size(), &transfer));
    return transfer;
  }
  plait_transfer_t notify(plait_peer_t peer, const std::string& notice) const {
    plait_transfer_t transfer = nullptr;
    EXPECT_OK(plait_engine_notify(engine, peer, notice.data(), notice.size(), &transfer));
    return transfer;
  }
  std::pair<plait_peer_t, std::string> receive(Duration timeout = kPatience) const {
    plait_peer_t peer = 0;
    const void* notice = nullptr;
    size_t bytes = 0;
    EXPECT_OK(plait_engine_receive(engine, timeout.count(), &peer, &notice, &bytes));
    return {peer, std::string(static_cast<const char*>(notice), bytes)};
  }

  plait_engine_t engine = nullptr;
  const char* address = "";
};

plait_piece_t all_of(std::string& memory, plait_key_t key, uint64_t offset = 0) {
  return {memory.data(), memory.size(), nullptr, key, offset};
}

class TransferEngine : public testing::Test {
 protected:
  std::string region = random_bytes(5'000'003, 1);
  Worker near{"near"}, far{"far"};
  const plait_key_t key = far.offer(region);
  const plait_peer_t peer = near.connect(far.address);
};

TEST_F(TransferEngine, MovesPiecesOfEverySizeBetweenRegions) {
  std::string other(region.size(), 0), data = random_bytes(region.size(), 2), fetched = other;
  std::array expected = {region, other};
  const std::array keys = {key, far.offer(other)};
  PieceList writes, reads;
  std::mt19937 random(3);
  for (size_t at = 0, bytes = 0; at < data.size(); at += bytes) {
    const size_t index = writes.size();
    bytes = std::min<size_t>(data.size() - at,
                             index == 900 ? 2'500'000 : random() % (index % 9 == 0 ? 20'000 : 40));
    const size_t offset = data.size() - at - bytes;
    writes.push_back({&data[at], bytes, nullptr, keys[index % 2], offset});
    reads.push_back({&fetched[at], bytes, nullptr, keys[index % 2], offset});
    std::copy_n(&data[at], bytes, &expected[index % 2][offset]);
  }
  plait_transfer_t write = near.write(peer, writes, "landed"), read = near.read(peer, reads);
  EXPECT_EQ(far.receive().second, "landed");
  EXPECT_TRUE(region == expected[0] && other == expected[1]);
  EXPECT_OK(plait_transfer_wait(read));
  int done = 0;
  EXPECT_OK(plait_transfer_test(write, &done));
  EXPECT_EQ(done, 1);
  EXPECT_OK(plait_transfer_wait(write));
  EXPECT_TRUE(fetched == data);
  EXPECT_OK(plait_transfer_wait(near.read(peer, {})));
}

TEST_F(TransferEngine, BothEndsStartTransfersAndNoticesKeepTheirOrder) {
  EXPECT_OK(plait_transfer_wait(near.notify(peer, std::string(PLAIT_LONGEST_NOTICE, 'n'))));
  const auto [back, longest] = far.receive();
  EXPECT_EQ(longest.size(), PLAIT_LONGEST_NOTICE);
  std::string own(region.size(), 0), there = random_bytes(own.size(), 4), here = region;
  std::vector transfers = {far.write(back, {all_of(here, near.offer(own))}),
                           near.write(peer, {all_of(there, key)})};
  for (int count = 0; count < 200; ++count) {
    transfers.push_back(far.notify(back, concat(count)));
  }
  for (int count = 0; count < 200; ++count) {
    EXPECT_EQ(near.receive(), std::pair(peer, concat(count)));
    EXPECT_TRUE(count > 0 || own == here);
  }
  for (plait_transfer_t transfer : transfers) {
    EXPECT_OK(plait_transfer_wait(transfer));
  }
  EXPECT_TRUE(region == there);
  EXPECT_EQ(near.receive(Duration(0)).first, 0);
}

TEST_F(TransferEngine, OneBadPieceStopsAllOfItsTransfer) {
  const std::string before = region;
  std::string good(2'000'000, 'g'), bad(8, 'b'), spare = bad;
  const plait_key_t stale = far.offer(spare);
  EXPECT_OK(plait_engine_deregister(far.engine, &stale));
  expect_refusal(plait_engine_deregister(far.engine, &stale), "has no region with that key");
  plait_key_t wrong = key;
  wrong.bytes[15] ^= 1;
  const std::string unknown = "Piece 1 has a key that 'far' at 127.0.0.1:";
  for (const auto& [piece, phrase] : std::vector<std::pair<plait_piece_t, std::string>>{
           {all_of(bad, wrong), unknown},
           {all_of(bad, stale), unknown},
           {all_of(bad, key, 4'999'996),
            "Piece 1 has 8 bytes at offset 4999996, but its region on"},
           {all_of(bad, key, UINT64_MAX - 3), " has 5000003 bytes. Nothing was moved."}}) {
    const PieceList pieces = {all_of(good, key), piece};
    expect_refusal(plait_transfer_wait(near.write(peer, pieces, "never")), phrase);
    expect_refusal(plait_transfer_wait(near.read(peer, pieces)), phrase);
  }
  EXPECT_TRUE(region == before && good == std::string(good.size(), 'g') && bad == "bbbbbbbb");
  EXPECT_OK(plait_transfer_wait(near.write(peer, {all_of(bad, key, 4'999'995)}, "now")));
  EXPECT_EQ(far.receive().second, "now");
}

TEST_F(TransferEngine, RefusesBadArguments) {
  plait_engine_t engine = nullptr;
  expect_refusal(plait_engine_create(&engine, "a\nb", 0, 1), "1 to 64 printable");
  expect_refusal(plait_engine_create(&engine, nullptr, 2, 1), "There is no reach 2.");
  expect_refusal(plait_engine_create(&engine, nullptr, 0, 0), "The timeout is 0 ms.");
  plait_peer_t other = 0;
  expect_refusal(plait_engine_connect(near.engine, "host:80", &other),
                 "These 7 characters are not an engine's address");
  plait_transfer_t transfer = nullptr;
  const auto read = [&](plait_peer_t from, const plait_piece_t& piece, size_t count = 1) {
    return plait_engine_read(near.engine, from, &piece, count, &transfer);
  };
  expect_refusal(read(9, {}), "This engine has no peer 9.");
  expect_refusal(read(peer, {}, PLAIT_MOST_PIECES + 1), "at most 65536 pieces, not 65537.");
  expect_refusal(read(peer, {nullptr, 8, nullptr, key, 0}), "The memory of 8 bytes is null.");
  expect_refusal(read(peer, {&other, SIZE_MAX, nullptr, key, 0}), "Check the size of piece 0");
  expect_refusal(plait_engine_notify(near.engine, peer, "", 0, &transfer), "The notice is empty.");
  expect_refusal(plait_engine_notify(near.engine, peer, "", PLAIT_LONGEST_NOTICE + 1, &transfer),
                 "at most 1048576 bytes");
  expect_refusal(plait_transfer_wait(transfer), "`transfer` is null.");
}

TEST_F(TransferEngine, MemoryMayBeFreedAsSoonAsItIsDeregistered) {
  std::string source(region.size(), 's'), fetched = source;
  for (int round = 0; round < 6; ++round) {
    auto memory = std::make_unique<std::string>(region);
    const plait_key_t brief = far.offer(*memory);
    const std::array transfers = {
        near.write(peer, {all_of(source, brief)}, "go"), near.read(peer, {all_of(fetched, brief)}),
        near.write(peer, {all_of(source, brief)}), near.read(peer, {all_of(fetched, brief)})};
    far.receive();
    std::this_thread::sleep_for(Duration(round));
    EXPECT_OK(plait_engine_deregister(far.engine, &brief));
    memory.reset();
    for (plait_transfer_t transfer : transfers) {
      EXPECT_LE(plait_transfer_wait(transfer), PLAIT_ERROR_USAGE);
    }
  }
  EXPECT_OK(plait_engine_check(near.engine, peer));
}

TEST_F(TransferEngine, StrangersDoNoHarm) {
  auto address = transfer::EngineAddress::parse(far.address);
  const Hello hello{.channel = Channel::kPointToPoint};
  const Strangers strangers(address.endpoint, hello);
  strangers.expect_talkers_dropped();
  std::vector endpoints = {address.endpoint};
  const Socket babbler = dial(endpoints, hello, address.token, deadline_after(kPatience)).socket;
  EXPECT_EQ(babbler.send(random_bytes(999, 5)).bytes, 999);
  address.token = Token::random();
  plait_peer_t refused = 0;
  expect_error(plait_engine_connect(near.engine, address.text().c_str(), &refused),
               PLAIT_ERROR_PEER_LOST, "No engine takes this address at 127.0.0.1:");
  for (const plait_peer_t each : {peer, near.connect(far.address)}) {
    EXPECT_OK(plait_transfer_wait(near.notify(each, "well")));
    EXPECT_EQ(far.receive().second, "well");
  }
}

TEST_F(TransferEngine, BothEndsLearnThatAConnectionHasEnded) {
  EXPECT_OK(plait_transfer_wait(near.notify(peer, "last")));
  EXPECT_OK(plait_engine_disconnect(near.engine, peer));
  expect_refusal(plait_transfer_wait(near.notify(peer, "late")), "disconnected from 'far' at");
  EXPECT_EQ(near.receive(), std::pair(peer, std::string()));
  const auto [back, last] = far.receive();
  EXPECT_EQ(last, "last");
  EXPECT_EQ(far.receive(), std::pair(back, std::string()));
  expect_error(plait_engine_check(far.engine, back), PLAIT_ERROR_PEER_LOST, "Lost 'near' at ");
}

TEST(TransferWorkers, ADeathOrAFreezeFailsOnlyItsOwnTransfers) {
  const std::array names = {"dying", "frozen", "sound"};
  Job(4, [&](SharedStore& store, const Group& group) {
    std::string memory(8'000'000, 'm');
    if (group.rank < 3) {
      const Worker own(names.at(group.rank));
      const std::string key = std::bit_cast<Token>(own.offer(memory)).text();
      store.set(concat("key", group.rank), key);
      store.set(concat("process", group.rank), Process::current().text());
      store.set(concat("address", group.rank), own.address);
      store.await("over");
      return;
    }
    auto own = std::make_unique<Worker>("decoder");
    const Worker hasty("hasty", Duration(500));
    std::array<plait_peer_t, 3> peers = {};
    std::array<plait_transfer_t, 3> writes = {};
    const auto process_of = [&](int rank) {
      return Process::parse(store.await(concat("process", rank)));
    };
    for (const int rank : {0, 1, 2}) {
      peers[rank] = own->connect(store.await(concat("address", rank)));
    }
    std::array<plait_peer_t, 3> hurried = {};
    for (const int rank : {1, 2}) {  // A busy machine may need several attempts.
      const std::string address = store.await(concat("address", rank));
      for (const auto start = Clock::now();
           plait_engine_connect(hasty.engine, address.c_str(), &hurried[rank]) != PLAIT_SUCCESS;) {
        ASSERT_LT(Clock::now() - start, kPatience);
      }
    }
    for (const int rank : {0, 1}) {
      kill(process_of(rank).pid, SIGSTOP);
      for (const auto start = Clock::now(); process_of(rank).state() != Process::State::kStopped;) {
        ASSERT_LT(Clock::now() - start, kPatience);
        pause_polling(start);
      }
    }
    for (const int rank : {0, 1, 2}) {
      const auto key = std::bit_cast<plait_key_t>(*Token::parse(store.await(concat("key", rank))));
      writes[rank] = own->write(peers[rank], {all_of(memory, key)});
    }
    kill(process_of(0).pid, SIGKILL);
    EXPECT_OK(plait_transfer_wait(writes[2]));
    expect_error(plait_transfer_wait(writes[0]), PLAIT_ERROR_PEER_LOST, "[write] Lost 'dying' at ");
    expect_error(plait_transfer_wait(hasty.notify(hurried[1], "anyone?")), PLAIT_ERROR_TIMEOUT,
                 "[notify] Waited 0.5 s for 'frozen' at ");
    EXPECT_OK(plait_engine_check(hasty.engine, hurried[2]));
    EXPECT_OK(plait_transfer_wait(own->notify(peers[2], "still here")));
    own.reset();
    expect_error(plait_transfer_wait(writes[1]), PLAIT_ERROR_OTHER,
                 "This engine was closed before 'frozen' at ");
    store.set("over", "");
  }).expect({2, 3}, {"ok"});
}

TEST_F(TransferEngine, DeviceMemoryIsStaged) {
  std::string fetched(region.size(), 0);
  plait_device_t device = nullptr;
  void *own = nullptr, *theirs = nullptr;
  plait_key_t on_device{};
  ASSERT_EQ(plait_device_open(&device, "host", 0), PLAIT_SUCCESS);
  EXPECT_OK(plait_device_alloc(device, region.size(), &own));
  EXPECT_OK(plait_device_alloc(device, region.size(), &theirs));
  EXPECT_OK(plait_engine_register(far.engine, theirs, region.size(), device, &on_device));
  const size_t most = region.size() - 7;
  for (plait_transfer_t transfer :
       {near.read(peer, {{own, most, device, key, 7}}),
        near.write(peer, {{own, most, device, on_device, 0},
                          {region.data(), 7, nullptr, on_device, most}}),
        near.read(peer, {all_of(fetched, on_device)})}) {
    EXPECT_OK(plait_transfer_wait(transfer));
  }
  EXPECT_TRUE(fetched == region.substr(7) + region.substr(0, 7));
  EXPECT_OK(plait_engine_deregister(far.engine, &on_device));
  EXPECT_OK(plait_device_free(device, own));
  EXPECT_OK(plait_device_free(device, theirs));
  EXPECT_OK(plait_device_close(device));
}

}  // namespace
}  // namespace plait::comm
