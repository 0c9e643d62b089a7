// Branch and bound over the tree of choices. It refines first what looks fastest, and drops what
// its bound keeps out of the table. So it ends with the result of trying everything, unless there
// are so many close layouts that it runs out of work.
#include "planner/search.h"

#include <algorithm>
#include <array>
#include <deque>
#include <iomanip>
#include <map>
#include <queue>
#include <set>
#include <tuple>

#include "base/error.h"
#include "planner/bounds.h"
#include "planner/recomputation.h"
#include "planner/shortage.h"

namespace plait::planner {
namespace {

// Times that are equal as floats tie. StepBounds stay below them, so that all that tie are
// compared.
constexpr double kBelowTies = 1 - 1e-6;
// As Balancing::work. Until the table is full, it may take some times as much.
constexpr int64_t kMostWork = 2'500'000;
constexpr int64_t kMoreWorkPerRow = 50'000;
constexpr int kPatience = 3;
constexpr int kPatienceOfFirstCut = 10;
// For the rows' final cuts: as Balancing::patience, and the work after which no other is begun.
constexpr int kPatienceOfProof = 40;
constexpr int64_t kMostWorkOfProofs = 2'000'000;

/// Among equally fast layouts, the one with least of this wins.
int complexity_of(const Layout& layout) {
  int count = 0;
  for (const bool is_used :
       {layout.tensor > 1, layout.context > 1, layout.pipeline > 1, layout.expert > 1,
        layout.replicate > 1 && layout.shard > 1, layout.schedule != Schedule::k1F1B,
        layout.chunks > 2, layout.reshard, layout.overlap, layout.shares, layout.swap_activations,
        layout.swap_optimizer || layout.swap_master_weights, layout.swap_master_weights,
        layout.context_options.mode != ContextMode::kAuto,
        layout.linear_mode != layout::LinearMode::kAuto,
        layout.encoder_recompute != Recompute::kNone,
        std::ranges::count(layout.recompute, Recompute::kNone) < std::ssize(layout.recompute)}) {
    count += is_used ? 1 : 0;
  }
  return count;
}

std::string seconds_text(double seconds) {
  if (seconds >= 100) {
    return concat(std::fixed, std::setprecision(0), seconds, " s");
  }
  return seconds < 0.1 ? concat(std::setprecision(3), seconds * 1000, " ms")
                       : concat(std::setprecision(3), seconds, " s");
}

/// The largest cause, and the second if that is at least half as large.
std::string why_slower(const TimeUse& slower, const TimeUse& first) {
  if (static_cast<float>(slower.total()) <= static_cast<float>(first.total())) {
    return "it is as fast, but no simpler";
  }
  std::array causes = {std::pair{&TimeUse::computing, "its busiest rank computes"},
                       std::pair{&TimeUse::recomputing, "it recomputes"},
                       std::pair{&TimeUse::optimizer, "the optimizer takes"},
                       std::pair{&TimeUse::sharding, "weights and gradients travel"},
                       std::pair{&TimeUse::tensor, "tensor transfers take"},
                       std::pair{&TimeUse::context, "context transfers take"},
                       std::pair{&TimeUse::expert, "the experts' all-to-all takes"},
                       std::pair{&TimeUse::bubble, "the pipeline idles"},
                       std::pair{&TimeUse::swap, "swapping takes"}};
  const auto loss = [&](const auto& cause) { return slower.*cause.first - first.*cause.first; };
  std::ranges::sort(causes, std::greater(), loss);
  const auto text = [&](const auto& cause) {
    return concat(cause.second, ' ', seconds_text(loss(cause)), " longer");
  };
  return text(causes[0]) +
         (2 * loss(causes[1]) >= loss(causes[0]) ? ", and " + text(causes[1]) : "");
}

Choice after(Choice choice) { return static_cast<Choice>(static_cast<int>(choice) + 1); }

class TreeSearch {
 public:
  TreeSearch(Pricer& pricer, const Limits& limits, const Pins& pins, int count)
      : pricer_(pricer),
        choices_(pricer, limits, pins),
        bounds_(pricer, choices_),
        cutter_(pricer, limits, pins),
        count_(count) {
    if (!allows({}, Choice::kDegrees)) {
      choices_.refuse();
    }
  }

  void run() {
    branch({}, Choice::kDegrees, {});
    const int64_t most = kMostWork + kMoreWorkPerRow * count_;
    // A batch with many divisors may use up all that before any layout is complete.
    int64_t least = kPatienceOfFirstCut * most;
    while (!queue_.empty() &&
           work() < std::max(least, (std::ssize(table_) < count_ ? kPatience : 1) * most)) {
      const size_t index = queue_.top().second;
      queue_.pop();
      const auto [layout, made, outlook] = std::move(nodes_[index]);
      if (outlook.least * kBelowTies >
          (made < Choice::kSchedule ? last_place() : to_beat(layout))) {
        continue;
      }
      if (made == Choice::kSavings) {
        least = std::min(least, work() + most / 2);
        evaluate(layout);
      } else {
        branch(layout, after(made), outlook);
      }
    }
  }

  /// The search has little work for each cut. Those that it could not prove get more, the fastest
  /// row first.
  void prove_cuts() {
    const int64_t most = work() + kMostWorkOfProofs;
    std::set<std::vector<int>> tried;
    while (true) {
      const auto next = std::ranges::find_if(table_, [&](const Row& row) {
        return !row.second.is_proven && !tried.contains(row.first);
      });
      if (next == table_.end() || work() >= most) {
        return;
      }
      tried.insert(next->first);
      const std::vector<Fitted> contenders =
          cutter_.contenders(next->second.layout, kPatienceOfProof);
      next->second.is_proven = !contenders.empty() && contenders[0].is_proven;
      const Layout known = next->second.layout;
      for (const Fitted& each : contenders) {
        if (each.layout != known) {
          work_ += work_of_simulation(each.layout);
          enter({each.layout, pricer_.estimate(each.layout), "", each.is_proven});
        }
      }
    }
  }

  std::vector<Candidate> table() const {
    std::vector<Candidate> rows;
    rows.reserve(table_.size());
    for (const auto& [row, candidate] : table_) {
      rows.push_back(candidate);
    }
    return rows;
  }

 private:
  struct Node {
    Layout layout;
    Choice made;
    Outlook outlook;
  };
  using Row = std::pair<std::vector<int>, Candidate>;
  /// Its likely seconds, and its node.
  using Entry = std::pair<double, size_t>;

  int64_t work() const { return work_ + bounds_.work() + cutter_.work(); }

  int64_t work_of_simulation(const Layout& layout) const {
    return int64_t{2} * layout.stages() * layout.micro_batches(pricer_.workload());
  }

  bool allows(const Layout& layout, Choice choice) {
    return choice == Choice::kSavings ||
           std::ranges::any_of(choices_.options(layout, choice),
                               [&](const Layout& option) { return allows(option, after(choice)); });
  }

  void branch(const Layout& layout, Choice choice, const Outlook& inherited) {
    for (Layout& option : choices_.options(layout, choice)) {
      const auto [least, likely] = bounds_.outlook(option, choice);
      if (least < kInfinite && least * kBelowTies <= last_place()) {
        queue_.emplace(likely, nodes_.size());
        nodes_.push_back({std::move(option), choice, {std::max(least, inherited.least), likely}});
      }
    }
  }

  /// Cuts it, and enters it in the table if it is fast enough.
  void evaluate(const Layout& layout) {
    // Other ways to save memory than recomputing are only for where the plain layout lacks some.
    const Layout plain = choices_.options(layout, Choice::kSavings).front();
    const bool is_plain = layout == plain;
    if (!is_plain && is_roomy(plain)) {
      return;
    }
    const std::vector<Fitted> contenders = cutter_.contenders(layout);
    if (is_plain) {
      roomy_[key_of(plain)] = !contenders.empty() && contenders[0].is_roomy;
    }
    const int micro_batches = layout.micro_batches(pricer_.workload());
    for (const Fitted& each : contenders) {
      if (least_with_bubble(each.estimate, layout, micro_batches) * kBelowTies <= to_beat(layout)) {
        const size_t rows = table_.size();
        enter({each.layout, pricer_.estimate(each.layout), "", each.is_proven});
        // A simulation that adds a row is free, or long timetables would leave the table short.
        const bool counts = layout.pipeline > 1 && table_.size() == rows;
        work_ += counts ? work_of_simulation(layout) : 0;
      }
    }
  }

  std::vector<int> key_of(const Layout& plain) {
    std::vector<int> key = choices_.row_of(plain);
    key.insert(key.end(), {static_cast<int>(plain.schedule), plain.chunks, plain.micro_batch,
                           plain.shard, plain.reshard, plain.overlap, plain.shares});
    return key;
  }

  bool is_roomy(const Layout& plain) {
    const auto [found, is_new] = roomy_.try_emplace(key_of(plain));
    if (is_new) {
      found->second = cutter_.roomy(plain).has_value();
    }
    return found->second;
  }

  /// The seconds that a new row must beat.
  double last_place() const {
    return std::ssize(table_) < count_ ? kInfinite : table_.back().second.estimate.time.total();
  }

  double to_beat(const Layout& layout) {
    const auto found = std::ranges::find(table_, choices_.row_of(layout), &Row::first);
    return found == table_.end() ? last_place() : found->second.estimate.time.total();
  }

  void enter(Candidate candidate) {
    const auto order = [](const Row& row) {
      const auto& [layout, estimate, loses_by, is_proven] = row.second;
      return std::tuple(static_cast<float>(estimate.time.total()), complexity_of(layout),
                        estimate.peak_bytes);
    };
    Row row{choices_.row_of(candidate.layout), std::move(candidate)};
    if (const auto rival = std::ranges::find(table_, row.first, &Row::first);
        rival != table_.end()) {
      if (order(*rival) <= order(row)) {
        return;
      }
      table_.erase(rival);
    }
    const auto place = std::ranges::upper_bound(table_, order(row), {}, order);
    table_.insert(place, std::move(row));
    if (std::ssize(table_) > count_) {
      table_.pop_back();
    }
  }

  Pricer& pricer_;
  Choices choices_;
  StepBounds bounds_;
  Cutter cutter_;
  int count_;
  int64_t work_ = 0;
  std::deque<Node> nodes_;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> queue_;
  std::map<std::vector<int>, bool> roomy_;
  /// The fastest first.
  std::vector<Row> table_;
};

}  // namespace

std::vector<Candidate> search(Pricer& pricer, const Limits& limits, const Pins& pins, int count) {
  require(count >= 1, "plan", "It cannot list ", count, " layouts. Ask for at least 1.");
  TreeSearch tree(pricer, limits, pins, count);
  tree.run();
  tree.prove_cuts();
  std::vector<Candidate> found = tree.table();
  if (found.empty()) {
    const Layout layout = any_layout_that_fits(pricer, limits, pins);
    found.push_back({layout, pricer.estimate(layout), "",
                     layout.stages() == 1 || pins.stage_layers.has_value()});
  }
  for (size_t row = 1; row < found.size(); ++row) {
    found[row].loses_by = why_slower(found[row].estimate.time, found[0].estimate.time);
  }
  return found;
}

}  // namespace plait::planner
