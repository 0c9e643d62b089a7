#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "comm/net/directory.h"

namespace plait::comm {

/// Registers buffers with a network that can read, and reads those of the ranks on other hosts.
/// The relay's thread moves the reads on.
class RemoteMemory {
 public:
  /// Below this, a call is not worth the offers. Shared memory buffers as much of a send.
  static constexpr size_t kLeastBytes = (size_t{256} << 10) + 1;
  static constexpr size_t kScratchBytes = size_t{16} << 20;

  /// `haulers` are by peer, and under the network's lock. `work` wakes that thread.
  RemoteMemory(std::shared_ptr<Network> network, std::shared_ptr<Device> device,
               std::map<int, Hauler>& haulers, const Wakeup& work)
      : network_(std::move(network)), device_(std::move(device)), haulers_(haulers), work_(work) {}

  /// A collective. The result keeps `memory`, and points to it.
  std::shared_ptr<void> share(const std::shared_ptr<void>& memory, size_t bytes, bool on_device,
                              const Gather& gather);
  const Directory& directory() const { return directory_; }
  /// Where operands of reductions land: memory of the same kind as the first buffer that was
  /// shared.
  const Registration& scratch() const { return *scratch_; }

  /// `to` lies in `into`. Throws an Error if the peer has no such buffer.
  std::shared_ptr<const Haul> read(int peer, Location from, const Registration& into, std::byte* to,
                                   size_t bytes);
  /// After a failure the caller gets its buffers back, so the network must leave them for good.
  void withdraw();
  /// Rings when a haul ends.
  const Wakeup& news() const { return news_; }

  std::atomic<uint64_t> calls = 0;  ///< That were served.

 private:
  const std::shared_ptr<Network> network_;
  const std::shared_ptr<Device> device_;
  std::map<int, Hauler>& haulers_;
  const Wakeup& work_;
  Wakeup news_;
  Directory directory_;
  std::unique_ptr<Registration> scratch_;
};

}  // namespace plait::comm
