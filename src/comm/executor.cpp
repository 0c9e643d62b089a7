#include "comm/executor.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/arithmetic.h"
#include "comm/diagnosis.h"
#include "comm/numbering.h"
#include "comm/vendor/delegation.h"

namespace plait::comm {
namespace {

constexpr size_t kFirstDeviceScratch = size_t{16} << 20;

template <class Item>
void grow(std::vector<Item>& items, size_t size) {
  if (items.size() < size) {
    items.resize(size);
  }
}

}  // namespace

Executor::Executor(const Fabric& fabric) : fabric_(fabric), rooms_(fabric.transports().size()) {
  if (fabric.staging() != nullptr) {
    scratch_on_device_ = true;
    make_scratch(kFirstDeviceScratch);
  }
}

void Executor::begin(const Plan& plan, const Task& task, const Widths& widths, size_t burst,
                     const Header& heading, Library* library) {
  const Call& call = task.call;
  plan_ = &plan;
  task_ = &task;
  heading_ = heading;
  widths_ = widths;
  library_ = library;
  stages_ = task.on_device || fabric_.has_ipc();
  scratch_on_device_ = task.on_device && (library == nullptr || library->takes_device_memory());
  reducer_ = reduces(call.collective) ? &reducer_for(call.type, call.reduction) : nullptr;
  chunk_ = chunk_length(plan.outline, call.count, widths.narrow);
  for (size_t peer = 0; peer < task.sent.size(); ++peer) {
    chunk_ = std::max({chunk_, task.sent[peer].count, task.received[peer].count});
  }
  slice_ = std::min(chunk_, plan.slice(burst, widths));
  slices_ = slices_in_flight_ = 1;
  ticks_ = library == nullptr ? 1 : plan.rounds;  // A lone slice needs ticks only for errands.
  streams_ = false;
  if (chunk_ > slice_) {
    slices_ = ceil_div(chunk_, slice_);
    slices_in_flight_ = std::min<size_t>(slices_, ceil_div(plan.rounds, plan.pipeline.stride));
    ticks_ = (slices_ - 1) * plan.pipeline.stride + plan.rounds;
    const size_t parts = parts_of(call, fabric_.group().rank, fabric_.group().ranks).output;
    streams_ = (!cuts_buffer(call.collective) || task.input != task.output) &&
               is_worth_streaming(parts * std::max<size_t>(chunk_, call.count) * widths.narrow);
  }
  make_scratch(slices_in_flight_ * plan.scratch_chunks * slice_ * widths.wide);
  tick_ = move_ = collected_ = 0;
  playing_ = nullptr;
  runs_errands_ = false;
}

void Executor::make_scratch(size_t bytes) {
  if (!scratch_on_device_) {
    grow(host_scratch_, bytes);
  } else if (device_scratch_.empty() || bytes > device_scratch_bytes_) {
    device_scratch_.push_back(fabric_.staging()->device()->allocate(std::bit_ceil(bytes)));
    device_scratch_bytes_ = std::bit_ceil(bytes);
  }
  scratch_ = scratch_on_device_ ? device_scratch_.back().get() : host_scratch_.data();
}

// Which slice plays `round` in this tick.
std::optional<size_t> Executor::slice_of(int round) const {
  const size_t since = tick_ - round;
  const size_t slice = since / plan_->pipeline.stride;
  return std::cmp_less(tick_, round) || slice >= slices_ || since % plan_->pipeline.stride != 0
             ? std::nullopt
             : std::optional(slice);
}

bool Executor::advance() {
  const size_t first = move_;
  for (const size_t end = plan_->moves.size(); move_ < end; ++move_) {
    const auto slice = ticks_ > 1 ? slice_of(plan_->moves[move_].round) : 0;
    if (slice && !play(move_, *slice)) {
      return move_ > first;
    }
  }
  playing_ = nullptr;
  if (library_ != nullptr) {
    const bool begins = !std::exchange(runs_errands_, true);
    if (begins) {
      start_errands();
    }
    if (!library_->is_done()) {
      return begins;
    }
    runs_errands_ = false;
  }
  move_ = 0;
  ++tick_;
  return true;
}

void Executor::start_errands() {
  const Call& call = task_->call;
  calls_.clear();
  for (const auto& [operation, round, peer, step, from, to] : plan_->errands) {
    const Move& shape = plan_->moves[step];
    const auto slice = slice_of(round);
    for (int piece = 0; slice && piece < shape.width; ++piece) {
      const size_t elements = length(shape, piece, *slice);
      if (elements == 0) {
        continue;
      }
      const Operand& box = operation == PLAIT_RECV ? to : from;
      LibraryCall& added = calls_.emplace_back(LibraryCall{
          from.chunks.empty() ? nullptr : address(from, piece, *slice),
          to.chunks.empty() ? nullptr : address(to, piece, *slice),
          bytes_of(box.place, box.content, elements), operation, PLAIT_UINT8, PLAIT_SUM, peer});
      if (operation == PLAIT_REDUCE) {
        added.count = elements;
        added.type = number_of(call.type);
        added.reduction = number_of(*reduction_for_library(call));
      }
    }
  }
  library_->start(calls_);
}

std::optional<int> Executor::awaited() const {
  return playing_ != nullptr && collected_ < playing_->from.size() &&
                 playing_->from[collected_].place == Place::kPeer
             ? std::optional(playing_->from[collected_].peer)
             : std::nullopt;
}

size_t Executor::length(const Move& move, size_t slice) const {
  size_t elements = 0;
  for (int piece = 0; piece < move.width; ++piece) {
    elements += length(move, piece, slice);
  }
  return elements;
}

// The elements in one slice of one of the move's chunks.
size_t Executor::length(const Move& move, int piece, size_t slice) const {
  const Call& call = task_->call;
  size_t whole = chunk_;
  if (cuts_buffer(call.collective)) {
    whole = std::min(chunk_, call.count - std::min(call.count, move.origins[piece] * chunk_));
  } else if (call.collective == Collective::kAllToAllV) {
    whole = move.to.empty() ? task_->sent[move.origins[piece]].count
                            : task_->received[move.to.front().chunks[piece]].count;
  }
  return std::min(slice_, whole - std::min(whole, slice * slice_));
}

std::byte* Executor::address(const Operand& operand, int piece, size_t slice) const {
  const size_t chunk = operand.chunks[piece];
  if (operand.place == Place::kScratch) {
    const size_t slot = slice % slices_in_flight_ * plan_->scratch_chunks + chunk;
    return scratch_ + slot * slice_ * widths_.wide;
  }
  const bool input = operand.place == Place::kInput;
  const auto& portions = input ? task_->sent : task_->received;
  const size_t start = portions.empty() ? chunk * chunk_ : portions[chunk].offset;
  return static_cast<std::byte*>(input ? const_cast<void*>(task_->input) : task_->output) +
         (start + slice * slice_) * widths_.narrow;
}

// Has no effect unless every message to read is here and every one to write has room.
bool Executor::play(size_t index, size_t slice) {
  const Move& shape = plan_->moves[index];
  const size_t elements = length(shape, slice);
  if (elements == 0 && slice > 0) {
    return true;
  }
  const Move& move = library_ != nullptr && elements > 0 ? plan_->helped_moves[index] : shape;
  playing_ = &move;
  if (!collect(move, elements) || !reserve(move, elements)) {
    return false;
  }
  if (elements > 0 && move.width == 1 && shape.from.size() == 1 && !widths_.scaled && !stages_) {
    // The bytes go on unchanged, so a transport can take them from where they lie.
    const Operand& from = move.from.front();
    const std::byte* data = from.place == Place::kPeer ? sources_[0].data : address(from, 0, slice);
    for (const auto& send : move.sends) {
      post(send, elements, data);
    }
    for (const Operand& to : move.to) {
      copy_bytes(data, {address(to, 0, slice), false, streams_ && to.place == Place::kOutput},
                 bytes_of(from.place, from.content, elements));
    }
  } else {
    compute(move, shape, slice);
    for (size_t i = 0; i < move.sends.size(); ++i) {
      post(move.sends[i], elements, rooms_[i].data);
    }
  }
  for (const Operand& from : move.from) {
    if (from.place == Place::kPeer) {
      fabric_.to(from.peer).release(Lane::kCollective, from.peer);
    }
  }
  collected_ = 0;
  return true;
}

bool Executor::collect(const Move& move, size_t elements) {
  grow(sources_, move.from.size());
  for (; collected_ < move.from.size(); ++collected_) {
    const Operand& from = move.from[collected_];
    if (from.place != Place::kPeer) {
      continue;
    }
    const Message message = fabric_.to(from.peer).peek(Lane::kCollective, from.peer);
    if (!message) {
      return false;
    }
    heading_.bytes = bytes_of(from.place, from.content, elements);
    check_heading(fabric_.group(), heading_, from.peer, *message.header);
    sources_[collected_].data = message.payload;
    sources_[collected_].on_device = message.on_device;
  }
  return true;
}

bool Executor::reserve(const Move& move, size_t elements) {
  for (size_t i = 0; i < move.sends.size(); ++i) {
    const auto& [transport, peers, content] = move.sends[i];
    const size_t bytes = bytes_of(Place::kPeer, content, elements);
    Target& room = rooms_[i];
    room.on_device = task_->on_device && bytes > 0 && transport->reaches_devices();
    room.data = room.on_device ? transport->reserve_on_device(Lane::kCollective, peers, bytes)
                               : transport->reserve(Lane::kCollective, peers, bytes);
    if (room.data == nullptr) {
      return false;
    }
  }
  return true;
}

// A message holds its chunks one after another, so its pointer moves on with each.
void Executor::compute(const Move& move, const Move& shape, size_t slice) {
  const size_t messages = move.sends.size();
  grow(targets_, messages + move.to.size());
  const std::span sources(sources_.data(), move.from.size());
  const std::span targets(targets_.data(), messages + move.to.size());
  for (size_t i = 0; i < messages; ++i) {
    const Plan::Send& send = move.sends[i];
    targets[i] = {rooms_[i].data, widths_.is_wide(Place::kPeer, send.content),
                  send.transport->prefers_streaming(), rooms_[i].on_device};
  }
  for (int piece = 0; piece < move.width; ++piece) {
    const size_t elements = length(shape, piece, slice);
    if (elements == 0 || targets.empty()) {
      continue;
    }
    for (size_t i = 0; i < sources.size(); ++i) {
      const Operand& from = move.from[i];
      const bool is_message = from.place == Place::kPeer;
      sources[i] = {is_message ? sources[i].data : address(from, piece, slice),
                    widths_.is_wide(from.place, from.content), from.place == Place::kInput,
                    is_message ? sources[i].on_device : is_on_device(from)};
    }
    for (size_t i = 0; i < move.to.size(); ++i) {
      const Operand& to = move.to[i];
      targets[messages + i] = {address(to, piece, slice), widths_.is_wide(to.place, to.content),
                               streams_ && to.place == Place::kOutput, is_on_device(to)};
    }
    const Operands operands = {sources, targets, elements, task_->factor,
                               shape.finishes ? fabric_.group().ranks : 1};
    if (stages_) {
      fabric_.staging()->combine(task_->call, operands);
    } else if (reducer_ != nullptr) {
      reducer_->reduce(operands);
    } else {
      for (const Target& target : targets) {
        copy_bytes(sources.front().data, target, elements * widths_.narrow);
      }
    }
    for (Source& source : sources) {
      source.data += elements * (source.wide ? widths_.wide : widths_.narrow);
    }
    for (Target& target : targets) {
      target.data += elements * (target.wide ? widths_.wide : widths_.narrow);
    }
  }
  if (stages_) {
    fabric_.staging()->finish();
  }
}

void Executor::post(const Plan::Send& send, size_t elements, const std::byte* payload) {
  heading_.bytes = bytes_of(Place::kPeer, send.content, elements);
  send.transport->post(Lane::kCollective, send.peers, heading_, payload);
}

}  // namespace plait::comm
