// The Python module. Loading it registers the ops; its functions describe them, and steer the build and the patch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "backends/cpu/targets.h"
#include "ops/core/catalogue.h"

PYBIND11_MODULE(_C, module) {
  using namespace gradops;
  using namespace gradops::backends;
  pybind11::class_<ops::Description>(module, "Description")
      .def_readonly("name", &ops::Description::name)
      .def_readonly("overload", &ops::Description::overload)
      .def_readonly("kind", &ops::Description::kind)
      .def_readonly("operand_shapes", &ops::Description::operand_shapes)
      .def_readonly("output_shapes", &ops::Description::output_shapes)
      .def_readonly("is_linear_in_first", &ops::Description::is_linear_in_first);
  module.def("kernel_ops", &ops::describe_kernel_ops);
  module.def("instruction_set", [] { return cpu::current_target().name; });
  module.def("use_instruction_set", &cpu::use_target);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const cpu::Target& target : cpu::available_targets()) names.push_back(target.name);
    return names;
  });
}
