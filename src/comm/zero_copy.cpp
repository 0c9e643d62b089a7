#include "comm/zero_copy.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"

namespace plait::comm {
namespace {

// Below this, staging costs less than the offers and the barrier.
constexpr size_t kLeastBytes = size_t{16} << 10;

bool is_given(Location location) { return location.region != 0 || location.offset != 0; }

bool pushes(const Call& call) { return reduces(call.collective) && cuts_buffer(call.collective); }

}  // namespace

ZeroCopy::ZeroCopy(const Regions& regions, const Group& group)
    : regions_(regions), rank_(group.rank), ranks_(group.ranks), sources_(ranks_) {}

bool ZeroCopy::may_serve(const Task& task) const {
  const Call& call = task.call;
  return regions_.are_in_use() && !task.method && call.reduction != Reduction::kScaledSum &&
         (call.bytes() >= kLeastBytes || call.collective == Collective::kAllToAllV);
}

void ZeroCopy::offer(const Task& task, std::span<Offer> offers) {
  const Call& call = task.call;
  const size_t element = size_of(call.type);
  const auto [inputs, outputs] = parts_of(call, rank_, ranks_);
  output_ = {};
  if (pushes(call) && outputs > 0) {
    output_ = regions_.find(task.output, call.count * element);
  }
  // An exchange in place would overwrite what peers have yet to read.
  bool shared = !task.on_device &&
                (inputs == 1 || inputs != outputs || task.input != task.output) &&
                (!pushes(call) || outputs == 0 || output_.region);
  for (int peer = 0; peer < ranks_; ++peer) {
    const Portion portion = !task.sent.empty() ? task.sent[peer]
                            : inputs > 1       ? Portion{peer * call.count, call.count}
                                               : Portion{0, inputs * call.count};
    offers[peer].output = output_.region ? output_.location : kUnneeded;
    if (portion.count == 0) {
      offers[peer].input = kUnneeded;
    } else if (inputs == 1 && peer > 0) {
      offers[peer].input = offers[0].input;
    } else if (shared) {
      const auto* start = static_cast<const std::byte*>(task.input) + portion.offset * element;
      const auto [region, location] = regions_.find(start, portion.count * element);
      shared = region != nullptr;
      if (shared) {
        region->export_edges(start, portion.count * element);
        offers[peer].input = location;
      }
    }
  }
  if (!shared) {
    output_ = {};
    for (Offer& offer : offers) {
      offer.input = {};
    }
  }
}

bool ZeroCopy::serves(std::span<const Offer> offers) {
  return std::ranges::all_of(offers, is_given, &Offer::input);
}

bool ZeroCopy::transfer(const Task& task, std::span<const Offer> offers) {
  const size_t element = size_of(task.call.type);
  for (int peer = 0; peer < ranks_; ++peer) {
    const size_t count = task.received.empty() ? task.call.count : task.received[peer].count;
    sources_[peer].data = regions_.resolve(peer, offers[peer].input, count * element);
    if (sources_[peer].data == nullptr && offers[peer].input.region != 0) {
      return false;
    }
  }
  reduces(task.call.collective) ? reduce(task, offers) : pull(task, offers);
  return are_offered(offers);
}

bool ZeroCopy::are_offered(std::span<const Offer> offers) const {
  for (int peer = 0; peer < ranks_; ++peer) {
    for (const Location location : {offers[peer].input, offers[peer].output}) {
      if (location.region != 0 && regions_.resolve(peer, location, 0) == nullptr) {
        return false;
      }
    }
  }
  return true;
}

void ZeroCopy::reduce(const Task& task, std::span<const Offer> offers) {
  const Call& call = task.call;
  const size_t element = size_of(call.type);
  const bool streamed = task.input != task.output && is_worth_streaming(call.count * element);
  size_t count = call.count;
  targets_.clear();
  if (pushes(call)) {
    const size_t share = round_up(ceil_div(count, ranks_), 64);
    const size_t start = std::min(count, rank_ * share);
    count = std::min(share, count - start);
    for (int peer = 0; peer < ranks_; ++peer) {
      sources_[peer].data += start * element;
      if (offers[peer].output.region != 0) {
        std::byte* output = regions_.resolve(peer, offers[peer].output, call.count * element);
        if (output == nullptr) {
          return;
        }
        targets_.push_back({output + start * element, false, streamed});
      }
    }
  } else {
    targets_.push_back({static_cast<std::byte*>(task.output), false, streamed});
  }
  reducer_for(call.type, call.reduction).reduce({sources_, targets_, count, 1, ranks_});
}

void ZeroCopy::pull(const Task& task, std::span<const Offer> offers) {
  const Call& call = task.call;
  const size_t element = size_of(call.type);
  const size_t outputs = parts_of(call, rank_, ranks_).output;
  const bool streamed = is_worth_streaming(outputs * call.count * element);
  for (int turn = 0; turn < ranks_ && outputs > 0; ++turn) {
    const int peer = (rank_ + turn) % ranks_;
    const Portion portion = !task.received.empty()
                                ? task.received[peer]
                                : Portion{peer % outputs * call.count, call.count};
    if (offers[peer].input.region == 0) {
      continue;
    }
    auto* output = static_cast<std::byte*>(task.output) + portion.offset * element;
    const std::byte* source = sources_[peer].data;
    if (peer == rank_) {  // By the caller's own address, so that a copy onto itself shows as one.
      const size_t inputs = parts_of(call, rank_, ranks_).input;
      const size_t offset = task.sent.empty() ? peer % inputs * call.count : task.sent[peer].offset;
      source = static_cast<const std::byte*>(task.input) + offset * element;
    }
    copy_bytes(source, {output, false, streamed}, portion.count * element);
  }
}

void ZeroCopy::finish(const Task& task) {
  regions_.count_call();
  if (output_.region) {
    output_.region->import_edges(task.output, task.call.bytes());
  }
  decline();
}

}  // namespace plait::comm
