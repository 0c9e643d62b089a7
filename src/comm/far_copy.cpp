#include "comm/far_copy.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace plait::comm {
namespace {

// Over all peers. A rank that is only read from sees no progress within a round.
constexpr size_t kRoundBytes = size_t{128} << 20;
constexpr size_t kLeastPiece = size_t{1} << 20;
constexpr size_t kLine = 64;

size_t end_of(const Portion& portion) { return portion.offset + portion.count; }

Portion overlap_of(const Portion& one, const Portion& other) {
  const size_t start = std::max(one.offset, other.offset);
  return {start, std::max(start, std::min(end_of(one), end_of(other))) - start};
}

// Trailing shares may be empty.
std::vector<Portion> shares_of(size_t bytes, size_t count) {
  const size_t share = round_up(ceil_div(bytes, count), kLine);
  std::vector<Portion> shares(count);
  for (size_t index = 0; index < count; ++index) {
    shares[index] = overlap_of({index * share, share}, {0, bytes});
  }
  return shares;
}

// In bytes: the part for or from `peer`, in a buffer with that many parts.
Portion part_of(const Call& call, const std::vector<Portion>& listed, size_t parts, int peer) {
  const Portion part = !listed.empty() ? listed[peer]
                       : parts > 1     ? Portion{peer * call.count, call.count}
                                       : Portion{0, parts * call.count};
  return {part.offset * size_of(call.type), part.count * size_of(call.type)};
}

// From the first byte of any part to the last.
Portion extent_of(const Call& call, const std::vector<Portion>& listed, size_t parts, int ranks) {
  size_t start = SIZE_MAX;
  size_t end = 0;
  for (int peer = 0; peer < ranks; ++peer) {
    if (const Portion part = part_of(call, listed, parts, peer); part.count > 0) {
      start = std::min(start, part.offset);
      end = std::max(end, end_of(part));
    }
  }
  return end == 0 ? Portion{} : Portion{start, end - start};
}

const std::byte* input_of(const Task& task) { return static_cast<const std::byte*>(task.input); }
std::byte* bytes_out(const Task& task) { return static_cast<std::byte*>(task.output); }

}  // namespace

FarCopy::FarCopy(const Fabric& fabric)
    : fabric_(fabric),
      memory_(remote_memory_of(fabric)),
      rank_(fabric.group().rank),
      ranks_(fabric.group().ranks),
      hosts_(fabric.topology().host_of),
      host_count_(std::ranges::max(hosts_) + 1),
      fetch_(fabric) {
  for (int peer = 0; peer < ranks_; ++peer) {
    if (is_near(peer)) {
      near_.push_back(peer);
    }
  }
}

// Where ranks share a host, a schedule that first reduces there sends far less.
bool FarCopy::suits(const Task& task) const {
  const Call& call = task.call;
  return memory_->directory().is_in_use() && !task.method && !fabric_.has_libraries() &&
         (call.bytes() >= RemoteMemory::kLeastBytes || call.collective == Collective::kAllToAllV) &&
         (!reduces(call.collective) ||
          (host_count_ == ranks_ && call.collective != Collective::kReduce &&
           call.reduction != Reduction::kScaledSum));
}

// No rank reads the output of an all_to_allv, so there its offer is the largest part that it sends.
void FarCopy::offer(const Task& task, std::span<Offer> offers) {
  const Call& call = task.call;
  const auto [inputs, outputs] = parts_of(call, rank_, ranks_);
  const Portion read = extent_of(call, task.sent, inputs, ranks_);
  const Portion written = extent_of(call, task.received, outputs, ranks_);
  const auto find = [&](const std::byte* buffer, const Portion& extent) {
    return extent.count == 0
               ? Directory::Found()
               : memory_->directory().find(buffer + extent.offset, extent.count, task.on_device);
  };
  input_ = find(input_of(task), read);
  output_ = find(bytes_out(task), written);
  // An exchange in place would overwrite what peers have yet to read.
  if ((read.count > 0 && !input_) || (written.count > 0 && !output_) ||
      (inputs > 1 && outputs > 1 && input_ && task.input == task.output)) {
    return;
  }
  Location output = output_.location;
  if (call.collective == Collective::kAllToAllV) {
    output = {.offset =
                  std::ranges::max(task.sent, {}, &Portion::count).count * size_of(call.type)};
  }
  for (int peer = 0; peer < ranks_; ++peer) {
    const Portion part = part_of(call, task.sent, inputs, peer);
    offers[peer].output = output;
    offers[peer].input =
        part.count == 0
            ? kUnneeded
            : Location{input_.location.offset + part.offset - read.offset, input_.location.region};
  }
}

bool FarCopy::begin(const Task& task, std::span<const Offer> offers) {
  task_ = &task;
  offers_ = offers;
  if (!ZeroCopy::serves(offers) || largest_offered() < RemoteMemory::kLeastBytes) {
    release();
    return false;
  }
  stages_.clear();
  stage_ = done_ = 0;
  plan();
  begin_round();
  return true;
}

size_t FarCopy::largest_offered() const {
  const auto largest = [](const Offer& offer) -> size_t { return offer.output.offset; };
  const Call& call = task_->call;
  return call.collective == Collective::kAllToAllV ? largest(std::ranges::max(offers_, {}, largest))
                                                   : call.bytes();
}

void FarCopy::plan() {
  const Call& call = task_->call;
  const size_t bytes = call.bytes();
  std::vector<Portion> blocks = shares_of(bytes, ranks_);
  if (call.collective == Collective::kAllReduce) {
    plan_reduction(blocks[rank_], blocks[0].count, blocks[rank_].offset);
    plan_spread(blocks, true);
  } else if (call.collective == Collective::kReduceScatter) {
    plan_reduction({0, bytes}, bytes, 0);
  } else if (call.collective == Collective::kAllGather) {
    for (int peer = 0; peer < ranks_; ++peer) {
      blocks[peer] = {peer * bytes, bytes};
    }
    plan_spread(blocks, false);
  } else if (call.collective != Collective::kBroadcast) {
    plan_exchange();
  } else if (host_count_ == 2) {
    blocks.assign(ranks_, {});
    blocks[call.root] = {0, bytes};
    plan_spread(blocks, false);
  } else {  // The root sends each byte once, to the rank that passes it on.
    Stage& scatter = add_stage(blocks[0].count);
    scatter.takes[call.root] = blocks[rank_];
    scatter.sources[call.root] = blocks[rank_].offset;
    scatter.gives = rank_ == call.root ? blocks : scatter.gives;
    add_stage(0);  // Only a barrier: on the root's host, the blocks land during the one before.
    plan_spread(blocks, true);
  }
}

FarCopy::Stage& FarCopy::add_stage(size_t longest) {
  const std::vector<Portion> none(ranks_);
  return stages_.emplace_back(Stage{none, std::vector<size_t>(ranks_), none, longest,
                                    std::max(kLeastPiece, kRoundBytes / ranks_)});
}

// A gather, a scatter, or an all-to-all.
void FarCopy::plan_exchange() {
  const Call& call = task_->call;
  const auto [inputs, outputs] = parts_of(call, rank_, ranks_);
  Stage& stage = add_stage(largest_offered());
  for (int peer = 0; peer < ranks_; ++peer) {
    if (call.collective != Collective::kScatter || peer == call.root) {
      stage.takes[peer] = part_of(call, task_->received, outputs, peer);
    }
    if (call.collective != Collective::kGather || peer == call.root) {
      stage.gives[peer] = part_of(call, task_->sent, inputs, peer);
    }
  }
}

void FarCopy::plan_reduction(Portion share, size_t longest, size_t source) {
  Stage& stage = add_stage(longest);
  stage.takes.assign(ranks_, share);
  stage.sources.assign(ranks_, source);
  stage.piece = RemoteMemory::kScratchBytes / (ranks_ - 1) / kLine * kLine;
  stage.reduces = true;
}

// Each rank has its block of everyone's output: there already, or as its input.
void FarCopy::plan_spread(const std::vector<Portion>& blocks, bool is_from_outputs) {
  const auto slices = shares_of(end_of(std::ranges::max(blocks, {}, end_of)), near_.size());
  const Portion& own = slices[std::ranges::find(near_, rank_) - near_.begin()];
  const auto source_of = [&](const Portion& part, int peer) {
    return part.offset - (is_from_outputs ? 0 : blocks[peer].offset);
  };
  Stage& fill = add_stage(std::ranges::max(blocks, {}, &Portion::count).count);
  fill.is_from_outputs = is_from_outputs;
  for (int peer = 0; peer < ranks_; ++peer) {
    fill.takes[peer] = overlap_of(blocks[peer], own);
    fill.sources[peer] = source_of(fill.takes[peer], peer);
  }
  for (size_t index = 0; index < near_.size(); ++index) {
    const Portion part = overlap_of(blocks[rank_], slices[index]);
    fill.gives[near_[index]] = {source_of(part, rank_), part.count};
  }
  if (host_count_ == ranks_) {
    return;
  }
  Stage& swap = add_stage(1);
  swap.piece = SIZE_MAX / 2;
  swap.is_from_outputs = true;
  for (size_t index = 0; index < near_.size(); ++index) {
    swap.takes[near_[index]] = slices[index];
    swap.gives[near_[index]] = own;
  }
}

Portion FarCopy::in_round(const Portion& whole) const {
  return overlap_of(whole, {whole.offset + done_, stages_[stage_].piece});
}

void FarCopy::begin_round() {
  const Stage& stage = stages_[stage_];
  for (int turn = 1; turn < ranks_; ++turn) {  // Not all from the same peer first.
    const int peer = (rank_ + turn) % ranks_;
    const Portion part = in_round(stage.takes[peer]);
    if (is_near(peer) || part.count == 0) {
      continue;
    }
    Location from = stage.is_from_outputs ? offers_[peer].output : offers_[peer].input;
    from.offset += stage.sources[peer] + done_;
    fetch_.add(peer, from, stage.reduces ? memory_->scratch() : *output_.registration,
               stage.reduces ? slot_of(peer) : bytes_out(*task_) + part.offset, part.count);
  }
}

std::byte* FarCopy::slot_of(int peer) const {
  return memory_->scratch().data() + (peer - (peer > rank_ ? 1 : 0)) * stages_[stage_].piece;
}

void FarCopy::combine() {
  const Call& call = task_->call;
  const Stage& stage = stages_[stage_];
  const Portion part = in_round(stage.takes[rank_]);
  if (part.count == 0) {
    return;
  }
  const bool lands_on_device = memory_->scratch().is_on_device();
  std::vector<Source> sources(ranks_);
  for (int peer = 0; peer < ranks_; ++peer) {
    sources[peer] = {.data = slot_of(peer), .on_device = lands_on_device};
  }
  const Portion own = part_of(call, {}, parts_of(call, rank_, ranks_).input, rank_);
  sources[rank_] = {.data = input_of(*task_) + own.offset + stage.sources[rank_] + done_,
                    .on_device = task_->on_device};
  const Target target = {.data = bytes_out(*task_) + part.offset, .on_device = task_->on_device};
  const Operands operands = {sources, {&target, 1}, part.count / size_of(call.type), 1, ranks_};
  if (lands_on_device || task_->on_device) {
    fabric_.staging()->combine(call, operands);
    fabric_.staging()->finish();
  } else {
    reducer_for(call.type, call.reduction).reduce(operands);
  }
}

const Task& FarCopy::end_reading() {
  const Stage& stage = stages_[stage_];
  const std::byte* const source = stage.is_from_outputs ? bytes_out(*task_) : input_of(*task_);
  const std::vector<Portion> none(ranks_);
  exchange_ = Task::all_to_allv(source, none, task_->output, none, DataType::kUInt8);
  exchange_.on_device = task_->on_device;
  if (stage.reduces) {
    combine();
    return exchange_;
  }
  for (const int peer : near_) {
    const Portion given = in_round(stage.gives[peer]);
    const Portion taken = in_round(stage.takes[peer]);
    if (peer != rank_ ||
        (given.count > 0 && source + given.offset != bytes_out(*task_) + taken.offset)) {
      exchange_.sent[peer] = given;
      exchange_.received[peer] = taken;
    }
  }
  return exchange_;
}

bool FarCopy::begin_next_round() {
  done_ += stages_[stage_].piece;
  if (done_ >= stages_[stage_].longest) {
    done_ = 0;
    ++stage_;
  }
  if (stage_ < stages_.size()) {
    begin_round();
    return true;
  }
  ++memory_->calls;
  release();
  return false;
}

void FarCopy::abandon() {
  if (memory_ != nullptr) {
    memory_->withdraw();
  }
  fetch_.abandon();
  release();
}

void FarCopy::release() { input_ = output_ = {}; }

}  // namespace plait::comm
