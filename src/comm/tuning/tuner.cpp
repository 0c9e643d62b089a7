#include "comm/tuning/tuner.h"

#include <algorithm>
#include <functional>
#include <string>

#include "base/error.h"

namespace plait::comm {
namespace {

/// Rank 0's `items`, on every rank.
template <class Items>
Items broadcast(Communicator& communicator, Items items) {
  uint64_t count = items.size();
  communicator.run(Task::broadcast(&count, &count, 1, DataType::kUInt64, 0));
  items.resize(count);
  communicator.run(
      Task::broadcast(items.data(), items.data(), count * sizeof(items[0]), DataType::kUInt8, 0));
  return items;
}

/// Every rank throws the UsageError that `action` throws on rank 0.
void on_rank_0(Communicator& communicator, const std::function<void()>& action) {
  std::string flaw;
  try {
    if (communicator.rank() == 0) {
      action();
    }
  } catch (const UsageError& error) {
    flaw = error.message();
  }
  flaw = broadcast(communicator, flaw);
  require(flaw.empty(), "tuning", flaw);
}

/// The size classes of `range`, still without methods.
std::vector<Verdict> list_classes(const TuningRange& range, int ranks) {
  std::vector<Verdict> classes;
  for (const Collective collective : kTunedCollectives) {
    if (std::ranges::find(range.collectives, collective) == range.collectives.end()) {
      continue;
    }
    const auto class_of = [&](size_t bytes) {
      return size_class_of(call_of_size(collective, DataType::kUInt8, {}, bytes, ranks).count);
    };
    for (int k = class_of(range.least_bytes); k <= class_of(range.most_bytes); ++k) {
      classes.push_back({collective, k});
    }
  }
  return classes;
}

void decide(Communicator& communicator, std::vector<Verdict>& verdicts) {
  size_t bytes = 0;
  for (const Verdict& verdict : verdicts) {
    const Call call = largest_call(verdict.collective, verdict.size_class);
    bytes = std::max(bytes, size_of(call, communicator.ranks()));
  }
  const Stopwatch stopwatch(communicator, Buffers::of(communicator, bytes));
  Track track = track_of(communicator, stopwatch);
  track.variants = communicator.join_variants();
  track.has_kernel =
      std::ranges::count(verdicts, Collective::kAllReduce, &Verdict::collective) > 0 &&
      communicator.open_all_reduce_kernel();
  for (Verdict& verdict : verdicts) {
    verdict.method = find_better_method(track, verdict.collective, verdict.size_class);
  }
}

}  // namespace

Track track_of(Communicator& communicator, const Stopwatch& stopwatch) {
  return {
      .topology = communicator.clusters(),
      .modelled = [&](const Call& call) { return communicator.modelled_method(call); },
      .race =
          [&](const Call& call, bool in_place, const std::vector<Method>& methods, Effort effort) {
            return stopwatch.time(call, in_place, {methods.begin(), methods.end()}, effort);
          }};
}

std::vector<Verdict> tune(Communicator& communicator, const TuningRange& range) {
  require(range.least_bytes <= range.most_bytes && range.most_bytes <= kLargestSize, "tuning",
          "Cannot tune from ", range.least_bytes, " to ", range.most_bytes,
          " bytes. Give a rising range that ends by ", kLargestSize, '.');
  const auto path = table_path();
  on_rank_0(communicator, [&] {
    if (path) {
      check_can_save(*path);
    }
  });
  std::vector<Verdict> verdicts = list_classes(range, communicator.ranks());
  if (communicator.ranks() > 1) {
    decide(communicator, verdicts);
  }
  Choices choices;
  on_rank_0(communicator, [&] {
    choices =
        path ? save_verdicts(*path, communicator.signature(), verdicts) : revised({}, verdicts);
  });
  communicator.set_choices(broadcast(communicator, choices));
  return verdicts;
}

}  // namespace plait::comm
