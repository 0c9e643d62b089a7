#include "comm/conformance/windows.h"

#include <vector>

#include "comm/window/window.h"

namespace plait::comm {
namespace {

// Each rank has a slot in each window: a word, and then its bytes at an odd offset.
constexpr size_t kSlotBytes = 150'008;
constexpr size_t kSlotLead = 9;
constexpr int kFilled = 0;
constexpr int kChecked = kUserSignals - 1;

std::vector<uint8_t> slot_pattern(size_t bytes, int from, int to, uint64_t round) {
  std::vector<uint8_t> pattern(bytes);
  for (size_t index = 0; index < bytes; ++index) {
    pattern[index] =
        static_cast<uint8_t>(index % 251 + round + static_cast<size_t>(7 * from + 31 * to));
  }
  return pattern;
}

// The buffers of all calls lie in this rank's `spare`, which is the same kind of memory.
class WindowTrial {
 public:
  WindowTrial(Window& window, Window& spare) : window_(window), spare_(spare) {}

  size_t count_faults() {
    for (const size_t bytes : {size_t{0}, size_t{1}, kSlotBytes - kSlotLead}) {
      ++round_;
      for_each_peer([&](int peer) { fill(peer, bytes); });
      for_each_peer([&](int peer) { check_landed(peer, bytes); });
      for_each_peer([&](int peer) { take_back(peer, bytes); });
      for_each_peer([&](int peer) { window_.run(Access::wait(peer, kChecked, round_)); });
    }
    for_each_peer([&](int peer) { overreach(peer); });
    window_.run(Access::flush(kAnyRank));
    return faults_;
  }

 private:
  template <class Action>
  void for_each_peer(const Action& action) {
    for (int turn = 0; turn < window_.ranks(); ++turn) {
      action((window_.rank() + turn) % window_.ranks());
    }
  }

  void run(Access access) {
    access.on_device = window_.on_device();
    window_.run(access);
  }

  static std::vector<uint8_t> read(Window& window, size_t offset, size_t bytes) {
    std::vector<uint8_t> found(bytes);
    window.run(Access::get(found.data(), bytes, window.rank(), offset));
    return found;
  }

  // The signal comes with the last third, or apart from it.
  void fill(int peer, size_t bytes) {
    const size_t slot = window_.rank() * kSlotBytes;
    const size_t first = bytes - bytes / 3;
    const auto pattern = slot_pattern(bytes, window_.rank(), peer, round_);
    spare_.run(Access::put(pattern.data(), bytes, window_.rank(), 0));
    run(Access::put(spare_.data(), first, peer, slot + kSlotLead));
    run(Access::put_value(round_, peer, slot));
    run(Access::put(spare_.data() + first, bytes - first, peer, slot + kSlotLead + first,
                    round_ % 2 == 1 ? kFilled : kNoSignal));
    if (round_ % 2 == 0) {
      run(Access::signal(peer, kFilled));
    }
  }

  void check_landed(int peer, size_t bytes) {
    window_.run(Access::wait(peer, kFilled, round_));
    uint64_t word = 0;
    window_.run(Access::get(&word, sizeof word, window_.rank(), peer * kSlotBytes));
    faults_ += word != round_ || read(window_, peer * kSlotBytes + kSlotLead, bytes) !=
                                     slot_pattern(bytes, peer, window_.rank(), round_);
  }

  void take_back(int peer, size_t bytes) {
    run(Access::get(spare_.data() + 1, bytes, peer, window_.rank() * kSlotBytes + kSlotLead));
    faults_ += read(spare_, 1, bytes) != slot_pattern(bytes, window_.rank(), peer, round_);
    run(Access::signal(peer, kChecked));
  }

  void overreach(int peer) {
    try {
      run(Access::put(spare_.data(), 2, peer, window_.bytes() - 1));
      ++faults_;
    } catch (const UsageError&) {  // NOLINT(bugprone-empty-catch): as it should be.
    }
  }

  Window& window_;
  Window& spare_;
  uint64_t round_ = 0;
  size_t faults_ = 0;
};

}  // namespace

size_t count_window_faults(Communicator& communicator) {
  const bool on_device = communicator.device() != nullptr;
  const size_t bytes = communicator.ranks() * kSlotBytes;
  const auto spare = communicator.open_window(kSlotBytes, on_device);
  const auto allocated = communicator.open_window(bytes, on_device);
  size_t faults = WindowTrial(*allocated, *spare).count_faults();
  communicator.run(Task::barrier());
  // No rank can map this one, so even neighbours send messages.
  const auto registered = communicator.register_window(allocated->data(), bytes, on_device);
  faults += WindowTrial(*registered, *spare).count_faults();
  communicator.run(Task::barrier());
  return faults;
}

}  // namespace plait::comm
