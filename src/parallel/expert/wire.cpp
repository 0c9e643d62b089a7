#include "parallel/expert/wire.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <utility>

#include "backend/backend.h"
#include "comm/communicator.h"
#include "torch_versions.h"

namespace plait::parallel {
namespace {

constexpr std::array kLegs = {Leg::kOut, Leg::kBack};

template <class Item>
struct ByLeg : std::array<Item, kLegs.size()> {
  Item& operator()(Leg leg) { return (*this)[static_cast<size_t>(leg)]; }
  const Item& operator()(Leg leg) const { return (*this)[static_cast<size_t>(leg)]; }
};

class CollectiveWire final : public Wire {
 public:
  CollectiveWire(ProcessGroup group, const Routes& routes, const at::Tensor& row)
      : group_(std::move(group)), routes_(routes) {
    for (const Leg leg : kLegs) {
      landings_(leg) = row.new_empty({routes.received(leg, routes.rank()), row.numel()});
      works_(leg).resize(routes.held());
    }
  }

  at::Tensor landing(Leg leg) const override { return landings_(leg); }
  bool reuses_memory() const override { return false; }

  void send(Leg leg, int64_t expert, const at::Tensor& rows) override {
    const int rank = routes_.rank();
    std::vector<int64_t> sent;
    std::vector<int64_t> received;
    for (int peer = 0; peer < routes_.ranks(); ++peer) {
      sent.push_back(routes_.sent(leg, rank, expert, peer).size);
      received.push_back(routes_.received(leg, rank, expert, peer).size);
    }
    const auto input = rows_in(rows.view(at::kByte), routes_.sent(leg, rank, expert));
    const auto output =
        rows_in(landings_(leg).view(at::kByte), routes_.received(leg, rank, expert));
    works_(leg)[expert] =
        torch_versions::all_to_all(*group_, output, input, c10d::AllToAllOptions(), received, sent);
  }

  bool has_arrived(Leg leg, int64_t expert) override { return works_(leg)[expert]->isCompleted(); }
  void await(Leg leg, int64_t expert) override { works_(leg)[expert]->wait(); }
  void finish() override {}

 private:
  ProcessGroup group_;
  const Routes& routes_;
  ByLeg<at::Tensor> landings_;
  ByLeg<std::vector<c10::intrusive_ptr<c10d::Work>>> works_;
};

/// Each leg has a part of the window and a signal. A rank puts once for each expert and peer that
/// has rows, so a peer's n-th signal stands for the n-th of those.
class WindowWire final : public Wire {
 public:
  WindowWire(std::shared_ptr<comm::Communicator> peers, const Routes& routes, const at::Tensor& row,
             WireWindow& window, bool have_met)
      : peers_(std::move(peers)), routes_(routes), row_bytes_(row.nbytes()) {
    size_t bytes = 0;
    for (const Leg leg : kLegs) {
      offsets_(leg) = bytes;
      for (int rank = 0; rank < routes.ranks(); ++rank) {
        bytes = std::max(bytes, offsets_(leg) + routes.received(leg, rank) * row_bytes_);
      }
    }
    if (!window.window || window.window->bytes() < bytes) {
      window = {peers_->open_window(bytes + bytes / 4), {}};
      window.signals.fill(std::vector<uint64_t>(routes.ranks()));
    } else if (!have_met) {
      peers_->run(comm::Task::barrier());
    }
    window_ = window.window;
    for (const Leg leg : kLegs) {
      landings_(leg) =
          at::from_blob(window_->data() + offsets_(leg),
                        {routes.received(leg, routes.rank()), row.numel()}, row.options());
      for (int64_t expert = 0; expert < routes.held(); ++expert) {
        arrivals_(leg).push_back(waits_for(leg, expert, window.signals[static_cast<size_t>(leg)]));
      }
    }
  }

  /// The peers cannot end a pass that this rank leaves, and the puts read its memory.
  ~WindowWire() override {
    if (!is_finished_) {
      peers_->abort();
      peers_->drain();
    }
  }
  WindowWire(const WindowWire&) = delete;
  WindowWire& operator=(const WindowWire&) = delete;

  at::Tensor landing(Leg leg) const override { return landings_(leg); }
  bool reuses_memory() const override { return true; }

  /// Each rank starts with its next, so that no peer gets from all at once.
  void send(Leg leg, int64_t expert, const at::Tensor& rows) override {
    const int rank = routes_.rank();
    for (int turn = 1; turn < routes_.ranks(); ++turn) {
      const int peer = (rank + turn) % routes_.ranks();
      const at::Tensor part = rows_in(rows, routes_.sent(leg, rank, expert, peer));
      const size_t offset =
          offsets_(leg) + routes_.received(leg, peer, expert, rank).offset * row_bytes_;
      if (part.numel() > 0) {
        puts_.push_back(window_->start(comm::Access::put(part.const_data_ptr(), part.nbytes(), peer,
                                                         offset, static_cast<int>(leg))));
      }
    }
    rows_in(landings_(leg), routes_.received(leg, rank, expert, rank))
        .copy_(rows_in(rows, routes_.sent(leg, rank, expert, rank)));
  }

  bool has_arrived(Leg leg, int64_t expert) override {
    return std::ranges::all_of(arrivals_(leg)[expert], [&](const comm::Access& wait) {
      return window_->count(wait.peer, wait.counter) >= wait.value;
    });
  }
  void await(Leg leg, int64_t expert) override {
    for (const comm::Access& wait : arrivals_(leg)[expert]) {
      window_->run(wait);
    }
  }

  void finish() override {
    for (const auto& request : puts_) {
      peers_->wait(*request);
    }
    is_finished_ = true;
  }

 private:
  using Waits = std::vector<comm::Access>;

  Waits waits_for(Leg leg, int64_t expert, std::vector<uint64_t>& signals) const {
    Waits waits;
    for (int peer = 0; peer < routes_.ranks(); ++peer) {
      if (peer != routes_.rank() && routes_.received(leg, routes_.rank(), expert, peer).size > 0) {
        waits.push_back(comm::Access::wait(peer, static_cast<int>(leg), ++signals[peer]));
      }
    }
    return waits;
  }

  std::shared_ptr<comm::Communicator> peers_;
  const Routes& routes_;
  size_t row_bytes_;
  std::shared_ptr<comm::Window> window_;
  ByLeg<size_t> offsets_{};
  ByLeg<at::Tensor> landings_;
  ByLeg<std::vector<Waits>> arrivals_;
  std::vector<std::shared_ptr<comm::Request>> puts_;
  bool is_finished_ = false;
};

}  // namespace

std::unique_ptr<Wire> collective_wire(const ProcessGroup& group, const Routes& routes,
                                      const at::Tensor& row) {
  return std::make_unique<CollectiveWire>(group, routes, row);
}

std::unique_ptr<Wire> window_wire(const ProcessGroup& group, const Routes& routes,
                                  const at::Tensor& row, WireWindow& window, bool have_met) {
  auto peers = row.is_cpu() ? backend::communicator_of(*group->getBackend(at::kCPU)) : nullptr;
  return peers ? std::make_unique<WindowWire>(std::move(peers), routes, row, window, have_met)
               : nullptr;
}

}  // namespace plait::parallel
