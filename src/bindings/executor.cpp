#include <torch/csrc/autograd/python_variable.h>

#include <map>
#include <memory>
#include <utility>

#include "bindings/bindings.h"
#include "executor/executable.h"
#include "executor/loading.h"

namespace plait::bindings {
namespace {

/// A Python object that threads without the GIL may hold and drop.
class HeldObject : public torch::CustomClassHolder {
 public:
  explicit HeldObject(py::handle held) : object_(held.inc_ref()) {}
  HeldObject(const HeldObject&) = delete;
  HeldObject& operator=(const HeldObject&) = delete;
  ~HeldObject() override {
    const PyGILState_STATE state = PyGILState_Ensure();
    object_.dec_ref();
    PyGILState_Release(state);
  }

  py::object get() const { return py::reinterpret_borrow<py::object>(object_); }

 private:
  py::handle object_;
};

c10::IValue to_value(py::handle object) {
  if (THPVariable_Check(object.ptr())) {
    return THPVariable_Unpack(object.ptr());
  }
  if (object.is_none()) {
    return {};
  }
  if (PyBool_Check(object.ptr())) {
    return object.cast<bool>();
  }
  if (PyLong_CheckExact(object.ptr())) {
    return object.cast<int64_t>();
  }
  if (PyFloat_CheckExact(object.ptr())) {
    return object.cast<double>();
  }
  return c10::IValue::make_capsule(c10::make_intrusive<HeldObject>(object));
}

py::object from_value(const c10::IValue& value) {
  if (value.isTensor()) {
    return py::cast(value.toTensor());
  }
  if (value.isBool()) {
    return py::bool_(value.toBool());
  }
  if (value.isInt()) {
    return py::int_(value.toInt());
  }
  if (value.isDouble()) {
    return py::float_(value.toDouble());
  }
  return value.isNone() ? py::none() : dynamic_cast<HeldObject&>(*value.toCapsule()).get();
}

executor::Values to_values(const py::list& objects) {
  executor::Values values;
  values.reserve(objects.size());
  for (const py::handle object : objects) {
    values.push_back(to_value(object));
  }
  return values;
}

py::list from_values(const executor::Values& values) {
  py::list objects;
  for (const c10::IValue& value : values) {
    objects.append(from_value(value));
  }
  return objects;
}

executor::Call foreign_call(py::handle function) {
  return [held = c10::make_intrusive<HeldObject>(function)](executor::Values& values) {
    const py::gil_scoped_acquire gil;
    values = to_values(held->get()(*from_values(values)));
  };
}

/// A graph as AOTAutograd calls it: with a list that it empties, so that inputs can be freed early.
struct BoxedGraph {
  py::list operator()(const py::list& arguments) const {
    executor::Values values = to_values(arguments);
    PyList_SetSlice(arguments.ptr(), 0, PY_SSIZE_T_MAX, nullptr);
    values.insert(values.end(), constants.begin(), constants.end());
    {
      const py::gil_scoped_release no_gil;
      values = executable->run(std::move(values));
    }
    py::list outputs = from_values(values);
    for (const auto& [place, output] : fixed_outputs) {
      outputs.insert(place, output);
    }
    return outputs;
  }

  std::unique_ptr<executor::Executable> executable;
  executor::Values constants;
  std::map<int, py::object> fixed_outputs;
};

BoxedGraph compile_boxed(const std::string& text, const compiler::Options& options,
                         const py::list& functions, const py::list& constants,
                         std::map<int, py::object> fixed_outputs) {
  std::vector<executor::Call> foreign;
  for (const py::handle function : functions) {
    foreign.push_back(foreign_call(function));
  }
  BoxedGraph graph{nullptr, to_values(constants), std::move(fixed_outputs)};
  {
    const py::gil_scoped_release no_gil;
    graph.executable =
        std::make_unique<executor::Executable>(executor::loaded_compiler()(text, options), foreign);
  }
  return graph;
}

std::vector<std::string> names_of_steps(const BoxedGraph& graph, compiler::Step::Kind kind) {
  std::vector<std::string> names;
  for (const compiler::Step& step : graph.executable->program().steps) {
    if (step.kind == kind) {
      names.push_back(step.name);
    }
  }
  return names;
}

}  // namespace

void bind_executor(py::module_& m) {
  using Kind = compiler::Step::Kind;
  m.def("load_compiler", [] { executor::loaded_compiler(); });
  py::class_<compiler::Options>(m, "CompilerOptions")
      .def(py::init<std::string, std::string, std::string, std::string, std::string>(), "device"_a,
           "target"_a, "processor"_a, "cache_folder"_a, "dump_folder"_a);
  py::class_<BoxedGraph>(m, "Executable", py::dynamic_attr())
      .def(py::init(&compile_boxed), "text"_a, "options"_a, "functions"_a, "constants"_a,
           "fixed_outputs"_a)
      .def("__call__", &BoxedGraph::operator())
      .def_property_readonly(
          "report", [](const BoxedGraph& self) { return self.executable->program().report; })
      .def_property_readonly(
          "calls", [](const BoxedGraph& self) { return names_of_steps(self, Kind::kCall); })
      .def_property_readonly(
          "kernels", [](const BoxedGraph& self) { return names_of_steps(self, Kind::kKernel); });
}

}  // namespace plait::bindings
