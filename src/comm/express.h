#pragma once

#include <optional>
#include <vector>

#include "comm/fabric.h"
#include "comm/reduce.h"
#include "comm/task.h"

namespace plait::comm {

/// The leaf for small calls, whose time is mostly instructions. Where every rank sends every other
/// one message, this plays the direct schedule's very messages without reading the schedule.
class Express {
 public:
  explicit Express(const Fabric& fabric);

  /// Given that the method is direct.
  bool serves(const Call& call) const {
    return (kServed >> static_cast<int>(call.collective) & 1) != 0 && call.bytes() < limit_ &&
           call.reduction != Reduction::kScaledSum;
  }

  /// As in Executor.
  void begin(const Task& task, const Header& heading) {
    task_ = &task;
    heading_ = heading;
    heading_.bytes = task.call.bytes();
    sent_ = collected_ = 0;
    done_ = false;
  }
  bool advance();
  bool is_done() const { return done_; }
  std::optional<int> awaited() const;

 private:
  static constexpr int kServed = 1 << static_cast<int>(Collective::kBarrier) |
                                 1 << static_cast<int>(Collective::kAllGather) |
                                 1 << static_cast<int>(Collective::kAllReduce) |
                                 1 << static_cast<int>(Collective::kReduceScatter) |
                                 1 << static_cast<int>(Collective::kAllToAll);

  const Fabric& fabric_;
  const int rank_;
  Transport* transport_ = nullptr;  // To all peers.
  size_t limit_ = 0;                // On the bytes of a message.
  std::vector<int> peers_;          // From the next rank on.

  const Task* task_ = nullptr;
  Header heading_;
  size_t sent_ = 0;
  size_t collected_ = 0;
  bool done_ = true;
  std::vector<Source> sources_;  // By rank.
};

}  // namespace plait::comm
