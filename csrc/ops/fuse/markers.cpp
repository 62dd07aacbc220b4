// The ops with which `scan` and `find_root` get their placeholders, and hand over what the function made of them.
//
// They are ops so that Dynamo keeps them in its graph. It runs them with no Trace, and then needs only the shapes.
#include <ATen/ops/empty.h>

#include "ops/core/registration.h"
#include "ops/core/types.h"
#include "ops/fuse/trace.h"
#include "ops/loops/root.h"
#include "ops/loops/scan_derivatives.h"

namespace gradops::ops::fuse {
namespace marking {

using List = std::vector<Tensor>;

// Whether a gradient will reach it is not known yet.
Tensor blank(const Tensor& like, c10::SymIntArrayRef sizes, at::ScalarType type) {
  const Tensor x = at::empty_symint(sizes, like.options().dtype(type));
  return at::GradMode::is_enabled() && at::isFloatingType(type) ? x.requires_grad_().clone() : x;
}

Tensor placeholder(Trace* trace, const Tensor& like, c10::SymIntArrayRef sizes, at::ScalarType type) {
  return trace ? trace->add_input(like, sizes, type) : blank(like, sizes, type);
}

int64_t place_of_time(int64_t dim, int64_t rank, const char* what) {
  TORCH_CHECK_INDEX(dim >= -rank && dim < rank, "gradops.scan: dim is ", dim, ", but ", what, " has ", rank,
                    " dimensions");
  return dim < 0 ? dim + rank : dim;
}

// The states, and then a slice of each input.
List begin_scan(Trace* trace, Arguments given) {
  if (trace) trace->begin("gradops.scan");
  List all;
  for (const Tensor& x : given[0].toTensorVector())
    all.push_back(placeholder(trace, x, x.sym_sizes(), x.scalar_type()));
  for (const Tensor& x : given[1].toTensorVector()) {
    c10::SymDimVector sizes(x.sym_sizes());
    sizes.erase(sizes.begin() + place_of_time(given[2].toInt(), x.dim(), "an input"));
    all.push_back(placeholder(trace, x, sizes, x.scalar_type()));
  }
  return all;
}

// All results of the op have one shape. This takes the entries of one that has a smaller.
Tensor shrunk(Tensor x, c10::SymIntArrayRef sizes, int64_t first) {
  while (x.dim() > first + std::ssize(sizes)) x = x.select(first, 0);
  for (int64_t d = 0; d < std::ssize(sizes); ++d) {
    if (!equal(sizes[d], x.sym_size(first + d))) x = x.narrow(first + d, 0, 1);
  }
  return x;
}

// Takes the first states, the inputs, the placeholders of the states, and the step's results. Gives the last states,
// and then the stacked outputs.
List end_scan(Trace* trace, Arguments given) {
  const List first = given[0].toTensorVector(), inputs = given[1].toTensorVector(), states = given[2].toTensorVector();
  List results = given[3].toTensorVector();
  const int64_t dim = given[4].toInt();
  const auto place_in = [&](const Tensor& output) { return place_of_time(dim, output.dim() + 1, "a stacked output"); };
  if (!trace) {
    for (size_t k = 0; k < results.size(); ++k) {
      const Tensor& like = k < states.size() ? states[k] : results[k];
      c10::SymDimVector sizes(like.sym_sizes());
      if (k >= states.size()) sizes.insert(sizes.begin() + place_in(like), inputs[0].sym_size(dim));
      results[k] = blank(inputs[0], sizes, like.scalar_type());
    }
    return results;
  }

  c10::SmallVector<at::ScalarType> types;
  for (const Tensor& x : states) types.push_back(x.scalar_type());
  const auto [step, captured] = trace->finish(results, types);
  const Trace::Outside outside(*trace);
  Stack operands(first.begin(), first.end());
  int64_t rank = 0;  // of the lanes
  for (const Tensor& x : first) rank = std::max(rank, x.dim());
  for (const Tensor& x : inputs) rank = std::max(rank, x.dim() - 1);
  for (const IValue& x : captured) rank = std::max(rank, x.isTensor() ? x.toTensor().dim() : 0);
  const int64_t after = dim < 0 ? -1 - dim : rank - dim;
  for (Tensor x : inputs) {
    if (dim >= 0 && x.dim() <= rank) {  // its slices broadcast from the right, but its time counts from the left
      x = x.movedim(dim, 0);
      while (x.dim() <= rank) x = x.unsqueeze(1);
      x = x.movedim(0, dim);
    }
    operands.push_back(std::move(x));
  }
  operands.insert(operands.end(), captured.begin(), captured.end());

  const std::string roles = std::string(first.size(), loops::kState) + std::string(inputs.size(), loops::kSequence) +
                            std::string(captured.size(), loops::kConstant);
  loops::ScanOp::Pointer op = loops::ScanOp::of(*step, roles, after, given[5].toBool());
  BitMask wanted;
  for (size_t k = 0; k < operands.size() && at::GradMode::is_enabled(); ++k) {
    if (operands[k].isTensor() && operands[k].toTensor().requires_grad()) wanted.set(k);
  }
  // torch.jit.trace checks that it records the same op without gradients.
  if (wanted.end() > 0 && !torch::jit::tracer::isTracing()) op = loops::keeping_states(*op, wanted);
  const Tensors computed = op->call(std::move(operands));

  for (size_t k = 0; k < results.size(); ++k) {
    const bool is_state = k < states.size();
    const c10::SymIntArrayRef sizes = (is_state ? states[k] : results[k]).sym_sizes();
    const int64_t place = is_state ? 0 : place_in(results[k]);
    c10::SymDimVector lanes(computed[k].sym_sizes());
    if (!is_state) lanes.erase(lanes.end() - 1 - after);
    results[k] = std::ranges::equal(lanes, sizes, equal) ? computed[k]
                 : is_state ? shrunk(computed[k], sizes, 0).clone(at::MemoryFormat::Contiguous)
                            : shrunk(computed[k].movedim(-1 - after, 0), sizes, 1)
                                  .movedim(0, place)
                                  .clone(at::MemoryFormat::Contiguous);
  }
  return results;
}

// x, and then the tensors among the arguments of f. The bounds have a say in the type only if `given[2]` is set for
// them.
List begin_root(Trace* trace, Arguments given) {
  const List bounds = given[0].toTensorVector(), arguments = given[1].toTensorVector();
  Stack typed(arguments.begin(), arguments.end());
  for (size_t k = 0; k < bounds.size(); ++k) {
    if (given[2].toBoolList()[k]) typed.push_back(bounds[k]);
  }
  c10::SymDimVector sizes;
  Tensor like = bounds[0];
  for (const IValue& x : typed) {
    sizes = broadcast("gradops.find_root", sizes, x.toTensor().sym_sizes()),
    like = x.toTensor().is_cpu() ? like : x.toTensor();
  }
  at::ScalarType type = typed.empty() ? at::kLong : promote(typed);
  if (at::isIntegralType(type, /*includeBool=*/true)) type = c10::get_default_dtype_as_scalartype();
  if (trace) trace->begin("gradops.find_root");
  List all{placeholder(trace, like, sizes, type)};
  if (trace) trace->add_input(like, {}, type);  // the place of the other bound
  for (const Tensor& x : arguments) all.push_back(placeholder(trace, x, x.sym_sizes(), x.scalar_type()));
  return all;
}

// Takes the bounds, the tensors among the arguments, x and f(x).
List end_root(Trace* trace, Arguments given) {
  const Tensor &x = given[2].toTensor(), &fx = given[3].toTensor();
  TORCH_CHECK_TYPE(fx.is_floating_point(), "gradops.find_root: f must return floats, but returned the type ",
                   fx.scalar_type());
  const at::ScalarType type = promote({x, fx});
  if (!trace) return {blank(fx.is_cpu() ? x : fx, broadcast("gradops.find_root", x.sym_sizes(), fx.sym_sizes()), type)};
  const auto [f, captured] = trace->finish(fx, type);
  const Trace::Outside outside(*trace);
  Stack operands;
  for (const Arguments part : {given[0].toListRef(), given[1].toListRef(), Arguments(captured)})
    operands.insert(operands.end(), part.begin(), part.end());
  return {loops::find_root(*f, std::move(operands))};
}

constexpr struct {
  std::string_view name, parameters;
  List (*run)(Trace*, Arguments);
} kMarkers[] = {{"_trace_scan", "Tensor[] states, Tensor[] inputs, int dim", begin_scan},
                {"_traced_scan",
                 "Tensor[] first, Tensor[] inputs, Tensor[] states, Tensor[] results, int dim, bool reverse", end_scan},
                {"_trace_root", "Tensor[] bounds, Tensor[] arguments, bool[] have_types", begin_root},
                {"_traced_root", "Tensor[] bounds, Tensor[] arguments, Tensor x, Tensor fx", end_root}};

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  for (const auto& marker : kMarkers) {
    define_composite(library, c10::str(marker.name, "(", marker.parameters, ") -> Tensor[]"),
                     [&marker](Stack given) { return Stack{marker.run(nullptr, given)}; });
  }
}

}  // namespace marking

bool run_marker(Trace& trace, const c10::OperatorHandle& op, Stack& stack) {
  const std::string_view name = std::string_view(op.operator_name().name).substr(std::strlen("gradops::"));
  const auto* marker = std::ranges::find(marking::kMarkers, name, [](const auto& x) { return x.name; });
  if (marker == std::end(marking::kMarkers)) return false;
  const Stack given = torch::jit::pop(stack, op.schema().arguments().size());
  stack.emplace_back(marker->run(&trace, given));
  return true;
}

}  // namespace gradops::ops::fuse
