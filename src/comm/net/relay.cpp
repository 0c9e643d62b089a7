#include "comm/net/relay.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace plait::comm {

class Relay::End final : public Pipe {
 public:
  End(Relay& relay, Convoy& convoy, size_t channel)
      : relay_(relay), convoy_(convoy), channel_(channel) {}

  Moved send(std::span<const iovec> pieces) const override {
    const Turn turn(*this);
    return convoy_.send(channel_, pieces);
  }
  Moved send(std::string_view bytes) const override {
    return send(std::array{iovec{const_cast<char*>(bytes.data()), bytes.size()}});
  }
  Moved receive(void* memory, size_t bytes) const override {
    const Turn turn(*this);
    return convoy_.receive(channel_, memory, bytes);
  }
  pollfd watch(short events) const override {
    const Turn turn(*this);
    return convoy_.watch(channel_, events);
  }
  Delivery delivery() const override {
    const Turn turn(*this);
    return convoy_.delivery(channel_);
  }
  void shut_down(int directions) const override {
    const Turn turn(*this);
    convoy_.shut_down(channel_, directions);
  }
  bool has_data_in_flight() const override { return delivery() == Delivery::kUnderWay; }

 private:
  // Holds the lock, and then wakes the thread if that has something new to wait for.
  class Turn {
   public:
    explicit Turn(const End& end)
        : end_(end), lock_(end.relay_.mutex_), was_held_up_(end.convoy_.held_up()) {}
    ~Turn() {
      if (end_.convoy_.deadline() < end_.relay_.wakes_at_ ||
          (end_.convoy_.held_up() & ~was_held_up_) != 0) {
        end_.relay_.wakes_at_ = Clock::time_point::min();
        end_.relay_.work_.ring();
      }
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

   private:
    const End& end_;
    std::scoped_lock<std::mutex> lock_;
    unsigned was_held_up_;
  };

  Relay& relay_;
  Convoy& convoy_;
  size_t channel_;
};

Relay::Relay(Rendezvous& rendezvous, const std::vector<int>& peers, const Wiring& wiring)
    : network_(std::make_shared<Network>(wiring.network)), mutex_(network_->mutex) {
  auto junctions = connect_junctions(rendezvous, peers, wiring, *network_);
  try {
    rendezvous.step("rails", [&] {
      for (auto& [peer, own] : junctions) {
        add(peer, std::move(own), rendezvous.group().name(peer));
      }
      if (network_->can_read()) {
        memory_.emplace(network_, wiring.device, haulers_, work_);
      }
      thread_ = std::thread([this] { serve(); });
      await_links(rendezvous.group(), deadline_after(own_share_of(rendezvous.timeout())));
      return "";
    });
  } catch (...) {
    stop();
    throw;
  }
}

Relay::~Relay() { stop(); }

void Relay::add(int peer, std::vector<Junction> junctions, const std::string& name) {
  std::vector<Route> routes;
  std::vector<std::unique_ptr<NetworkLink>> twins;
  for (Junction& junction : junctions) {
    routes.push_back({std::move(junction.packets), std::move(junction.lifeline)});
    twins.push_back(std::move(junction.memory));
  }
  Convoy& convoy = convoys_.try_emplace(peer, std::move(routes), name).first->second;
  if (network_->can_read()) {
    haulers_.try_emplace(peer, std::move(twins), convoy);
  }
}

void Relay::stop() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  work_.ring();
  if (thread_.joinable()) {
    thread_.join();
  }
  const std::scoped_lock lock(mutex_);  // Any thread may deregister memory meanwhile.
  convoys_.clear();
  haulers_.clear();
}

std::unique_ptr<Pipe> Relay::pipe(int peer, Channel channel) {
  return std::make_unique<End>(*this, convoys_.at(peer), static_cast<size_t>(channel));
}

void Relay::serve() {
  pthread_setname_np(pthread_self(), "plait-relay");
  std::vector<pollfd> descriptors;
  for (std::unique_lock lock(mutex_); !is_stopping_;) {
    descriptors = {work_.watch()};
    auto deadline = deadline_after(std::chrono::hours(1));
    for (const auto& [peer, convoy] : convoys_) {
      convoy.watch_routes(descriptors);
      deadline = std::min(deadline, convoy.deadline());
    }
    for (const auto& [peer, hauler] : haulers_) {
      hauler.watch(descriptors);
      deadline = std::min(deadline, hauler.deadline());
    }
    wakes_at_ = deadline;
    lock.unlock();
    const auto left = std::chrono::ceil<Duration>(deadline - Clock::now());
    poll(descriptors.data(), descriptors.size(),
         static_cast<int>(std::max<int64_t>(0, left.count())));
    if (descriptors.front().revents != 0) {
      work_.clear();
    }
    lock.lock();
    auto polled = std::span(descriptors).subspan(1);
    for (auto& [peer, convoy] : convoys_) {
      convoy.serve(polled.first(convoy.descriptors()));
      polled = polled.subspan(convoy.descriptors());
    }
    for (auto& [peer, hauler] : haulers_) {
      if (hauler.serve(polled.first(hauler.descriptors()))) {
        memory_->news().ring();
      }
      polled = polled.subspan(hauler.descriptors());
    }
  }
}

void Relay::await_links(const Group& group, Clock::time_point deadline) {
  const auto start = Clock::now();
  for (const auto& [peer, convoy] : convoys_) {
    for (;; pause_polling(start)) {
      const std::scoped_lock lock(mutex_);
      const auto link = convoy.unproven_link();
      if (!link) {
        break;
      }
      if (convoy.is_gone()) {
        fail<PeerLost>("connect", "Lost ", group.name(peer), " before ", *link,
                       " carried a packet. Look at that rank's output.");
      }
      if (Clock::now() >= deadline) {
        fail("connect", "No packet arrives on ", *link,
             ". Check that the firewall lets them through.");
      }
    }
  }
}

}  // namespace plait::comm
