#include "comm/catalogue.h"

#include <algorithm>
#include <limits>
#include <sstream>
#include <utility>

#include "base/error.h"
#include "base/settings.h"
#include "comm/reduce.h"
#include "comm/tuning/table.h"

namespace plait::comm {
namespace {

// The forced algorithm, then each choice.
std::string describe_preferences(const std::string& signature) {
  std::vector<std::string> names = {"auto"};
  for (const Method& method : named_methods()) {
    names.emplace_back(name_of(method));
  }
  std::string text = choice_setting("PLAIT_ALGORITHM", names).value_or("auto");
  for (const auto& [collective, size_class, method] : load_choices(signature)) {
    text += concat(' ', static_cast<int>(collective), ' ', size_class, ' ', name_of(method), ' ',
                   method.burst, ' ', method.variant);
  }
  return text;
}

}  // namespace

Widths widths_of(const Call& call) {
  const size_t narrow = size_of(call.type);
  if (!reduces(call.collective)) {
    return {.narrow = narrow, .wide = narrow};
  }
  return {.narrow = narrow,
          .wide = reducer_for(call.type, call.reduction).wide_bytes,
          .scaled = call.reduction == Reduction::kScaledSum};
}

Catalogue::Catalogue(const Fabric& fabric, Rendezvous& rendezvous) : fabric_(fabric) {
  // Between hosts the link is taken to be the limit, however many ranks share a core.
  costs_.ranks_per_core = fabric.topology().is_one_host() ? fabric.ranks_per_core() : 1;
  for (int index = 0; index < kCollectives; ++index) {
    const auto collective = static_cast<Collective>(index);
    offered_[index] = collective >= Collective::kAllToAllV
                          ? std::vector{Algorithm::kDirect}
                          : algorithms_for(collective, fabric.clusters());
  }
  const auto preferences = rendezvous.step("preferences", [&] {
    custom_ = CustomSchedules::of(fabric.group());
    return concat(custom_.fingerprint(), ' ',
                  fabric.group().rank == 0 ? describe_preferences(fabric.signature()) : "");
  });
  std::istringstream fields(preferences.front());
  std::string fingerprint;
  std::string name;
  fields >> fingerprint >> name;
  for (int rank = 1; rank < fabric.group().ranks; ++rank) {
    if (preferences[rank] != fingerprint + ' ') {
      rendezvous.refuse<UsageError>(concat("PLAIT_SCHEDULES gives ", fabric.group().name(rank),
                                           " other schedules than ", fabric.group().name(0),
                                           ". Give every rank the same file."));
    }
  }
  forced_ = find_method(name);
  find_custom();
  int collective = 0;
  int size_class = 0;
  while (fields >> collective >> size_class >> name) {
    Method method = find_method(name).value_or(Method{});
    fields >> method.burst >> method.variant;
    method.variant = delegates() ? method.variant : kNoVariant;
    choices_.push_back({static_cast<Collective>(collective), size_class, method});
  }
}

void Catalogue::find_custom() {
  for (int index = 0; index < kCollectives; ++index) {
    const auto collective = static_cast<Collective>(index);
    is_custom_[index] = custom_.has(collective) && !is_forced(collective);
  }
}

bool Catalogue::offers(Collective collective, const Method& method) const {
  if (method.kernel) {
    return kernel_ && collective == Collective::kAllReduce && kernel_has(method.algorithm);
  }
  if (method.algorithm == Algorithm::kCustom) {
    return custom_.has(collective);
  }
  return std::ranges::count(offered_.at(static_cast<size_t>(collective)), method.algorithm) > 0;
}

bool Catalogue::wants_kernel() const {
  const std::scoped_lock lock(mutex_);
  return (forced_ && forced_->kernel) ||
         std::ranges::any_of(choices_, &Method::kernel, &Choice::method);
}

void Catalogue::offer_kernel(std::unique_ptr<KernelLeaf> kernel) {
  const std::scoped_lock lock(mutex_);
  kernel_ = std::move(kernel);
  find_custom();
  methods_ = {};
}

void Catalogue::check(const Call& call, const Method& method) const {
  require(offers(call.collective, method), name_of(call.collective), "There is no ",
          name_of(method), " schedule of it for these ranks. Use another algorithm.");
  require(method.variant == kNoVariant || delegates(), name_of(call.collective),
          "No library joins all of these ranks, so none can take a whole call.");
}

void Catalogue::set_choices(const Choices& choices) {
  const std::scoped_lock lock(mutex_);
  choices_ = choices;
  methods_ = {};
}

Method Catalogue::method_for(const Call& call) const {
  const std::scoped_lock lock(mutex_);
  if (is_forced(call.collective)) {
    Method method = cheapest(call, {forced_->algorithm});
    method.kernel = forced_->kernel;
    return method;
  }
  if (is_custom(call.collective)) {
    return cheapest(call, {Algorithm::kCustom});
  }
  for (const auto& [collective, size_class, method] : choices_) {
    if (collective == call.collective && size_class == size_class_of(call) &&
        offers(collective, method)) {
      return method;
    }
  }
  return untuned(call);
}

Method Catalogue::modelled_method(const Call& call) const {
  const std::scoped_lock lock(mutex_);
  return untuned(call);
}

Method Catalogue::untuned(const Call& call) const {
  Method method = cheapest(call, offered_.at(static_cast<size_t>(call.collective)));
  method.variant = delegates() ? 0 : kNoVariant;
  return method;
}

std::set<int> Catalogue::variants() const {
  const std::scoped_lock lock(mutex_);
  std::set<int> variants = {0};
  for (const Choice& choice : choices_) {
    variants.insert(std::max(choice.method.variant, 0));
  }
  return variants;
}

// Prices the largest call of the size class, so that the answer depends on nothing finer.
Method Catalogue::cheapest(const Call& call, const std::vector<Algorithm>& algorithms) const {
  // A burst should stay in a core's own cache, unless each one costs a system call or a turn.
  const size_t burst = fabric_.topology().is_one_host() && fabric_.ranks_per_core() <= 1 &&
                               !fabric_.has_libraries() && !fabric_.has_ipc()
                           ? Method{}.burst
                           : kLongestPayload;
  Method best{.algorithm = algorithms.front(), .burst = burst};
  if (algorithms.size() == 1) {
    return best;
  }
  const Widths widths{.narrow = 2, .wide = widens(call) ? 4U : 2U};
  const size_t count = (size_t{1} << size_class_of(call)) / widths.narrow;
  double least = std::numeric_limits<double>::infinity();
  for (const Algorithm algorithm : algorithms) {
    auto& schedule = priced_[static_cast<size_t>(call.collective)][static_cast<size_t>(algorithm)];
    if (!schedule) {
      schedule.emplace(generate(algorithm, call.collective, fabric_.clusters(), 0));
    }
    const double seconds = simulate(*schedule, fabric_.clusters(), costs_, count, widths, burst);
    if (seconds < least) {
      least = seconds;
      best.algorithm = algorithm;
    }
  }
  return best;
}

Schedule Catalogue::schedule(Collective collective, Algorithm algorithm, int root) const {
  return algorithm == Algorithm::kCustom
             ? custom_.for_root(collective, root)
             : generate(algorithm, collective, fabric_.clusters(), root);
}

const Plan& Catalogue::plan(Collective collective, Algorithm algorithm, int root, Help help) {
  auto& known = plans_[static_cast<size_t>(collective)][static_cast<size_t>(algorithm)];
  const size_t index = static_cast<size_t>(root) * kHelps + static_cast<size_t>(help);
  if (index >= known.size()) {
    known.resize(index + 1);
  }
  if (!known[index]) {
    known[index] =
        std::make_unique<Plan>(Verified(schedule(collective, algorithm, root)), fabric_, help);
  }
  return *known[index];
}

}  // namespace plait::comm
