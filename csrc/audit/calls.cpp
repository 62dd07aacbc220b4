// The forward pass.
#include "audit/audit.h"
#include "audit/tensors.h"
#include "ops/fuse/python.h"

namespace gradops::audit {
namespace calls {

// A leaf with the same numbers. One that the call overwrites becomes a copy, or unless `may_replay` its first entry.
py::object detached(py::handle x, py::handle overwritten, bool may_replay) {
  if (is_tensor(x)) {
    const Tensor& given = THPVariable_Unpack(x.ptr());
    Tensor kept = without_history(given);
    if (x.is(overwritten)) {
      const at::AutoDispatchBelowADInplaceOrView guard;
      kept = (may_replay ? kept : kept.as_strided({std::min<int64_t>(kept.numel(), 1)}, {1})).clone();
    }
    if (given.requires_grad() && !kept.is_inference()) kept.set_requires_grad(true);
    return py::reinterpret_steal<py::object>(THPVariable_Wrap(std::move(kept)));
  }
  ops::Tensors within;
  find_tensors(x, within);
  if (within.empty()) return py::reinterpret_borrow<py::object>(x);
  py::list items;
  for (PyObject* item : items_of(x)) items.append(detached(item, overwritten, may_replay));
  return items;
}

// Before a call. None if it needs a closer look: an operand cannot be read, or has an entry outside the magnitudes
// from `least` to `most`. Otherwise whether the call has a gradient, and arguments that stay as they are now. Those
// are None if it has no float operand.
py::object glance_at_arguments(py::tuple args, py::dict kwargs, bool overwrites, bool may_replay, double least,
                               double most) {
  ops::Tensors operands;
  find_tensors(args, operands);
  for (const auto& [key, x] : kwargs) find_tensors(x, operands);
  if (ops::fuse::is_fusing() || !std::ranges::all_of(operands, is_legible)) return py::none();
  if (std::ranges::none_of(operands, &Tensor::is_floating_point)) return py::make_tuple(false, py::none(), py::none());
  if (overwrites && !is_finite(operands[0])) return py::none();
  const bool in_graph = at::GradMode::is_enabled() && !c10::InferenceMode::is_enabled() &&
                        std::ranges::any_of(operands, &Tensor::requires_grad);
  if (!in_graph && !overwrites) return py::make_tuple(false, args, kwargs);

  const auto is_extreme = [=](const Tensor& x) {
    const double tiniest = x.element_size() == 8 ? 0x1p-1074 : 0x1p-149;
    return (x.is_floating_point() && x.element_size() < 4) || may_have(x, {most, math::kNan}) ||
           (least > 0 && may_have(x, {tiniest, least}));
  };
  if (in_graph && most < math::kInfinity && std::ranges::any_of(operands, is_extreme)) return py::none();
  const py::handle overwritten = overwrites ? args[0] : py::handle();
  py::dict options;
  for (const auto& [key, x] : kwargs) options[key] = detached(x, overwritten, may_replay && in_graph);
  return py::make_tuple(in_graph, detached(args, overwritten, may_replay && in_graph), options);
}

bool are_finite(py::handle results) {
  ops::Tensors outputs;
  find_tensors(results, outputs);
  return std::ranges::all_of(outputs, is_finite);
}

// The innermost frame whose file has a rank over 0. If that rank is below `wanted`, also the innermost that reaches it.
// Each is a code and an instruction, whose line Python looks up only for a finding. `rank_of` takes a file's name.
py::tuple calling_frames(py::handle rank_of, int wanted) {
  static const py::handle last_instruction = py::str("f_lasti").release();
  static const py::handle ranks = py::dict().release();
  if (py::len(ranks) > 4096) PyDict_Clear(ranks.ptr());  // generated code has ever new names
  py::object found[2];
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame && !found[1]) {
    auto* own = reinterpret_cast<PyFrameObject*>(frame.ptr());
    const auto code = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(own)));
    const py::handle file = reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename;
    const py::handle known = PyDict_GetItem(ranks.ptr(), file.ptr());
    const int rank = known ? known.cast<int>() : rank_of(file).cast<int>();
    if (!known) ranks[file] = rank;
    auto outer = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(own)));
    if (!found[0] && (rank > 0 || !outer)) {
      found[0] = py::make_tuple(code, frame.attr(last_instruction));
      if (rank >= wanted) break;
    } else if (rank >= wanted) {
      found[1] = py::make_tuple(code, frame.attr(last_instruction));
    }
    frame = std::move(outer);
  }
  return py::make_tuple(found[0], found[1] ? found[1] : py::none());
}

}  // namespace calls

void add_calls(py::module_& module) {
  module.def("glance_at_arguments", &calls::glance_at_arguments);
  module.def("are_finite", &calls::are_finite);
  module.def("has_lost_memory", [](py::handle tensor) {
    ops::Tensors x;
    find_tensors(tensor, x);
    return x.size() == 1 && !ops::is_wrapped(x[0]) && x[0].has_storage() && x[0].numel() > 0 && !ops::has_memory(x[0]);
  });
  module.def("calling_frames", &calls::calling_frames);
  module.def("line_at", [](py::handle code, int offset) {
    return PyCode_Addr2Line(reinterpret_cast<PyCodeObject*>(code.ptr()), offset);
  });
}

}  // namespace gradops::audit
