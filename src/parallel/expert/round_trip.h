// The task graph that forward and backward share: rows go out to their experts, are worked on in
// tiles, come back and are added up. Each row ends in one fp32 *scalar*, which travels with it.
#pragma once

#include <functional>

#include "kernels/primitives.h"
#include "parallel/expert/scheduler.h"
#include "parallel/expert/wire.h"

namespace plait::parallel {

/// What the layers of one GroupedExperts share.
struct ExpertTeam {
  ProcessGroup group;
  ExpertScheduling scheduling;
  kernels::Gating gating;
  Scheduler scheduler = {};
  WireWindow window = {};
};

/// Rows of some width, each with its scalar.
struct Rows {
  static Rows empty(int64_t count, const at::Tensor& like);

  at::Tensor values(layout::Range range) const {
    return rows_in(padded, range).narrow(1, 0, width);
  }
  at::Tensor scalars(layout::Range range) const;
  layout::Range all() const { return {0, padded.size(0)}; }

  at::Tensor padded;
  int64_t width = 0;
};

/// Neighbouring rows that have arrived.
struct Tile {
  struct Run {
    int64_t expert;
    layout::Range rows;
  };

  layout::Range rows;
  std::vector<Run> runs;
};

class RoundTrip {
 public:
  struct Stage {
    Queue queue;
    std::function<void(const Tile&)> work;
  };

  /// Each slot takes its token's row of `source`, and its entry of `scalars` if that is defined.
  RoundTrip(ExpertTeam& team, const Routes& routes, at::Tensor source, const at::Tensor& scalars,
            bool have_met);

  /// Every tile passes the stages in order. They read `arrived` and fill `results`.
  void add_stages(const std::vector<Stage>& stages);
  /// Work on all of one expert's rows that nothing waits for. It follows the stages.
  void add_extra(const std::function<void(const Tile::Run&)>& work);
  /// `arrived`, in memory that outlasts the pass, once that has run.
  Rows keep_arrived();
  /// Returns each token's sum of its results, and each slot's result's scalar if those are wanted.
  std::pair<at::Tensor, at::Tensor> run(bool wants_scalars);

  Rows arrived, results;

 private:
  size_t add(Queue queue, int phase, std::vector<size_t> after, std::function<void()> run);
  void add_outward(const at::Tensor& scalars);
  void add_send(Leg leg, int64_t expert, std::vector<size_t> after);
  size_t add_arrival(Leg leg, int64_t expert);
  std::vector<Tile> tiles() const;

  ExpertTeam& team_;
  const Routes& routes_;
  ExpertScheduling scheduling_;
  at::Tensor source_;
  const kernels::Primitives& primitives_;
  Rows leaving_;
  std::unique_ptr<Wire> wire_;  // Null on one rank.
  TaskGraph graph_;
  std::vector<size_t> sends_;
  // By expert: the task that brings its rows, and those that end its tiles.
  std::vector<size_t> brought_;
  std::vector<std::vector<size_t>> worked_;
};

}  // namespace plait::parallel
