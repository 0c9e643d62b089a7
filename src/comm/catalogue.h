#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "comm/custom.h"
#include "comm/method.h"
#include "comm/plan.h"
#include "comm/schedule/simulator.h"
#include "comm/shots/leaf.h"

namespace plait::comm {

Widths widths_of(const Call& call);

/// Chooses the method for each call, the same on every rank, and keeps the plans that were needed.
class Catalogue {
 public:
  /// Every rank takes the first rank's PLAIT_ALGORITHM and tuning table. All must have the same
  /// custom schedules.
  Catalogue(const Fabric& fabric, Rendezvous& rendezvous);

  const Costs& costs() const { return costs_; }
  /// Whether calls play a custom schedule, unless they name a method.
  bool is_custom(Collective collective) const {
    return is_custom_[static_cast<size_t>(collective)];
  }
  Schedule schedule(Collective collective, Algorithm algorithm, int root) const;
  /// Those of the cluster's library that calls may use.
  std::set<int> variants() const;
  /// Whether the setting or the table names the all-reduce kernel.
  bool wants_kernel() const;
  /// While this is null, methods that name it are passed over.
  KernelLeaf* kernel() const { return kernel_.get(); }
  /// No work may be under way.
  void offer_kernel(std::unique_ptr<KernelLeaf> kernel);

  /// These four are for any thread. The last throws a UsageError unless `method` can play `call`.
  Method method_for(const Call& call) const;
  Method modelled_method(const Call& call) const;
  void set_choices(const Choices& choices);
  void check(const Call& call, const Method& method) const;

  /// These two are for one thread at a time, and quick once they have met a case.
  const Method& remembered_method(const Call& call) {
    auto& method =
        methods_[static_cast<size_t>(call.collective)][size_class_of(call)][widens(call) ? 1 : 0];
    if (!method) {
      method = method_for(call);
    }
    return *method;
  }
  const Plan& plan(Collective collective, Algorithm algorithm, int root, Help help);

 private:
  static constexpr int kSizeClasses = 52;
  template <class Item>
  using ByCollective = std::array<Item, kCollectives>;

  static int size_class_of(const Call& call) { return comm::size_class_of(call.bytes()); }
  // Whether partial results are priced as twice as wide. Rarer cases than half types are not.
  static bool widens(const Call& call) {
    return reduces(call.collective) && is_floating(call.type) && size_of(call.type) == 2;
  }

  bool delegates() const { return fabric_.has_libraries() && fabric_.clusters().is_one_host(); }
  bool offers(Collective collective, const Method& method) const;
  bool is_forced(Collective collective) const { return forced_ && offers(collective, *forced_); }
  void find_custom();
  Method untuned(const Call& call) const;
  Method cheapest(const Call& call, const std::vector<Algorithm>& algorithms) const;

  const Fabric& fabric_;
  Costs costs_;
  std::optional<Method> forced_;
  std::unique_ptr<KernelLeaf> kernel_;
  ByCollective<std::vector<Algorithm>> offered_;
  CustomSchedules custom_;
  ByCollective<bool> is_custom_ = {};

  mutable std::mutex mutex_;
  Choices choices_;
  mutable ByCollective<std::array<std::optional<Verified>, kAlgorithms>> priced_;

  // By size class, then by `widens`.
  ByCollective<std::array<std::array<std::optional<Method>, 2>, kSizeClasses>> methods_;
  // By root, then by help.
  ByCollective<std::array<std::vector<std::unique_ptr<Plan>>, kAlgorithms + 1>> plans_;
};

}  // namespace plait::comm
