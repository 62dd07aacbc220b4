#include "passes/passes.h"

#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/utils/pybind.h>

#include "ops/singular/passes.h"

namespace gradops {

void add_passes(pybind11::module_& module) {
  namespace singular = ops::singular;
  singular::interpreter = {
      [] {
        const py::gil_scoped_acquire gil;
        py::module_::import("gradops._integrations.passes").attr("report")();
      },
      [](singular::Node& node) {
        const py::gil_scoped_acquire gil;
        const auto wrapped = py::reinterpret_steal<py::object>(torch::autograd::functionToPyObject(node.getptr()));
        return py::module_::import("gradops._compat").attr("has_unpack_hook")(wrapped).cast<bool>();
      }};
  module.def("awaits_pass", &singular::awaits_pass);
  module.def("begin_pass", [](const std::vector<std::pair<at::Tensor, std::optional<at::Tensor>>>& outputs,
                              bool creates_graph, bool has_inner_inputs) {
    std::vector<singular::Edge> roots;
    ops::Tensors grads;
    for (const auto& [y, grad] : outputs)
      roots.push_back(torch::autograd::impl::gradient_edge(y)), grads.push_back(grad.value_or(at::Tensor()));
    const py::gil_scoped_release no_gil;  // another pass may hold the lock, and need the GIL
    singular::begin_pass(roots, grads, creates_graph, has_inner_inputs);
  });
  module.def("end_pass", &singular::end_pass, py::call_guard<py::gil_scoped_release>());
}

}  // namespace gradops
