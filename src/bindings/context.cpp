#include "plait/context.h"

#include "bindings/bindings.h"
#include "parallel/context/sequence.h"

namespace plait::bindings {

void bind_context(py::module_& m) {
  using parallel::AttentionCall;
  using parallel::Context;
  using parallel::LinearMode;
  using parallel::Sequence;
  using Tensor = const at::Tensor&;

  py::enum_<ContextMode>(m, "ContextMode")
      .value("auto", ContextMode::kAuto)
      .value("ulysses", ContextMode::kUlysses)
      .value("allgather", ContextMode::kAllGather)
      .value("colossal", ContextMode::kAllGather)
      .value("ring", ContextMode::kRing)
      .value("hybrid", ContextMode::kHybrid);
  py::enum_<LinearMode>(m, "LinearMode")
      .value("auto", LinearMode::kAuto)
      .value("ulysses", LinearMode::kUlysses)
      .value("state", LinearMode::kState);
  py::class_<ContextOptions>(m, "ContextOptions")
      .def(py::init<ContextMode, int, ContextMode, bool, bool>(), "mode"_a, "ulysses_degree"_a,
           "across"_a, "load_balance"_a, "asynchronous"_a)
      .def_readonly("mode", &ContextOptions::mode)
      .def_readonly("ulysses_degree", &ContextOptions::ulysses_degree)
      .def_readonly("across", &ContextOptions::across);
  m.def("context_attention", &context_attention, "group"_a, "query"_a, "key"_a, "value"_a,
        "offsets"_a, "scale"_a, "window"_a, "options"_a, ReleaseGil());
  py::class_<Context>(m, "Context")
      .def(py::init([](const std::optional<ProcessGroup>& group, const ContextOptions& options,
                       LinearMode linear_mode, const kernels::AttentionKernel& kernel) {
             return Context{group.value_or(ProcessGroup()), options, linear_mode, kernel};
           }),
           "group"_a, "options"_a, "linear_mode"_a, "kernel"_a)
      .def(
          "describe_attention",
          [](const Context& self, int64_t heads, int64_t key_heads, int64_t tokens) {
            return parallel::Division::of(self.options, self.size(), heads, key_heads, tokens)
                .describe();
          },
          "heads"_a, "key_heads"_a, "tokens"_a)
      .def(
          "linear_mode",
          [](const Context& self, int64_t key_heads) {
            return parallel::linear_mode_of(self.linear_mode, self.size(), key_heads);
          },
          "key_heads"_a);

  // A member named "value" would replace that property, which crashes torch 2.11's pybind11.
  py::enum_<AttentionCall::Role>(m, "AttentionRole")
      .value("queries", AttentionCall::Role::kQuery)
      .value("keys", AttentionCall::Role::kKey)
      .value("values", AttentionCall::Role::kValue);
  py::class_<AttentionCall>(m, "AttentionCall")
      .def("put", &AttentionCall::put, "role"_a, "tensor"_a, ReleaseGil())
      .def("finish", &AttentionCall::finish, "scale"_a, ReleaseGil());
  py::class_<parallel::Inflow>(m, "Inflow")
      .def("take", [](parallel::Inflow& self) { return self.take(); }, ReleaseGil());

  py::class_<Sequence>(m, "Sequence")
      .def(py::init<Context, kernels::Mask>(), "context"_a, "mask"_a)
      .def_property_readonly("slice", &Sequence::slice)
      .def("begin_attention", &Sequence::begin_attention, "heads"_a, "key_heads"_a, "window"_a)
      .def(
          "delta_attention",
          [](Sequence& self, Tensor query, Tensor key, Tensor value, Tensor decay, Tensor beta,
             Tensor taps) { return self.delta_attention({query, key, value, decay, beta, taps}); },
          "query"_a, "key"_a, "value"_a, "decay"_a, "beta"_a, "taps"_a, ReleaseGil())
      .def("gather", &Sequence::gather, "tensor"_a, ReleaseGil())
      .def("choose_keys", &Sequence::choose_keys, "indexer"_a, "count"_a, ReleaseGil());
}

}  // namespace plait::bindings
