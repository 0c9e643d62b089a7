#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "comm/plan.h"
#include "comm/reduce.h"
#include "comm/task.h"
#include "comm/vendor/library.h"

namespace plait::comm {

/// Plays one plan at a time, as schedule/pipeline.h describes, without ever waiting.
class Executor {
 public:
  explicit Executor(const Fabric& fabric);

  /// Every message carries `heading`, and must arrive with it. `task` must last until the end.
  /// A plan with errands needs a `library`.
  void begin(const Plan& plan, const Task& task, const Widths& widths, size_t burst,
             const Header& heading, Library* library);
  /// Plays up to the end of a tick, and says whether it played anything. Throws a Disagreement.
  bool advance();
  /// Whether all is played, though some of it may still wait in a transport.
  bool is_done() const { return tick_ == ticks_; }
  /// The peer whose message the last `advance` lacked.
  std::optional<int> awaited() const;

 private:
  using Move = Plan::Move;

  size_t length(const Move& move, int piece, size_t slice) const;
  size_t length(const Move& move, size_t slice) const;
  std::optional<size_t> slice_of(int round) const;
  bool is_on_device(const Operand& operand) const {
    return operand.place == Place::kScratch ? scratch_on_device_ : task_->on_device;
  }
  std::byte* address(const Operand& operand, int piece, size_t slice) const;
  size_t bytes_of(Place place, Content content, size_t elements) const {
    return elements * widths_.of(place, content);
  }

  void make_scratch(size_t bytes);
  bool play(size_t index, size_t slice);
  bool collect(const Move& move, size_t elements);
  bool reserve(const Move& move, size_t elements);
  void compute(const Move& move, const Move& shape, size_t slice);
  void post(const Plan::Send& send, size_t elements, const std::byte* payload);
  void start_errands();

  const Fabric& fabric_;

  // The call.
  const Plan* plan_ = nullptr;
  const Task* task_ = nullptr;
  Header heading_;
  Widths widths_;
  const Reducer* reducer_ = nullptr;  // Null if data is only moved.
  bool streams_ = false;
  size_t chunk_ = 0;  // In elements, as is the next.
  size_t slice_ = 0;
  size_t slices_ = 0;
  size_t slices_in_flight_ = 0;
  size_t ticks_ = 0;
  Library* library_ = nullptr;
  bool stages_ = false;  // Whether any memory may be a device's.
  bool scratch_on_device_ = false;
  std::byte* scratch_ = nullptr;
  std::vector<std::byte> host_scratch_;
  // The last is in use. Freeing one could wait for a stream that this very call holds.
  std::vector<Device::Memory> device_scratch_;
  size_t device_scratch_bytes_ = 0;

  // Where it stands.
  size_t tick_ = 0;
  size_t move_ = 0;
  size_t collected_ = 0;  // How many of the move's sources are in hand.
  std::vector<Source> sources_;
  std::vector<Target> targets_;  // The messages, then the buffers.
  std::vector<Target> rooms_;
  const Move* playing_ = nullptr;
  bool runs_errands_ = false;
  std::vector<LibraryCall> calls_;
};

}  // namespace plait::comm
