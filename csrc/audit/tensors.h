#pragma once

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/python_variable.h>

#include "ops/autograd/modes.h"
#include "ops/core/call.h"
#include "ops/singular/peek.h"

namespace gradops::audit {

using at::Tensor, ops::singular::has_entry, ops::singular::Magnitudes;

inline bool is_tensor(py::handle x) {
  return PyObject_TypeCheck(x.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass));
}
inline bool is_sequence(py::handle x) { return PyTuple_Check(x.ptr()) || PyList_Check(x.ptr()); }
inline c10::ArrayRef<PyObject*> items_of(py::handle sequence) {
  return {PySequence_Fast_ITEMS(sequence.ptr()), size_t(PySequence_Fast_GET_SIZE(sequence.ptr()))};
}

// Also those within tuples and lists.
inline void find_tensors(py::handle x, ops::Tensors& found) {
  if (is_tensor(x)) return found.push_back(THPVariable_Unpack(x.ptr()));
  if (!is_sequence(x)) return;
  if (Py_EnterRecursiveCall(" in the arguments of an audited call")) throw py::error_already_set();
  const auto leave = c10::make_scope_exit(Py_LeaveRecursiveCall);
  for (PyObject* item : items_of(x)) find_tensors(item, found);
}

inline Tensor without_history(const Tensor& x) {
  if (!x.defined()) return x;
  const at::AutoDispatchBelowADInplaceOrView guard;  // outside an op, a shallow copy counts as `.data`
  return x.tensor_data();
}

// Whether its numbers can be read here.
inline bool is_legible(const Tensor& x) {
  const bool has_usual_type = x.is_floating_point() ? x.element_size() > 1 : !x.is_complex();
  return has_usual_type && ops::is_readable(x) && !x.is_nested() && (x.numel() == 0 || ops::has_memory(x));
}

inline bool may_have(const Tensor& x, Magnitudes range) {
  return x.is_floating_point() && x.numel() > 0 && has_entry(x, range) != false;
}

inline bool is_finite(const Tensor& x) { return is_legible(x) && !may_have(x, ops::singular::kNotFinite); }

}  // namespace gradops::audit
