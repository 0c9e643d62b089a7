#include "backend/backend.h"

#include "backend/completions.h"
#include "backend/phase.h"
#include "base/error.h"
#include "bindings/bindings.h"
#include "comm/communicator.h"

namespace plait::bindings {

void bind_backend(py::module_& m) {
  m.def(
      "create_backend",
      [](const c10::intrusive_ptr<c10d::Store>& store, int rank, int ranks,
         std::vector<int> job_ranks, comm::Duration timeout) {
        return backend::create_backend(
            store, {.rank = rank, .ranks = ranks, .job_ranks = std::move(job_ranks)}, timeout);
      },
      "store"_a, "rank"_a, "ranks"_a, "job_ranks"_a, "timeout"_a, ReleaseGil(),
      "Joins a group. `job_ranks` holds its members' ranks in the job, or nothing for the job.");
  m.def(
      "shared_empty",
      [](const c10::intrusive_ptr<c10d::Backend>& group, const std::vector<int64_t>& sizes,
         at::ScalarType type) { return backend::empty(*group, sizes, type); },
      "backend"_a, "sizes"_a, "dtype"_a, ReleaseGil(),
      "A collective that gives a tensor which the other ranks of the host map too.");
  m.def(
      "backend_facts",
      [](const c10::intrusive_ptr<c10d::Backend>& group) {
        const auto peers = backend::communicator_of(*group);
        require(peers != nullptr, "counters", "The group's backend is ", group->getBackendName(),
                ". Use a plait group.");
        return std::tuple(peers->staged_bytes(), peers->library_calls(), peers->libraries());
      },
      "backend"_a);
  py::module_::import("atexit").attr("register")(
      py::cpp_function(&backend::completions::stop, ReleaseGil()));

  py::class_<backend::Phases>(m, "Phases",
                              "Slow work that other ranks wait for while its heartbeat lasts.")
      .def(py::init<c10::intrusive_ptr<c10d::Store>, int, int, comm::Duration>(), "store"_a,
           "rank"_a, "ranks"_a, "timeout"_a)
      .def("begin", &backend::Phases::begin, "name"_a)
      .def("end", &backend::Phases::end, "failure"_a = py::none(), ReleaseGil(),
           "Waits for every rank. Returns the lowest failing rank and its failure, or None.");
}

}  // namespace plait::bindings
