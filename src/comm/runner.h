#pragma once

#include <cstdint>
#include <vector>

#include "comm/catalogue.h"
#include "comm/diagnosis.h"
#include "comm/executor.h"
#include "comm/express.h"
#include "comm/far_copy.h"
#include "comm/vendor/delegation.h"
#include "comm/vendor/huddle.h"
#include "comm/vendor/libraries.h"
#include "comm/zero_copy.h"

namespace plait::comm {

/// Takes one collective at a time through its phases, without ever waiting.
///
/// Most calls are one schedule. Before an all_to_allv, or a call that shared buffers could serve,
/// the ranks exchange offers; if all offer their buffers, a zero-copy leaf replaces the schedule.
/// A cluster with a library huddles first, and then has that take the call or its share of it.
/// If the method names the all-reduce kernel, that comes before both schedule and library.
class Runner {
 public:
  Runner(const Fabric& fabric, Catalogue& catalogue, const Regions& regions, Libraries& libraries);

  bool is_busy() const { return phase_ != Phase::kIdle; }
  /// Whether it waits for something that wakes no sleeper.
  bool polls() const {
    return phase_ == Phase::kKernel ? catalogue_.kernel()->polls()
                                    : library_ != nullptr && library_->is_busy();
  }
  /// `task` must last until the runner is no longer busy.
  void begin(const Task& task);
  /// Says whether anything happened.
  bool advance();
  void describe(Stall& stall) const;
  void abandon();

 private:
  // A stranded call lost the buffers of a peer that failed, and waits for the diagnosis to say so.
  enum class Phase : uint8_t {
    kIdle,
    kOffers,
    kKernel,
    kHuddle,
    kDelegated,
    kSchedule,
    kBarrier,
    kReading,
    kRound,
    kFlush,
    kStranded
  };

  void exchange_offers();
  void take_offers();
  void play_method();
  void play_schedule(const Method& method);
  void enter_library();
  const Method& method();
  Header heading() const;
  void play(Phase phase, const Task& task, const Method& method, Help help = Help::kNone);
  bool is_flushed() const;
  std::optional<int> awaited() const;

  const Fabric& fabric_;
  Catalogue& catalogue_;
  Executor executor_;
  Express express_;
  ZeroCopy zero_copy_;
  FarCopy far_copy_;
  Libraries& libraries_;
  Huddle huddle_;
  Delegation delegation_;
  std::vector<int> flushed_peers_;  // Those to which posting is not yet delivering.

  Phase phase_ = Phase::kIdle;
  bool by_express_ = false;
  const Task* task_ = nullptr;
  Library* library_ = nullptr;  // Once the call has entered one.
  uint64_t number_ = 0;
  std::vector<Offer> made_;
  std::vector<Offer> taken_;
  const Task exchange_;  // Of those two.
  const Task barrier_;
};

}  // namespace plait::comm
