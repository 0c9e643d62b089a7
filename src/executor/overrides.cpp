#include "executor/overrides.h"

#include <torch/library.h>

#include "executor/attention.h"
#include "executor/products.h"

namespace plait::executor {

// An override has the name and the arguments of ATen's operator, which it calls for whatever it
// does not handle. As an operator, it is seen by the profiler and by a recomputation's policy.
TORCH_LIBRARY(plait_aten, library) {
  const auto add = [&](const char* name, auto* function) {
    library.def(name, torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, function));
  };
  add("mm", &fastest_mm);
  add("addmm", &fastest_addmm);
  add("bmm", &fastest_bmm);
  add("_scaled_dot_product_flash_attention_for_cpu", &fastest_attention);
  add("_scaled_dot_product_flash_attention_for_cpu_backward", &fastest_attention_backward);
}

c10::OperatorHandle override_of(const c10::OperatorHandle& stock) {
  const auto& [name, overload] = stock.operator_name();
  return name.starts_with("aten::")
             ? c10::Dispatcher::singleton().findSchema({"plait_" + name, overload}).value_or(stock)
             : stock;
}

}  // namespace plait::executor
