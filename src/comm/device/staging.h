#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "comm/device/device.h"
#include "comm/reduce.h"

namespace plait::comm {

/// Copies and reduces among runs of host and device memory, in the order of the calls, on a stream
/// of its own. Host memory need not be pinned. For one thread at a time.
///
/// It allocates only as it is made, since a runtime may then wait for a stream that a call holds.
class Staging {
 public:
  Staging(std::shared_ptr<Device> device, Duration timeout, size_t room = size_t{8} << 20);
  ~Staging() { abandon(); }
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  const std::shared_ptr<Device>& device() const { return device_; }

  void copy(const Source& from, const Target& to, size_t bytes);
  /// Reduces if the call does, and else copies. All targets are equally wide.
  void combine(const Call& call, const Operands& operands);
  /// Until this returns, device sources are still being read and no target is written.
  void finish();
  /// Waits briefly for what is queued, and forgets it.
  void abandon() noexcept;

  /// For any thread, like the next.
  std::atomic<Duration> timeout;
  /// The bytes copied between the device and the host so far.
  uint64_t staged_bytes() const { return staged_bytes_; }

 private:
  struct Download {
    const std::byte* pinned;
    std::byte* target;
    size_t bytes;
  };

  void make_room(size_t bytes);
  size_t take_room(size_t bytes);
  void queue(std::byte* to, const std::byte* from, size_t bytes, plait_direction_t direction);
  void upload(const std::byte* from, std::byte* to, size_t bytes);
  Source reduce_on_device(const Call& call, const Operands& operands, size_t wide);
  Source reduce_on_host(const Call& call, const Operands& operands, size_t wide);

  const std::shared_ptr<Device> device_;
  const size_t room_;
  const Device::Memory pinned_;
  const Device::Memory spare_;  // Its twin on the device: room is taken from both at once.
  const Device::Handle stream_;
  const Device::Handle event_;
  size_t used_ = 0;
  bool is_busy_ = false;
  std::vector<Download> downloads_;
  std::vector<Source> sources_;
  std::vector<std::byte> result_;
  std::atomic<uint64_t> staged_bytes_ = 0;
};

}  // namespace plait::comm
