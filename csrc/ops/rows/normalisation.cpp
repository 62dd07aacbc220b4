#include "ops/rows/normalisation.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/_unsafe_view.h>

#include "ops/autograd/function.h"
#include "ops/autograd/modes.h"
#include "ops/rows/row_op.h"

namespace gradops::ops::rows {
namespace normalising {

using enum Normalisation::Kind;

// A tensor of the input's shape, with the channels of each group apart.
Tensor as_rows(const Normalisation& layer, const Tensor& x) {
  return layer.kind == kGroup ? x.unflatten_symint(1, {layer.count, x.sym_size(1) / layer.count}) : x;
}

// So that it broadcasts against the rows.
Tensor as_parameter(const Normalisation& layer, const Tensor& parameter, const Tensor& rows) {
  if (layer.kind == kLayer) return parameter;
  c10::SymDimVector shape(rows.sym_sizes().slice(1));
  std::fill(shape.begin() + (layer.kind == kGroup ? 2 : 1), shape.end(), 1);
  return parameter.reshape_symint(shape);
}

c10::DimVector dims_of(const Normalisation& layer, int64_t rank) {
  c10::DimVector dims;
  if (layer.kind == kBatch) dims.push_back(-rank);
  for (int64_t dim = layer.kind == kLayer ? -layer.count : 2 - rank; dim < 0; ++dim) dims.push_back(dim);
  return dims;
}

KernelCall kernel_call(const Normalisation& layer, LayerOperands operands) {
  at::ScalarType type = operands[0].scalar_type();
  for (const Tensor& x : operands) type = x.defined() ? c10::promoteTypes(type, x.scalar_type()) : type;
  const Tensor x = as_rows(layer, operands[0].to(type));
  const bool is_affine = operands[1].defined() || operands[2].defined();
  Stack arguments{x};
  for (size_t k = 1; k < 3 && is_affine; ++k) {
    arguments.emplace_back(operands[k].defined() ? as_parameter(layer, operands[k].to(type), x)
                                                 : x.new_full({}, k == 1));
  }
  arguments.insert(arguments.end(), {c10::IntArrayRef(dims_of(layer, x.dim())), true, layer.eps, layer.centres});
  return {op_named(is_affine ? "standardize_affine" : "standardize"), std::move(arguments)};
}

}  // namespace normalising

Tensor Normalisation::result(LayerOperands operands) const {
  const Tensor y = normalising::kernel_call(*this, operands).outputs()[0].to(operands[0].scalar_type());
  return kind == kGroup ? at::_unsafe_view_symint(y, operands[0].sym_sizes()) : y;
}

Tensors Normalisation::gradients(LayerOperands operands, const Tensor& grad, const BitMask& wanted) const {
  // Each kernel would copy its operands into rows and its results back. Here that happens once for all orders.
  if (kind == kBatch && operands[0].dim() > 2 && is_plain(operands[0]) && operands[0].is_contiguous() &&
      operands[0].size(0) > 1) {
    const auto by_channel = [](const Tensor& x) { return x.transpose(0, 1).contiguous().unsqueeze(0); };
    Tensors results =
        of_instances(eps).gradients({by_channel(operands[0]), operands[1], operands[2]}, by_channel(grad), wanted);
    if (wanted[0]) results[0] = results[0].squeeze(0).transpose(0, 1).contiguous();
    return results;
  }
  const auto [op, arguments] = normalising::kernel_call(*this, operands);
  const Tensor rows = normalising::as_rows(*this, grad.to(arguments[0].toTensor().scalar_type()));
  const Tensors found = op.derivative.backward({rows}, {op, arguments, Tensors(1), wanted});
  Tensors results(operands.size());
  for (size_t k = 0; k < found.size(); ++k) {
    if (!wanted[k]) continue;
    Tensor summed = found[k].sum_to_size_symint(arguments[k].toTensor().sym_sizes());
    if (summed.dim() != operands[k].dim()) summed = summed.reshape_symint(operands[k].sym_sizes());
    results[k] = summed.to(operands[k].scalar_type());
  }
  return results;
}

std::pair<Tensor, Tensor> Normalisation::statistics(const Tensor& input) const {
  const Tensor x = input.detach().to(at::toOpMathType(input.scalar_type()));
  const c10::DimVector dims = normalising::dims_of(*this, x.dim());
  const Tensors found = op_named("inverse_deviation").call({x, c10::IntArrayRef(dims), false, /*eps=*/0., true});
  c10::SymInt length = 1;
  for (const int64_t dim : dims) length *= x.sym_size(dim);
  return {found[1], found[0].pow(-2).mul(length).div(length - 1)};
}

}  // namespace gradops::ops::rows
