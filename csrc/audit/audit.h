// The audit's first look at each call and each gradient. Python sees only what may be wrong.
#pragma once

#include <pybind11/pybind11.h>

namespace gradops::audit {

void add_calls(pybind11::module_& module);
void add_sentries(pybind11::module_& module);

}  // namespace gradops::audit
