// The Python module. Loading it registers the ops; its functions only describe and steer the build.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/targets.h"
#include "ops/library.h"

PYBIND11_MODULE(_C, module) {
  using namespace gradops;
  module.def("pointwise_ops", &ops::pointwise_op_names);
  module.def("matrix_ops", &ops::matrix_op_names);
  module.def("reduction_ops", &ops::reduction_op_names);
  module.def("instruction_set", [] { return cpu::current_target().name; });
  module.def("use_instruction_set", &cpu::use_target);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const cpu::Target& target : cpu::available_targets()) names.push_back(target.name);
    return names;
  });
}
