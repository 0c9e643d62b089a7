#include "backend/window.h"

#include "bindings/bindings.h"

namespace plait::bindings {

void bind_window(py::module_& m) {
  using backend::TensorWindow;
  using Group = const c10::intrusive_ptr<c10d::Backend>&;
  py::class_<TensorWindow::Work>(m, "WindowWork", "A one-sided call in the background.")
      .def("is_completed", &TensorWindow::Work::is_completed)
      .def("wait", &TensorWindow::Work::wait, ReleaseGil());
  py::class_<TensorWindow>(m, "Window")
      .def(py::init([](Group group, const std::vector<int64_t>& sizes, at::ScalarType type,
                       c10::Device device) {
        const py::gil_scoped_release released;
        return std::make_unique<TensorWindow>(*group, sizes, type, device);
      }))
      .def(py::init([](Group group, const at::Tensor& tensor) {
        const py::gil_scoped_release released;
        return std::make_unique<TensorWindow>(*group, tensor);
      }))
      .def("tensor", &TensorWindow::tensor)
      .def("tensor_of", &TensorWindow::tensor_of)
      .def("put", &TensorWindow::put, ReleaseGil())
      .def("get", &TensorWindow::get, ReleaseGil())
      .def("put_value", &TensorWindow::put_value, ReleaseGil())
      .def("signal", &TensorWindow::signal, ReleaseGil())
      .def("wait_signal", &TensorWindow::wait_signal, ReleaseGil())
      .def("signal_count", &TensorWindow::signal_count)
      .def("flush", &TensorWindow::flush, ReleaseGil())
      .def("free", &TensorWindow::free, ReleaseGil());
}

}  // namespace plait::bindings
