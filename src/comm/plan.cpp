#include "comm/plan.h"

#include <algorithm>

namespace plait::comm {
namespace {

Plan::Move bind(const Step& step, const Fabric& fabric) {
  Plan::Move move{step};
  move.to.clear();
  for (const Operand& target : step.to) {
    move.finishes =
        target.content == Content::kResult && step.from.front().content != Content::kResult;
    if (target.place != Place::kPeer) {
      move.to.push_back(target);
      continue;
    }
    Transport* transport = &fabric.to(target.peer);
    auto send = std::ranges::find(move.sends, transport, &Plan::Send::transport);
    if (send == move.sends.end()) {
      send = move.sends.insert(send, {transport, {}, target.content});
    }
    send->peers.push_back(target.peer);
  }
  return move;
}

}  // namespace

Plan::Plan(const Verified& schedule, const Fabric& fabric, Help help)
    : outline{schedule->name, schedule->collective, schedule->root, schedule->chunks},
      pipeline(Pipeline::of(schedule, fabric.topology())) {
  moves = bind_all(schedule->steps[fabric.group().rank], fabric);
  if (help != Help::kNone) {
    Rerouted rerouted(schedule, fabric, scratch_chunks, help == Help::kMessagesAndSums);
    helped_moves = bind_all(rerouted.steps, fabric);
    errands = std::move(rerouted.errands);
  }
}

std::vector<Plan::Move> Plan::bind_all(const std::vector<Step>& steps, const Fabric& fabric) {
  std::vector<Move> bound;
  for (const Step& step : steps) {
    bound.push_back(bind(step, fabric));
    rounds = step.round + 1;
    for (const auto* operands : {&step.from, &step.to}) {
      for (const Operand& operand : *operands) {
        if (operand.place == Place::kScratch && !operand.chunks.empty()) {
          scratch_chunks = std::max(scratch_chunks, std::ranges::max(operand.chunks) + 1);
        }
      }
    }
  }
  return bound;
}

}  // namespace plait::comm
