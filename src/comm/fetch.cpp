#include "comm/fetch.h"

#include <utility>

namespace plait::comm {
namespace {

// A peer that fails closes its links, and its own account of why is the better one.
constexpr auto kTimeToExplain = std::chrono::seconds(1);

}  // namespace

RemoteMemory* remote_memory_of(const Fabric& fabric) {
  for (const auto& transport : fabric.transports()) {
    if (RemoteMemory* const memory = transport->remote_memory()) {
      return memory;
    }
  }
  return nullptr;
}

void Fetch::add(int peer, Location from, const Registration& into, std::byte* to, size_t bytes) {
  reads_.push_back(
      {peer, fabric_.to(peer).remote_memory()->read(peer, from, into, to, bytes), bytes});
}

bool Fetch::advance(std::string_view operation) {
  bool moved = false;
  for (Read& read : reads_) {
    const size_t left = read.haul->left;
    moved |= std::exchange(read.left, left) != left;
    if (read.haul->has_failed) {
      mourn(read, operation);
    }
  }
  std::erase_if(reads_, [](const Read& read) { return read.left == 0; });
  return moved;
}

std::optional<int> Fetch::awaited() const {
  return is_done() ? std::nullopt : std::optional(reads_.front().peer);
}

void Fetch::mourn(const Read& read, std::string_view operation) {
  const Status status = fabric_.status(read.peer);
  const std::string name = fabric_.group().name(read.peer);
  if (status.presence == Status::Presence::kGone && !status.failure) {
    fail<PeerLost>(operation, "Lost ", name, ": its process died or exited, or cannot be reached, ",
                   "while its buffer was being read. Look at that rank's output.");
  }
  failed_at_ = failed_at_.value_or(Clock::now());
  if (Clock::now() >= *failed_at_ + kTimeToExplain) {
    fail<PeerLost>(operation, "Lost ", name, ", whose buffer cannot be read. ", read.haul->failure,
                   " Check the link, and that registered memory is not freed.");
  }
}

}  // namespace plait::comm
