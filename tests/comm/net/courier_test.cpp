#include "comm/net/courier.h"

#include <deque>
#include <random>

#include "comm/net/tcp_job.h"

namespace plait::comm {
namespace {

using namespace std::chrono_literals;

// What a simulated link does with packets, in both directions.
struct Weather {
  double loss = 0;
  double disorder = 0;  // The share that is repeated, and the share that overtakes.
  bool is_reliable = false;
  int packets_in_a_tick = 8;
  int sent = 0;
};

class SimulatedRail final : public Rail {
 public:
  explicit SimulatedRail(Weather& weather) : weather_(weather), random_(++weather.sent) {}

  size_t longest_packet() const override { return 1400; }
  bool is_reliable() const override { return weather_.is_reliable; }
  std::optional<std::string> failure() const override { return std::nullopt; }
  pollfd watch() const override { return {}; }

  bool send(std::string_view packet) override {
    EXPECT_LE(packet.size(), longest_packet());
    if (leaving_.size() >= 20) {
      return false;
    }
    ++weather_.sent;
    for (int copies = happens(weather_.disorder) ? 2 : 1; copies > 0; --copies) {
      if (!happens(weather_.loss)) {
        leaving_.emplace(happens(weather_.disorder) ? leaving_.begin() : leaving_.end(), packet);
      }
    }
    return true;
  }

  std::optional<std::string_view> receive() override {
    if (arrived.empty()) {
      return std::nullopt;
    }
    current_ = std::move(arrived.front());
    arrived.pop_front();
    return current_;
  }

  void carry_to(SimulatedRail& other) {
    for (int i = 0; i < weather_.packets_in_a_tick && !leaving_.empty(); ++i) {
      other.arrived.push_back(std::move(leaving_.front()));
      leaving_.pop_front();
    }
  }

  std::deque<std::string> arrived;

 private:
  bool happens(double chance) { return std::bernoulli_distribution(chance)(random_); }

  Weather& weather_;
  std::minstd_rand random_;
  std::deque<std::string> leaving_;
  std::string current_;
};

// Two couriers that send each other `text` and then its end, in ticks of a millisecond.
class Swap {
 public:
  Swap(std::vector<Weather>& links, size_t channel, size_t bytes)
      : channel_(channel), text_(random_bytes(bytes, 1)), sides_{Side(links), Side(links)} {}

  // Returns the ticks that it took.
  int run(const std::function<void(int)>& before_tick = [](int) {}) {
    int tick = 0;
    for (; tick < 100'000 && !(is_done(sides_[0]) && is_done(sides_[1])); ++tick) {
      before_tick(tick);
      for (size_t side = 0; side < 2; ++side) {
        step(sides_[side], Clock::time_point((1 + tick) * 1ms));
        for (size_t rail = 0; rail < sides_[side].rails.size(); ++rail) {
          sides_[side].rails[rail]->carry_to(*sides_[1 - side].rails[rail]);
        }
      }
    }
    EXPECT_TRUE(sides_[0].got == text_ && sides_[1].got == text_);
    EXPECT_LT(tick, 100'000);
    return tick;
  }

  void deliver(size_t from, Clock::time_point now) {
    for (size_t rail = 0; rail < sides_[from].rails.size(); ++rail) {
      sides_[from].rails[rail]->carry_to(*sides_[1 - from].rails[rail]);
      sides_[1 - from].courier.receive(rail, now);
    }
  }

  Courier& courier(size_t side = 0) { return sides_[side].courier; }
  SimulatedRail& rail() { return *sides_[0].rails[0]; }

  bool reads = true;

 private:
  struct Side {
    explicit Side(std::vector<Weather>& links) : courier(make_rails(links)) {}

    std::vector<std::unique_ptr<Rail>> make_rails(std::vector<Weather>& links) {
      std::vector<std::unique_ptr<Rail>> owned;
      for (Weather& weather : links) {
        auto rail = std::make_unique<SimulatedRail>(weather);
        rails.push_back(rail.get());
        owned.push_back(std::move(rail));
      }
      return owned;
    }

    std::vector<SimulatedRail*> rails;
    Courier courier;
    std::string got;
  };

  bool is_done(Side& side) const {
    return side.courier.inflow(channel_).has_ended() &&
           side.courier.outflow(channel_).segments.empty();
  }

  void step(Side& side, Clock::time_point now) {
    Courier& courier = side.courier;
    for (size_t rail = 0; rail < courier.rails(); ++rail) {
      courier.receive(rail, now);
    }
    courier.expire(now);
    std::array<char, 997> buffer;
    for (size_t bytes = 0;
         reads && (bytes = courier.inflow(channel_).read(buffer.data(), 997)) > 0;) {
      side.got.append(buffer.data(), bytes);
    }
    const size_t written = courier.outflow(channel_).written;
    const size_t left = text_.size() - written;
    char* const rest = text_.data() + written;
    courier.write(channel_,
                  std::array{iovec{rest, left / 3}, iovec{rest + left / 3, left - left / 3}});
    if (left == 0) {
      courier.end(channel_);
    }
    courier.transmit(now);
  }

  size_t channel_;
  std::string text_;
  std::array<Side, 2> sides_;
};

constexpr size_t kNarrowChannel = 2;

TEST(Courier, MendsLossRepetitionAndDisorder) {
  for (const double loss : {0.0, 0.05, 0.4}) {
    for (const size_t channel : {size_t{0}, kNarrowChannel}) {
      std::vector<Weather> links = {{.loss = loss, .disorder = 0.1}, {.loss = loss / 2}};
      Swap(links, channel, 200'003).run();
    }
  }
}

TEST(Courier, SendsLittleMoreThanWasLost) {
  std::vector<Weather> clear = {{}};
  std::vector<Weather> lossy = {{.loss = 0.05}};
  Swap(clear, 0, 500'000).run();
  Swap(lossy, 0, 500'000).run();
  EXPECT_LT(clear[0].sent, 1.2 * 2 * 500'000 / 1336);
  EXPECT_LT(lossy[0].sent, clear[0].sent * 1.3);
}

TEST(Courier, RailsOfUnequalRatesAddUp) {
  std::vector<Weather> one = {{.is_reliable = true, .packets_in_a_tick = 2}};
  std::vector<Weather> two = {one[0], {.is_reliable = true, .packets_in_a_tick = 4}};
  EXPECT_GT(Swap(one, 0, 900'000).run(), 2.5 * Swap(two, 0, 900'000).run());
}

TEST(Courier, ADeadRailFallsSilentAndTheOtherCarriesAll) {
  for (const bool is_reliable : {false, true}) {
    std::vector<Weather> links(2, {.is_reliable = is_reliable});
    Swap swap(links, 0, 500'000);
    swap.run([&](int tick) { links[1].packets_in_a_tick = tick < 10 ? 8 : 0; });
    EXPECT_FALSE(swap.courier().is_silent(0));
    EXPECT_TRUE(swap.courier().is_silent(1));
  }
}

TEST(Courier, ALoneRailMayComeBackAndIsHardlyUsedMeanwhile) {
  std::vector<Weather> links = {{}};
  int before = 0;
  Swap(links, 0, 300'000).run([&](int tick) {
    links[0].loss = tick >= 10 && tick < 5000 ? 1 : 0;
    before = tick == 100 ? links[0].sent : before;
    EXPECT_TRUE(tick != 4999 || links[0].sent - before < 20);
  });
}

TEST(Courier, AReceiptCountsHoweverLateOrOnWhicheverRail) {
  for (const bool is_lost : {false, true}) {
    std::vector<Weather> links(2);
    Swap swap(links, 0, 0);
    swap.run();
    const auto now = Clock::time_point(1h);
    Courier& sender = swap.courier();
    Courier& receiver = swap.courier(1);
    std::array<char, 5> bytes = {};
    sender.write(1, std::array{iovec{bytes.data(), bytes.size()}});
    sender.transmit(now);
    swap.deliver(0, now);
    sender.expire(now + 1h);
    if (is_lost) {  // The next packet says that the bytes were read.
      links[0].loss = links[1].loss = 1;
      receiver.transmit(now);
      links[0].loss = links[1].loss = 0;
      receiver.inflow(1).read(bytes.data(), bytes.size());
      receiver.write(kNarrowChannel, std::array{iovec{bytes.data(), 1}});
      receiver.write(1, std::array{iovec{bytes.data(), 1}});
    }
    receiver.transmit(now);
    for (size_t rail = 0; is_lost && rail < 2; ++rail) {
      links[rail].packets_in_a_tick = sender.is_silent(rail) ? 0 : 8;
    }
    swap.deliver(1, now + 1h);
    EXPECT_TRUE(sender.outflow(1).segments.empty() && sender.outflow(1).due.empty()) << is_lost;
  }
}

TEST(Courier, ASenderStopsAtTheReceiversWindow) {
  std::vector<Weather> links = {{.loss = 0.2}};
  Swap swap(links, kNarrowChannel, 100'000);
  swap.run([&](int tick) {
    swap.reads = tick >= 500;
    EXPECT_TRUE(swap.reads || swap.courier().outflow(kNarrowChannel).written <= 32768);
  });
}

TEST(Courier, AnyPacketIsTakenOrRefused) {
  std::minstd_rand random(0);
  std::vector<Weather> links = {{}};
  Swap swap(links, 0, 0);
  int refused = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string& packet = swap.rail().arrived.emplace_back(random() % 100, '\0');
    for (int change = 0; change < 3 && !packet.empty(); ++change) {
      packet[random() % packet.size()] = static_cast<char>(random() % 2 == 0 ? 1 : random());
    }
    const auto now = Clock::time_point(trial * 1ms);
    refused += outcome_of([&] { swap.courier().receive(0, now); }) == "ok" ? 0 : 1;
    std::array<char, 7> buffer;
    swap.courier().inflow(0).read(buffer.data(), buffer.size());
    swap.courier().expire(now);
    swap.courier().transmit(now);
  }
  EXPECT_GT(refused, 1000);
  EXPECT_LT(refused, 2900);
}

}  // namespace
}  // namespace plait::comm
