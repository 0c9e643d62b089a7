#include "bindings/bindings.h"
#include "comm/topology/discovery.h"
#include "comm/topology/file.h"
#include "comm/topology/findings.h"

namespace plait::bindings {

void bind_topology(py::module_& m) {
  using comm::hardware::Finding;
  py::class_<Finding>(m, "Finding")
      .def_readonly("subject", &Finding::subject)
      .def_readonly("text", &Finding::text)
      .def_readonly("is_problem", &Finding::is_problem);
  m.def("examine_topology", &comm::hardware::examine_topology, "patience"_a);
  m.def(
      "examine_adaptors",
      [](comm::Duration patience) {
        return comm::hardware::examine_adaptors(comm::shipped_adaptors(), patience);
      },
      "patience"_a);
  m.def(
      "found_topology", [] { return comm::hardware::text_of({comm::hardware::found_machine()}); },
      "This host as hwloc finds it, in the format of PLAIT_TOPOLOGY.");
}

}  // namespace plait::bindings
