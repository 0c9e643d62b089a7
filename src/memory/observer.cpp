#include "memory/observer.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "base/error.h"

namespace plait::memory {
namespace {

/// Borrowed: it lies between autograd and the backends, and torch registers nothing for it.
constexpr c10::DispatchKey kObserverKey = c10::DispatchKey::Fake;

thread_local Observer* newest_observer = nullptr;

/// What an operator calls is part of it.
class Unobserved {
 public:
  Unobserved() : observer_(std::exchange(newest_observer, nullptr)) {}
  ~Unobserved() { newest_observer = observer_; }
  Unobserved(const Unobserved&) = delete;
  Unobserved& operator=(const Unobserved&) = delete;

 private:
  Observer* observer_;
  c10::impl::ExcludeDispatchKeyGuard key_{kObserverKey};
};

bool is_costly(std::string_view name) {
  constexpr std::array<std::string_view, 6> kEndings = {"mm",     "mm_v2",       "mv",
                                                        "linear", "convolution", "_trilinear"};
  return name.find("attention") != std::string_view::npos ||
         std::ranges::any_of(kEndings, [&](auto ending) { return name.ends_with(ending); });
}

void collect_tensors(const c10::IValue& value, Tensors& tensors) {
  if (value.isTensor()) {
    tensors.push_back(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      collect_tensors(item, tensors);
    }
  }
}

void observe(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
             torch::jit::Stack* stack) {
  const Observer* const observer = newest_observer;
  const Unobserved unobserved;
  const auto below = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kObserverKey);
  const c10::FunctionSchema& schema = handle.schema();
  const size_t first = stack->size() - schema.arguments().size();
  // Collectives write without saying so, or give results that are not ready yet.
  const bool is_collective = schema.name().find("c10d") != std::string::npos;
  bool has_effects = is_collective;
  Tensors inputs;
  for (size_t index = 0; observer != nullptr && index < schema.arguments().size(); ++index) {
    const size_t before = inputs.size();
    collect_tensors((*stack)[first + index], inputs);
    const c10::AliasInfo* const alias = schema.arguments()[index].alias_info();
    has_effects |= alias != nullptr;
    if (is_collective || (alias != nullptr && alias->isWrite())) {
      std::for_each(inputs.begin() + before, inputs.end(),
                    [&](const at::Tensor& tensor) { observer->note_write(tensor); });
    }
  }
  // A compiler traces with meta tensors, and only in the first run.
  const auto is_meta = [](const at::Tensor& tensor) { return tensor.is_meta(); };
  if (has_effects || inputs.empty() || std::ranges::any_of(inputs, is_meta)) {
    handle.redispatchBoxed(below, stack);
    return;
  }
  // What a compiled graph calls in the place of an operator goes by that operator's name.
  const std::string name =
      schema.name().substr(schema.name().starts_with("plait_aten::") ? std::size("plait_") - 1 : 0);
  const Ledger::Call call{name, is_costly(name), handle.hasTag(at::Tag::nondeterministic_seeded),
                          false, inputs};
  const Ledger::Values results = observer->ledger().run(call, [&] {
    handle.redispatchBoxed(below, stack);
    return Ledger::Values(stack->begin() + first, stack->end());
  });
  stack->resize(first);
  stack->insert(stack->end(), results.begin(), results.end());
}

bool register_observer() {
  if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(kObserverKey)) {
    fail("recompute", "Something else uses the dispatch key ", kObserverKey,
         ", which a policy needs. Recompute everything, or use torch 2.13.");
  }
  // Never destroyed: regions may outlive every static object.
  auto* const all = new torch::Library(torch::Library::IMPL, "_", kObserverKey, __FILE__, __LINE__);
  all->fallback(torch::CppFunction::makeFromBoxedFunction<&observe>());
  return true;
}

}  // namespace

Observer::Observer(Ledger& ledger) : ledger_(ledger), outer_(newest_observer) {
  if (ledger.has_policy()) {
    [[maybe_unused]] static const bool is_registered = register_observer();
    key_.emplace(kObserverKey);
  }
  newest_observer = this;
}

Observer::~Observer() { newest_observer = outer_; }

void Observer::note_write(const at::Tensor& tensor) const {
  for (const Observer* each = this; each != nullptr; each = each->outer_) {
    each->ledger_.forget(tensor);
  }
}

Tensors operation(const char* name, Cost cost, at::TensorList inputs,
                  c10::function_ref<Tensors()> compute) {
  const Observer* const observer = newest_observer;
  if (observer == nullptr) {
    return compute();
  }
  const Unobserved unobserved;
  const Ledger::Values values = observer->ledger().run(
      {concat("plait::", name), cost == Cost::kCostly, false, true, inputs.vec()}, [&] {
        const Tensors results = compute();
        return Ledger::Values(results.begin(), results.end());
      });
  Tensors results;
  for (const c10::IValue& value : values) {
    results.push_back(value.toTensor());
  }
  return results;
}

void amendment(const at::Tensor& target, c10::function_ref<void()> change) {
  const Observer* const observer = newest_observer;
  const Unobserved unobserved;
  observer != nullptr ? observer->ledger().amend(target, change) : change();
}

}  // namespace plait::memory
