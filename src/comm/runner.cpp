#include "comm/runner.h"

#include <algorithm>
#include <utility>

namespace plait::comm {

Runner::Runner(const Fabric& fabric, Catalogue& catalogue, const Regions& regions,
               Libraries& libraries)
    : fabric_(fabric),
      catalogue_(catalogue),
      executor_(fabric),
      express_(fabric),
      zero_copy_(regions, fabric.group()),
      far_copy_(fabric),
      libraries_(libraries),
      huddle_(fabric),
      delegation_(fabric),
      made_(fabric.group().ranks),
      taken_(fabric.group().ranks),
      exchange_(Task::all_to_all(made_.data(), taken_.data(), sizeof(Offer), DataType::kUInt8)),
      barrier_(Task::barrier()) {
  const auto& hosts = fabric.topology().host_of;
  for (int peer = 0; peer < fabric.group().ranks; ++peer) {
    if (hosts[peer] != hosts[fabric.group().rank] ||
        (fabric.has_ipc() && peer != fabric.group().rank)) {
      flushed_peers_.push_back(peer);
    }
  }
}

void Runner::begin(const Task& task) {
  task_ = &task;
  library_ = nullptr;
  number_ = fabric_.journal().enter(task.call);
  if (task.call.collective == Collective::kAllToAllV ||
      ((zero_copy_.may_serve(task) || far_copy_.may_serve(task)) &&
       !catalogue_.is_custom(task.call.collective))) {
    exchange_offers();
  } else {
    play_method();
  }
}

void Runner::exchange_offers() {
  std::ranges::fill(made_, Offer{});
  for (size_t peer = 0; peer < task_->sent.size(); ++peer) {
    made_[peer].sent = task_->sent[peer].count;
    made_[peer].expected = task_->received[peer].count;
  }
  if (zero_copy_.may_serve(*task_)) {
    zero_copy_.offer(*task_, made_);
  } else if (far_copy_.may_serve(*task_)) {
    far_copy_.offer(*task_, made_);
  }
  play(Phase::kOffers, exchange_, {});
}

void Runner::take_offers() {
  const Group& group = fabric_.group();
  const auto compare = [&](int from, int to, uint64_t sent, uint64_t expected) {
    if (sent != expected) {
      throw Disagreement(
          name_of(task_->call.collective),
          concat("The ranks disagree: in ", task_->call, ", ", group.name(from), " sends ", sent,
                 " elements to ", group.name(to), ", which expects ", expected,
                 ". Each rank must expect what the others send it."));
    }
  };
  for (int peer = 0; peer < group.ranks; ++peer) {
    compare(peer, group.rank, taken_[peer].sent, made_[peer].expected);
    compare(group.rank, peer, made_[peer].sent, taken_[peer].expected);
  }
  if (zero_copy_.may_serve(*task_) && ZeroCopy::serves(taken_)) {
    if (zero_copy_.transfer(*task_, taken_)) {
      play(Phase::kBarrier, barrier_, {});
    } else {
      phase_ = Phase::kStranded;
    }
  } else if (far_copy_.may_serve(*task_) && far_copy_.begin(*task_, taken_)) {
    phase_ = Phase::kReading;
  } else {
    zero_copy_.decline();
    play_method();
  }
}

const Method& Runner::method() {
  return task_->method ? *task_->method : catalogue_.remembered_method(task_->call);
}

// The messages of every phase bear the call's own heading, so they all show whether ranks agree.
Header Runner::heading() const {
  return {.call = task_->call, .label = static_cast<uint32_t>(number_)};
}

void Runner::play_method() {
  const Method& chosen = method();
  if (!chosen.kernel || !kernel_serves(task_->call)) {
    return play_schedule(chosen);
  }
  phase_ = Phase::kKernel;
  catalogue_.kernel()->begin(*task_, chosen, heading());
}

void Runner::play_schedule(const Method& method) {
  const Library* const library = libraries_.find(0);
  if (library == nullptr || task_->call.collective == Collective::kBarrier) {
    return play(Phase::kSchedule, *task_, method);
  }
  phase_ = Phase::kHuddle;
  huddle_.begin(heading(),
                {.has_native_buffers = task_->on_device == library->takes_device_memory(),
                 .is_out_of_place = task_->input != task_->output,
                 .places = {libraries_.windows.place_of(task_->input),
                            libraries_.windows.place_of(task_->output)}});
}

void Runner::enter_library() {
  const Call& call = task_->call;
  const auto [is_native, is_out_of_place, places] = huddle_.facts();
  if (!is_native && libraries_.find(0)->takes_device_memory()) {
    return play(Phase::kSchedule, *task_, method());
  }
  ++libraries_.uses;
  library_ = is_native ? libraries_.find(method().variant) : nullptr;
  if (library_ != nullptr && delegation_.begin(*task_, *library_, is_out_of_place)) {
    phase_ = Phase::kDelegated;
    return;
  }
  library_ = libraries_.find(0);
  const Widths widths = widths_of(call);
  const auto reduction = is_native && reduces(call.collective) && widths.wide == widths.narrow
                             ? reduction_for_library(call)
                             : std::nullopt;
  const bool sums = reduction && library_->supports(PLAIT_REDUCE, call.type, *reduction);
  play(Phase::kSchedule, *task_, method(), sums ? Help::kMessagesAndSums : Help::kMessages);
}

void Runner::play(Phase phase, const Task& task, const Method& method, Help help) {
  const Call& call = task.call;
  phase_ = phase;
  by_express_ = method.algorithm == Algorithm::kDirect && express_.serves(call) &&
                help == Help::kNone && !task.on_device && !fabric_.has_ipc();
  if (by_express_) {
    express_.begin(task, heading());
    return;
  }
  const Collective played =
      call.collective == Collective::kAllToAllV ? Collective::kAllToAll : call.collective;
  executor_.begin(catalogue_.plan(played, method.algorithm, call.root, help), task, widths_of(call),
                  method.burst, heading(), help == Help::kNone ? nullptr : library_);
}

bool Runner::advance() {
  bool moved = false;
  if (phase_ == Phase::kStranded || (phase_ == Phase::kDelegated && !delegation_.advance())) {
    return false;
  }
  if (phase_ == Phase::kKernel) {
    KernelLeaf& kernel = *catalogue_.kernel();
    moved = kernel.advance();
    if (kernel.state() == KernelLeaf::State::kDeclined) {
      play_schedule(method());
    }
    if (kernel.state() != KernelLeaf::State::kDone) {
      return moved;
    }
    phase_ = Phase::kFlush;
  }
  if (phase_ == Phase::kHuddle) {
    moved = huddle_.advance();
    if (huddle_.is_done()) {
      enter_library();
    }
    return moved;
  }
  if (phase_ == Phase::kReading) {
    moved = far_copy_.advance();
    if (far_copy_.has_read()) {
      play(Phase::kRound, far_copy_.end_reading(), {});
    }
    return moved || phase_ == Phase::kRound;
  }
  if (phase_ == Phase::kDelegated) {
    phase_ = Phase::kFlush;
    moved = true;
  }
  if (phase_ != Phase::kFlush) {
    moved = by_express_ ? express_.advance() : executor_.advance();
    if (!(by_express_ ? express_.is_done() : executor_.is_done())) {
      return moved;
    }
    if (phase_ == Phase::kOffers) {
      take_offers();
      return true;
    }
    if (phase_ == Phase::kRound && far_copy_.begin_next_round()) {
      phase_ = Phase::kReading;
      return true;
    }
    if (phase_ == Phase::kBarrier) {
      zero_copy_.finish(*task_);
    }
    phase_ = Phase::kFlush;
  }
  if (!is_flushed()) {
    return moved;
  }
  fabric_.journal().complete();
  phase_ = Phase::kIdle;
  return true;
}

bool Runner::is_flushed() const {
  return std::ranges::all_of(flushed_peers_, [&](int peer) {
    return fabric_.to(peer).is_flushed(Lane::kCollective, peer);
  });
}

std::optional<int> Runner::awaited() const {
  switch (phase_) {
    case Phase::kKernel:
      return catalogue_.kernel()->awaited();
    case Phase::kHuddle:
      return huddle_.awaited();
    case Phase::kReading:
      return far_copy_.awaited();
    case Phase::kDelegated:
      return std::nullopt;
    default:
      return by_express_ ? express_.awaited() : executor_.awaited();
  }
}

void Runner::describe(Stall& stall) const {
  if (is_busy()) {
    stall.collective = {.call = task_->call,
                        .number = number_,
                        .awaited = awaited(),
                        .is_stuck_in_library = library_ != nullptr && library_->is_stuck()};
  }
}

void Runner::abandon() {
  if (std::exchange(phase_, Phase::kIdle) == Phase::kKernel) {
    catalogue_.kernel()->abandon();
  }
  zero_copy_.decline();
  far_copy_.abandon();
  if (library_ != nullptr) {
    library_->abandon();
  }
}

}  // namespace plait::comm
