// Lets Python tell ops/singular/ of each backward pass.
#pragma once

#include <pybind11/pybind11.h>

namespace gradops {

void add_passes(pybind11::module_& module);

}  // namespace gradops
