#include "planner/shortage.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <iomanip>
#include <numeric>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "planner/bounds.h"
#include "planner/recomputation.h"

namespace plait::planner {
namespace {

constexpr int64_t kMostDevicesTried = 1 << 16;
constexpr double kStepOfFullness = 1.5;
// So it tries every number up to twice this.
constexpr int64_t kTriesPerDoubling = 256;
// As Balancing::work: for the leanest layout once none fits, and for the fewest devices.
constexpr int64_t kMostWorkOfLeanest = 10'000'000;
constexpr int64_t kMostWorkOfFewest = 20'000'000;

double fullness_of(const Estimate& estimate) {
  return estimate.memory.total() / estimate.memory_bytes;
}

/// Looks for the layout that is least full, among those that save all they can.
class LeanSearch {
 public:
  LeanSearch(Pricer& pricer, const Limits& limits, const Pins& pins)
      : pricer_(pricer),
        pins_(pins),
        choices_(pricer, limits, pins_),
        cutter_(pricer, limits, pins_) {
    pins_.micro_batch = pins.micro_batch.value_or(1);
    if (!pins.schedule && !pins.chunks && !pins.stage_layers) {  // Those may need its stages.
      pins_.overlap = pins.overlap.value_or(false);
    }
    if (!pins.shard) {
      pins_.replicate = pins.replicate.value_or(1);
    }
  }

  std::optional<Fitted> any_that_fits() { return leanest_below(std::nextafter(1.0, 2.0)); }
  /// Goes on from a vain `any_that_fits`. It raises the limit in steps, so that what it finds
  /// within a fixed amount of work is at most one step fuller than the leanest.
  std::optional<Fitted> leanest() {
    while (!best_ && least_rejected_ < kInfinite) {
      leanest_below(least_rejected_ * kStepOfFullness);
    }
    return best_;
  }
  /// So far, as Balancing::work.
  int64_t work() const { return work_ + cutter_.work(); }

 private:
  std::optional<Fitted> leanest_below(double fullness) {
    best_.reset();
    fullness_ = fullness;
    least_rejected_ = kInfinite;
    deadline_ = work() + kMostWorkOfLeanest;
    descend({}, 0);
    return best_;
  }

  // Weights rule out most layouts, so they come first.
  static constexpr std::array kOrder = {Choice::kDegrees,  Choice::kBatch,   Choice::kExperts,
                                        Choice::kSharding, Choice::kContext, Choice::kSchedule,
                                        Choice::kSavings};

  bool rejects(double fullness) {
    if (fullness >= fullness_) {
      least_rejected_ = std::min(least_rejected_, fullness);
    }
    return fullness >= fullness_;
  }

  void descend(const Layout& layout, size_t depth) {
    const Choice choice = kOrder.at(depth);
    std::vector<Layout> options = choices_.options(layout, choice);
    if (choice == Choice::kSchedule && options.size() > 1) {
      options.resize(1);  // The plainest holds fewest micro-batches.
    }
    bool tier_is_full = false;  // Only then may it be leaner to swap less of the state.
    // The last options save most, and an early lean layout prunes most.
    for (const Layout& option : std::views::reverse(options)) {
      if (best_ && (best_->estimate.fits() || work() > deadline_)) {
        return;
      }
      const bool is_complete = choice == Choice::kSavings;
      if (is_complete && !tier_is_full && option != choices_.with_least_state(option)) {
        return;
      }
      if (choice == Choice::kSharding || is_complete) {
        const PipelinePrices prices(pricer_,
                                    is_complete ? option : choices_.with_least_state(option));
        work_ += prices.work();
        if (rejects(least_fullness(pricer_, prices, option, is_complete, is_complete))) {
          continue;
        }
      }
      if (!is_complete) {
        descend(option, depth + 1);
        continue;
      }
      Fitted found = cutter_.leanest(option);
      tier_is_full = tier_is_full || found.estimate.swaps_too_much;
      if (!rejects(fullness_of(found.estimate))) {
        fullness_ = fullness_of(found.estimate);
        best_ = std::move(found);
      }
    }
  }

  Pricer& pricer_;
  Pins pins_;
  Choices choices_;
  Cutter cutter_;
  double fullness_ = kInfinite, least_rejected_ = kInfinite;
  int64_t work_ = 0, deadline_ = 0;
  std::optional<Fitted> best_;
};

std::string bytes_text(double bytes) {
  constexpr std::array kUnits = {"bytes", "KiB", "MiB", "GiB", "TiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) {
    bytes /= 1024;
  }
  return concat(std::fixed, std::setprecision(1), bytes, ' ', kUnits.at(unit));
}

std::string degrees_text(const Layout& layout) {
  std::vector<std::string> degrees;
  for (const auto& [name, degree] : {std::pair{"pipeline", layout.pipeline},
                                     {"replicate", layout.replicate},
                                     {"shard", layout.shard},
                                     {"context", layout.context},
                                     {"tensor", layout.tensor},
                                     {"expert", layout.expert}}) {
    if (degree > 1) {
      degrees.push_back(concat(name, '=', degree));
    }
  }
  return degrees.empty() ? "" : concat(", ", listed(degrees, {}, " "), ',');
}

std::string devices_text(const Cluster& cluster) {
  return listed(
      cluster.parts,
      [](const Cluster::Part& part) { return concat(part.count, " x ", part.device.name); },
      " and ");
}

/// Names the fewest devices on which a layout fits, in the same proportions. It resizes the
/// cluster.
std::string devices_that_would_do(Pricer& pricer, LeanSearch& search, const Pins& pins) {
  const Cluster given = pricer.cluster();
  int common = 0;
  for (const Cluster::Part& part : given.parts) {
    common = std::gcd(common, part.count);
  }
  const int64_t smallest = given.ranks() / common;
  int64_t pinned = 1;
  for (const auto& pin : {pins.pipeline, pins.replicate, pins.shard, pins.context, pins.tensor}) {
    pinned *= pin.value_or(1);
  }
  const auto resize = [&](int64_t devices) {
    for (size_t part = 0; part < given.parts.size(); ++part) {
      pricer.resize(part, static_cast<int>(given.parts[part].count / common * devices / smallest));
    }
  };
  const auto fits = [&](int64_t devices) {
    resize(devices);
    return search.any_that_fits().has_value();
  };
  const int64_t unit = std::lcm(smallest, pinned);
  int64_t enough = std::lcm<int64_t>(unit, pins.expert.value_or(1));
  while (enough <= kMostDevicesTried && !fits(enough)) {
    enough *= 2;
  }
  if (enough > kMostDevicesTried) {
    return "More devices would not help. Lower data.seq_len, or use model.lora.";
  }
  // More devices need not fit better, since degrees must divide them. So it cannot bisect.
  const int64_t deadline = search.work() + kMostWorkOfFewest;
  for (int64_t devices = unit; devices < enough;
       devices +=
       unit * std::max<int64_t>(1, std::bit_floor<uint64_t>(devices / unit / kTriesPerDoubling))) {
    if (search.work() > deadline) {
      resize(enough);
      return concat(devices_text(pricer.cluster()), " would do, and fewer than ", devices,
                    " devices would not.");
    }
    enough = fits(devices) ? devices : enough;
  }
  resize(enough);
  return concat("The fewest devices that would do are ", devices_text(pricer.cluster()), '.');
}

/// A layout that swaps more than there is room for saves nothing, so its lack is no guide.
std::string about_swap(const Pricer& pricer, const Limits& limits, const Pins& pins) {
  Cluster roomy = pricer.cluster();
  double room = Device().swap_bytes;
  for (Cluster::Part& part : roomy.parts) {
    room = std::min(room, std::exchange(part.device.swap_bytes, Device().swap_bytes));
  }
  if (room == Device().swap_bytes) {
    return "";
  }
  Pricer unlimited(pricer.model(), roomy, pricer.workload());
  return LeanSearch(unlimited, limits, pins).any_that_fits()
             ? concat("One would fit if a device could swap more than ", bytes_text(room), ". ")
             : "";
}

}  // namespace

Layout any_layout_that_fits(const Pricer& pricer, const Limits& limits, const Pins& pins) {
  Pricer resized(pricer.model(), pricer.cluster(), pricer.workload());
  LeanSearch search(resized, limits, pins);
  if (const std::optional<Fitted> fitting = search.any_that_fits()) {
    return fitting->layout;
  }
  const std::optional<Fitted> found = search.leanest();
  require(found.has_value(), "plan", "No layout fits on ", devices_text(pricer.cluster()),
          ", and the pinned keys allow none with train.micro_batch=1. Leave more of them to the "
          "planner, or lower train.global_batch.");
  const Fitted& leanest = *found;
  const double needed = leanest.estimate.memory.total();
  const double there = leanest.estimate.memory_bytes;
  const bool is_pinned = pins.replicate || pins.shard || pins.tensor || pins.context ||
                         pins.pipeline || pins.expert || pins.micro_batch || pins.schedule ||
                         pins.chunks || pins.reshard || pins.overlap || pins.swap_activations ||
                         pins.swap_optimizer || pins.swap_master_weights || pins.stage_layers ||
                         pins.recompute;
  const double runtime = leanest.estimate.memory.runtime;
  std::string remedy = runtime >= there ? concat("The runtime alone needs ", bytes_text(runtime),
                                                 ". Allow more memory.")
                                        : devices_that_would_do(resized, search, pins);
  remedy += is_pinned ? " Or leave more of the layout's keys to the planner." : "";
  fail<UsageError>("plan", "No layout fits on ", devices_text(pricer.cluster()), ". The leanest",
                   degrees_text(leanest.layout), " needs ", bytes_text(needed),
                   " on a device that has ", bytes_text(there), ": ", bytes_text(needed - there),
                   " too much. ", about_swap(pricer, limits, pins), remedy);
}

}  // namespace plait::planner
