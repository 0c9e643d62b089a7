#include "executor/executable.h"

#include <ATen/ATen.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/record_function.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <ranges>
#include <string>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "executor/buffers.h"
#include "executor/host.h"
#include "memory/storage.h"

namespace plait::executor {
namespace {

using compiler::Slot;
using compiler::Step;

constexpr std::string_view kForeign = "python.";
/// The mask that dropout on the CPU would draw. Its last argument is the probability of a 1.
constexpr std::string_view kKeep = "plait.keep";

}  // namespace

class Executable::Run {
 public:
  explicit Run(const Executable& plan)
      : slots_(plan.program_.slots),
        places_(plan.places_),
        values_(slots_.size()),
        symbols_(plan.program_.symbols) {}

  /// Gives the `arrivals` to these slots.
  void receive(Values& arrivals, std::span<const int> slots, const Action& action) {
    const std::string_view source =
        action.step != nullptr ? action.step->name.c_str() : "its caller";
    require(arrivals.size() == slots.size(), "compile", "A graph expects ", slots.size(),
            " values from ", source, ", but got ", arrivals.size(), ".");
    for (size_t index = 0; index < slots.size(); ++index) {
      values_[slots[index]] = std::move(arrivals[index]);
    }
    arrivals.clear();
    action.discovery.apply(values_, symbols_);
    for (const int slot : slots) {
      if (places_[slot].is_counted_on) {
        conform(slot, source);
      }
    }
  }

  void call(const Action& action) {
    const Step& step = *action.step;
    for (const int slot : step.operands) {
      passed_.push_back(value(slot));
    }
    action.call ? action.call(passed_) : draw_mask(step);
    receive(passed_, step.results, action);
  }

  void launch(const Step& step) {
    RECORD_FUNCTION(step.name, c10::ArrayRef<const c10::IValue>());
    c10::SmallVector<void*, 16> buffers;
    for (const int slot : step.operands) {
      const Place& place = places_[slot];
      const auto* const start =
          static_cast<const std::byte*>(values_[place.base].toTensor().const_data_ptr());
      buffers.push_back(const_cast<std::byte*>(start) + place.shift.at(symbols_));
    }
    bool has_work = false;
    for (const int slot : step.results) {
      const at::Tensor& result = (values_[slot] = allocate(slot)).toTensor();
      buffers.push_back(result.mutable_data_ptr());
      has_work |= result.numel() > 0;
    }
    if (has_work) {
      TorchHost host(places_[step.results[0]].device);
      step.kernel->run({buffers.data(), buffers.size()}, symbols_, host);
    }
  }

  void drop(std::span<const int> slots) {
    for (const int slot : slots) {
      values_[slot] = c10::IValue();
    }
  }

  Values outputs(std::span<const int> slots) {
    Values outputs;
    outputs.reserve(slots.size());
    for (const int slot : slots) {
      if (values_[slot].isNone()) {  // A view that is returned twice is one tensor.
        values_[slot] = value(slot);
      }
      outputs.push_back(values_[slot]);
    }
    return outputs;
  }

 private:
  at::DimVector evaluated(const compiler::Sizes& sizes) const {
    at::DimVector numbers;
    for (const compiler::Size& size : sizes) {
      numbers.push_back(size.at(symbols_));
    }
    return numbers;
  }

  at::Tensor allocate(int slot) const {
    const compiler::Layout& layout = slots_[slot].layout;
    return new_buffer(evaluated(layout.sizes), evaluated(layout.strides), places_[slot].dtype,
                      places_[slot].device);
  }

  c10::IValue value(int slot) const {
    const Place& place = places_[slot];
    if (slots_[slot].kind == Slot::Kind::kSize) {
      return slots_[slot].size.at(symbols_);
    }
    if (place.base == slot) {
      return values_[slot];
    }
    const compiler::Layout& layout = slots_[slot].layout;
    return view_of(values_[place.base].toTensor(), evaluated(layout.sizes),
                   evaluated(layout.strides), place.dtype, place.shift.at(symbols_));
  }

  /// Operators need not give the strides that tracing saw, nor saved-tensor hooks keep them.
  void conform(int slot, std::string_view source) {
    const at::Tensor& tensor = values_[slot].toTensor();
    const compiler::Layout& layout = slots_[slot].layout;
    const at::DimVector sizes = evaluated(layout.sizes);
    if (!tensor.defined() || tensor.sizes() != at::IntArrayRef(sizes)) {
      fail<UsageError>("compile", "A graph was traced with a tensor of sizes ",
                       at::IntArrayRef(sizes), " from ", source, ", but got ",
                       tensor.defined() ? concat(tensor.sizes()) : "none",
                       ". An operator's fake implementation must give the sizes of its real one.");
    }
    if (!lies_as(tensor, evaluated(layout.strides), places_[slot].dtype, places_[slot].device)) {
      at::Tensor copy = allocate(slot);
      copy_into(copy, tensor);
      values_[slot] = std::move(copy);
    }
  }

  void draw_mask(const Step& step) {
    const double probability = std::get<double>(step.arguments.at(step.arguments.size() - 1).value);
    passed_ = {allocate(step.results.at(0)).bernoulli_(probability)};
  }

  const std::vector<Slot>& slots_;
  const std::vector<Place>& places_;
  Values values_, passed_;
  std::vector<int64_t> symbols_;
};

Executable::Executable(compiler::Program program, std::span<const Call> foreign)
    : program_(std::move(program)), places_(program_.slots.size()) {
  place_slots();
  plan_actions(foreign);
  plan_lifetimes();
}

void Executable::place_slots() {
  for (size_t slot = 0; slot < places_.size(); ++slot) {
    places_[slot].base = static_cast<int>(slot);
    if (program_.slots[slot].kind == Slot::Kind::kTensor) {
      places_[slot].dtype = dtype_named(program_.slots[slot].dtype);
      places_[slot].device = at::Device(program_.slots[slot].device);
    }
  }
  const auto start = [&](int slot) {
    return program_.slots[slot].layout.offset *
           static_cast<int64_t>(c10::elementSize(places_[slot].dtype));
  };
  for (const Step& step : program_.steps) {
    if (step.kind == Step::Kind::kView) {
      Place& view = places_[step.results[0]];
      view.base = places_[step.operands[0]].base;
      view.shift = start(step.results[0]) - start(view.base);
    }
    if (step.kind == Step::Kind::kView || step.kind == Step::Kind::kKernel) {
      for (const int slot : step.operands) {
        places_[places_[slot].base].is_counted_on = true;
      }
    }
  }
}

void Executable::plan_actions(std::span<const Call> foreign) {
  SymbolFinder finder(program_);
  const auto require_sizes = [&](std::span<const int> slots) {
    for (const int index : slots) {
      const Slot& slot = program_.slots[index];
      for (const compiler::Sizes& sizes :
           {slot.layout.sizes, slot.layout.strides, {slot.size, places_[index].shift}}) {
        std::ranges::for_each(sizes, [&](const auto& size) { finder.require_known(size); });
      }
    }
  };
  actions_.emplace_back().discovery = finder.after(program_.inputs);
  require_sizes(program_.inputs);
  for (const Step& step : program_.steps) {
    if (step.kind == Step::Kind::kView || step.kind == Step::Kind::kSize || is_formula(step)) {
      continue;
    }
    Action& action = actions_.emplace_back();
    action.step = &step;
    require_sizes(step.operands);
    if (step.kind == Step::Kind::kCall && step.name != kKeep) {
      action.discovery = finder.after(step.results);
      action.call = step.name.starts_with(kForeign)
                        ? foreign[std::stoul(step.name.substr(kForeign.size()))]
                        : operator_call(step);
    }
    require_sizes(step.results);
  }
  require_sizes(program_.outputs);
}

void Executable::plan_lifetimes() {
  std::vector<bool> is_needed(places_.size());
  for (const int slot : program_.outputs) {
    is_needed[places_[slot].base] = true;
  }
  for (Action& action : std::views::reverse(actions_)) {
    const auto use = [&](int slot) {
      if (const int base = places_[slot].base; !is_needed[base]) {
        is_needed[base] = true;
        action.last_uses.push_back(base);
      }
    };
    if (action.step == nullptr) {
      std::ranges::for_each(program_.inputs, use);
    } else {
      std::ranges::for_each(action.step->operands, use);
      std::ranges::for_each(action.step->results, use);
    }
  }
}

Values Executable::run(Values inputs) const {
  for (const c10::IValue& input : inputs) {
    require(!input.isTensor() || memory::Wrapper::of(input.toTensor()) == nullptr, "compile",
            "A compiled function got a DTensor, whose collectives tracing cannot see. Pass it "
            "`tensor.to_local()`.");
  }
  const at::NoGradGuard no_gradients;
  const at::AutoDispatchBelowAutograd below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Run run(*this);
  for (const Action& action : actions_) {
    if (action.step == nullptr) {
      run.receive(inputs, program_.inputs, action);
    } else if (action.step->kind == Step::Kind::kCall) {
      run.call(action);
    } else {
      run.launch(*action.step);
    }
    run.drop(action.last_uses);
  }
  return run.outputs(program_.outputs);
}

}  // namespace plait::executor
