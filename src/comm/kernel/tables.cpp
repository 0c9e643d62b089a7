#include "comm/kernel/tables.h"

#include <algorithm>
#include <utility>

#include "comm/net/segment.h"

namespace plait::comm {
namespace {

namespace layout = kernel::layout;

static_assert(kernel::kSignals == kUserSignals && layout::kCounters <= kSignals);

/// The world, the node, and from each node the rank with the same place in it.
std::array<std::vector<int>, layout::kTeams> teams_of(const Topology& topology, int rank) {
  const std::vector<int>& nodes = topology.host_of;
  const auto own_place = std::count(nodes.begin(), nodes.begin() + rank, nodes[rank]);
  std::array<std::vector<int>, layout::kTeams> teams;
  auto& [world, node, across] = teams;
  std::vector<int> places(nodes.size());
  for (int peer = 0; peer < topology.ranks(); ++peer) {
    world.push_back(peer);
    if (nodes[peer] == nodes[rank]) {
      node.push_back(peer);
    }
    if (places[nodes[peer]]++ == own_place) {
      across.push_back(peer);
    }
  }
  return teams;
}

}  // namespace

KernelTables::KernelTables(const Window& window) {
  if (window.on_device() && !window.device()->can_map_host()) {
    fail<UsageError>("kernel_open", "Kernels on ", window.device()->name(),
                     " cannot reach the host's memory, so they cannot communicate. Use the calls "
                     "of plait/window.h on this rank; other ranks' kernels can still reach it.");
  }
  const int rank = window.rank();
  const int ranks = window.ranks();
  const size_t bytes = sizeof(layout::Desk) + ranks * (sizeof(layout::Route) + sizeof(uint64_t) +
                                                       layout::kTeams * sizeof(int32_t));
  const auto segment = std::make_shared<Segment>(Segment::create(bytes, bytes));
  segment->close_file();
  std::byte* const shown = show(window, {segment, segment->data()}, bytes);
  const auto for_kernels = [&]<class Item>(Item* item) {
    return reinterpret_cast<Item*>(shown + (reinterpret_cast<std::byte*>(item) - segment->data()));
  };
  desk_ = reinterpret_cast<layout::Desk*>(segment->data());
  auto* const routes = reinterpret_cast<layout::Route*>(desk_ + 1);
  is_open_ = reinterpret_cast<uint64_t*>(routes + ranks);
  auto* members = reinterpret_cast<int32_t*>(is_open_ + ranks);

  std::vector<Board*> boards(ranks);  // At the kernels' addresses, so never read here.
  for (int peer = 0; peer < ranks; ++peer) {
    if (const auto& board = window.mapping_of(peer).board) {
      boards[peer] = reinterpret_cast<Board*>(show(
          window, {board, reinterpret_cast<std::byte*>(board.get())}, Board::bytes_for(ranks)));
    }
  }
  const auto word = [](std::atomic<uint64_t>& at) { return reinterpret_cast<uint64_t*>(&at); };
  for (int peer = 0; peer < ranks; ++peer) {
    Board* const board = boards[peer];
    is_open_[peer] = 1;
    routes[peer] = {
        .data = reinterpret_cast<char*>(window.data_of(peer)),
        .outgoing = board != nullptr ? word(board->counter(rank, 0)) : nullptr,
        .incoming = word(boards[rank]->counter(peer, 0)),
        .is_open = board != nullptr ? word(board->is_open) : for_kernels(is_open_ + peer)};
  }

  constexpr uint32_t kSpinsOnDevice = 256;
  handle_.layout = PLAIT_KERNEL_LAYOUT;
  handle_.spins = window.on_device() ? kSpinsOnDevice : window.spins();
  handle_.bytes = window.bytes();
  handle_.routes = for_kernels(routes);
  handle_.desk = for_kernels(desk_);
  const auto teams = teams_of(window.topology(), rank);
  for (int number = 0; number < layout::kTeams; ++number) {
    const std::vector<int>& team = teams[number];
    far_members_[number] = team;
    std::erase_if(far_members_[number], [&](int peer) { return boards[peer] != nullptr; });
    handle_.teams[number] = {
        .members = for_kernels(members),
        .size = static_cast<int32_t>(team.size()),
        .rank = static_cast<int32_t>(std::ranges::find(team, rank) - team.begin()),
        .number = number,
        .needs_proxy = !far_members_[number].empty()};
    members = std::ranges::copy(team, members).out;
  }
}

// Keeps `memory`, and returns where kernels find it.
std::byte* KernelTables::show(const Window& window, Device::Memory memory, size_t bytes) {
  held_.push_back(window.on_device() ? window.device()->map_host(std::move(memory), bytes)
                                     : std::move(memory));
  return held_.back().get();
}

}  // namespace plait::comm
