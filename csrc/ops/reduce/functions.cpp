// The public reductions: they check their arguments, and shape them for the primitives.
#include "ops/reduce/functions.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/logsumexp.h>
#include <c10/core/DefaultDtype.h>

#include <numeric>

#include "ops/checks.h"
#include "ops/reduce/routine.h"
#include "ops/types.h"

namespace gradops::ops::reductions {
namespace {

struct Function {
  const char* name;
  std::vector<const char*> tensors;
  const char* options;  // the dimensions, and perhaps keepdim
  Algorithm algorithm;
  const Derivatives& derivatives;
  Tensor (*for_complex)(const Tensor& x, c10::IntArrayRef dims, bool keepdim);
};

// The arguments of a public op, as its primitive takes them.
struct PublicCall {
  Tensors inputs;
  c10::DimVector dims;
  c10::SymDimVector shape;  // of the inputs, broadcast
  bool keeps_dims;

  PublicCall(const Function& function, const char* suffix, Arguments arguments) {
    const size_t count = function.tensors.size();
    const auto title = [&] { return c10::str("gradops.", function.name, suffix); };
    const auto name_of = [&](int k) { return function.tensors[k]; };
    const Arguments given = arguments.slice(0, count);
    const c10::Device device = common_device({title, name_of}, given);
    shape = broadcast_shape({title, name_of}, given);
    read_dims(title, arguments[count]);
    keeps_dims = !shape.empty() && (arguments.size() > count + 1 ? arguments.back().toBool()
                                                                 : function.algorithm == Algorithm::kNormalize);

    at::ScalarType type = promote(given);
    if (!at::isFloatingType(type)) type = c10::get_default_dtype_as_scalartype();
    if (type != at::kDouble && device.is_cuda() && at::autocast::is_autocast_enabled(at::kCUDA)) type = at::kFloat;
    for (size_t k = 0; k < count; ++k) {
      const Tensor x = shape.empty() ? given[k].toTensor().unsqueeze(0) : given[k].toTensor();
      TORCH_CHECK_TYPE(plan_type(x.scalar_type()), title(), ": ", name_of(k), " has the type ", x.scalar_type(),
                       ", which this op does not support");
      TORCH_CHECK(count == 1 || shape.empty() || (x.dim() >= -dims[0] && x.sym_size(dims[0]) == shape.end()[dims[0]]),
                  title(), ": ", name_of(k), " has the shape ", x.sym_sizes(),
                  ", but the vectors along dim must have the same length");
      inputs.push_back(x.scalar_type() == type ? x : x.to(type));
    }
  }

  // As in torch, a 0-d tensor has the dimension 0, and an empty list means all.
  void read_dims(c10::function_ref<std::string()> title, const IValue& given) {
    const auto rank = std::max<int64_t>(shape.size(), 1);
    dims = given.isInt() ? c10::DimVector{given.toInt()} : given.isNone() ? c10::DimVector{} : given.toDimVector();
    for (int64_t& dim : dims) {
      TORCH_CHECK_INDEX(-rank <= dim && dim < rank, title(), ": dim is ", dim, ", but the input has ", shape.size(),
                        " dimensions");
      dim = dim < 0 ? dim : dim - rank;
    }
    std::sort(dims.begin(), dims.end());
    TORCH_CHECK_VALUE(std::adjacent_find(dims.begin(), dims.end()) == dims.end(), title(),
                      ": dim names a dimension twice: ", given);
    if (dims.empty()) {
      dims.resize(rank);
      std::iota(dims.begin(), dims.end(), -rank);
    }
  }

  IValue option() const { return c10::IntArrayRef(dims); }
};

Stack forward(const Function& function, Stack arguments) {
  if (const Tensor& x = arguments[0].toTensor(); function.for_complex && x.defined() && x.is_complex()) {
    return {function.for_complex(x, arguments[1].isNone() ? c10::DimVector{} : arguments[1].toDimVector(),
                                 arguments[2].toBool())};
  }
  const PublicCall c(function, "", arguments);
  Tensor result = call(function.algorithm, c.inputs, c.option())[0];
  // One at a time, since the DTensor of torch 2.11 cannot squeeze several.
  for (size_t k = 0; !c.keeps_dims && k < c.dims.size(); ++k) result = result.squeeze(c.dims[k]);
  return {result};
}

Stack backward(const Function& function, Stack arguments) {
  PublicCall c(function, "_backward", Arguments(arguments).slice(1));
  c10::SymDimVector expected = c.shape;
  for (size_t k = 0; !c.shape.empty() && function.algorithm != Algorithm::kNormalize && k < c.dims.size(); ++k) {
    expected.end()[c.dims[k]] = 1;
    if (!c.keeps_dims) expected.erase(expected.end() + c.dims[k]);
  }
  Tensor grad = arguments[0].toTensor();
  TORCH_CHECK(grad.defined() && !grad.is_complex() && grad.sym_sizes() == c10::SymIntArrayRef(expected), "gradops.",
              function.name, "_backward: grad must be real and have the output's shape ",
              c10::SymIntArrayRef(expected));
  for (auto dim = c.dims.rbegin(); !c.keeps_dims && dim != c.dims.rend(); ++dim) grad = grad.unsqueeze(*dim);
  const at::ScalarType type = at::promote_types(grad.scalar_type(), c.inputs[0].scalar_type());
  for (Tensor& input : c.inputs) input = input.to(type);
  Stack gradients;
  for (const Tensor& gradient : function.derivatives.backward(grad.to(type), c.inputs, {}, c.option())) {
    gradients.emplace_back(like_operand(gradient, arguments[1 + gradients.size()].toTensor()));
  }
  return gradients;
}

Tensor complex_norm(const Tensor& x, c10::IntArrayRef dims, bool keepdim) {
  return at::linalg_vector_norm(x, 2, dims, keepdim);
}
Tensor complex_logsumexp(const Tensor& x, c10::IntArrayRef dims, bool keepdim) {
  return at::logsumexp(x, dims, keepdim);
}

}  // namespace

std::vector<Composite> public_functions() {
  const Function functions[] = {
      {"norm", {"x"}, ", int[1]? dim=None, bool keepdim=False", Algorithm::kNorm, kOfNorm, complex_norm},
      {"normalize", {"x"}, ", int dim=-1", Algorithm::kNormalize, kOfNormalize},
      {"logsumexp", {"x"}, ", int[1] dim, bool keepdim=False", Algorithm::kLogsumexp, kOfLogsumexp, complex_logsumexp},
      {"angle_between", {"u", "v"}, ", int dim=-1", Algorithm::kAngle, kOfAngle},
  };
  std::vector<Composite> composites;
  for (const Function& function : functions) {
    add_with_backward(composites, "gradops.", function.name, function.tensors, function.options, 1,
                      std::bind_front(forward, function), std::bind_front(backward, function));
  }
  return composites;
}

}  // namespace gradops::ops::reductions
