#include <pybind11/functional.h>
#include <pybind11/stl/filesystem.h>

#include "backend/torch_store.h"
#include "base/settings.h"
#include "bindings/bindings.h"
#include "comm/conformance/collectives.h"
#include "comm/conformance/device.h"
#include "comm/measure/bench.h"
#include "comm/net/interfaces.h"

namespace plait::bindings {
namespace {

void bind_calls(py::module_& m) {
  using comm::Call;
  py::class_<Call>(m, "Call")
      .def_property_readonly("collective",
                             [](const Call& call) { return name_of(call.collective); })
      .def_property_readonly("type", [](const Call& call) { return name_of(call.type); })
      .def_property_readonly(
          "reduction",
          [](const Call& call) {
            return reduces(call.collective) ? std::optional(name_of(call.reduction)) : std::nullopt;
          })
      .def_readonly("count", &Call::count)
      .def("size", py::overload_cast<const Call&, int>(&comm::size_of), "ranks"_a);
  py::class_<comm::Method>(m, "Method")
      .def_property_readonly("algorithm",
                             [](const comm::Method& method) { return name_of(method); })
      .def_readonly("burst", &comm::Method::burst)
      .def_readonly("variant", &comm::Method::variant);

  using comm::Device;
  py::class_<Device, std::shared_ptr<Device>>(m, "Device")
      .def(py::init(&Device::open), "adaptor"_a, "index"_a)
      .def_static(
          "count",
          [](const std::string& adaptor) {
            return count_devices(comm::load_device_adaptor(adaptor));
          },
          "adaptor"_a)
      .def_property_readonly("name", &Device::name)
      .def_property_readonly("model",
                             [](const Device& self) { return std::string(self.info().model); });
  m.def("check_device", &comm::check_device, "device"_a, "timeout"_a, ReleaseGil());

  py::class_<comm::Communicator>(m, "Communicator")
      .def(py::init([](const c10::intrusive_ptr<c10d::Store>& store, int rank, int ranks,
                       comm::Duration timeout, std::shared_ptr<Device> device) {
             const py::gil_scoped_release released;
             backend::TorchStore corner(store, "communicator", rank);
             return std::make_unique<comm::Communicator>(corner, comm::Group{rank, ranks}, timeout,
                                                         comm::Equipment{std::move(device)});
           }),
           "store"_a, "rank"_a, "ranks"_a, "timeout"_a, "device"_a = py::none())
      .def_property_readonly("staged_bytes", &comm::Communicator::staged_bytes)
      .def_property_readonly("library_calls", &comm::Communicator::library_calls)
      .def_property_readonly("signature", &comm::Communicator::signature)
      .def(
          "barrier", [](comm::Communicator& self) { self.run(comm::Task::barrier()); },
          ReleaseGil());
  m.def("conform", &comm::conform, "communicator"_a, ReleaseGil());
}

void bind_bench(py::module_& m) {
  using comm::Bench, comm::Figures, comm::Measurement, comm::Sweep;
  py::class_<Sweep>(m, "Sweep")
      .def(py::init<std::vector<std::string>, size_t, size_t, size_t, std::string, std::string,
                    std::optional<std::string>, bool>(),
           "collectives"_a, "least_bytes"_a, "most_bytes"_a, "factor"_a = Sweep().factor,
           "type"_a = Sweep().type, "reduction"_a = Sweep().reduction, "algorithm"_a = py::none(),
           "shared"_a = false)
      .def("calls", &Sweep::calls, "ranks"_a);
  py::class_<Figures>(m, "Figures")
      .def_readonly("seconds", &Figures::seconds)
      .def_readonly("algorithm_bandwidth", &Figures::algorithm_bandwidth)
      .def_readonly("bus_bandwidth", &Figures::bus_bandwidth)
      .def_readonly("wrong", &Figures::wrong)
      .def_readonly("zero_copy", &Figures::zero_copy);
  py::class_<Measurement>(m, "Measurement")
      .def_readonly("method", &Measurement::method)
      .def_readonly("out_of_place", &Measurement::out_of_place)
      .def_readonly("in_place", &Measurement::in_place);
  py::class_<comm::Gain>(m, "Gain")
      .def_readonly("untuned", &comm::Gain::untuned)
      .def_readonly("factor", &comm::Gain::factor);
  py::class_<comm::Verdict>(m, "Verdict").def_readonly("method", &comm::Verdict::method);
  py::class_<Bench>(m, "Bench")
      .def(py::init<comm::Communicator&, Sweep>(), "communicator"_a, "sweep"_a,
           py::keep_alive<1, 2>())
      .def("calls", &Bench::calls)
      .def("method_for", &Bench::method_for, "call"_a)
      .def("check_memory", &Bench::check_memory, "memory"_a, "tuning"_a)
      .def("tune", &Bench::tune, ReleaseGil())
      .def("measure", &Bench::measure, "call"_a, ReleaseGil())
      .def("compare_with_untuned", &Bench::compare_with_untuned, "call"_a, ReleaseGil())
      .def("schedule", &Bench::schedule, "call"_a)
      .def("price", &Bench::price, "call"_a);
  m.def(
      "race",
      [](const std::vector<comm::Contender>& contenders, const comm::Slowest& slowest, int rounds) {
        return comm::race(contenders, slowest, {.rounds = rounds});
      },
      "contenders"_a, "slowest"_a, "rounds"_a);
}

void bind_interfaces(py::module_& m) {
  using comm::Interface;
  py::class_<Interface>(m, "Interface")
      .def_readonly("name", &Interface::name)
      .def_readonly("is_up", &Interface::is_up)
      .def_property_readonly(
          "address", [](const Interface& self) { return concat(self.address, '/', self.prefix); });
  m.def("list_interfaces", &comm::list_interfaces);
  m.def(
      "choose_interfaces",
      [] {
        return comm::choose_interfaces(comm::list_interfaces(), comm::Scope::kNetwork,
                                       text_setting(comm::kInterfaceSetting));
      },
      "Where a rank would listen for other hosts, best first.");
}

}  // namespace

void bind_comm(py::module_& m) {
  bind_calls(m);
  bind_bench(m);
  py::class_<comm::Choice>(m, "Choice")
      .def_property_readonly("collective",
                             [](const comm::Choice& self) { return name_of(self.collective); })
      .def_readonly("size_class", &comm::Choice::size_class)
      .def_readonly("method", &comm::Choice::method);
  m.def("table_path", &comm::table_path);
  m.def("read_table", &comm::read_table, "path"_a);
  bind_interfaces(m);
}

}  // namespace plait::bindings
