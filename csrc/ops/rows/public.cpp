// The public form of a row op: it checks its arguments, and converts them to those of the private op.
#include <numeric>

#include "ops/autograd/function.h"
#include "ops/rows/row_op.h"

namespace gradops::ops::rows {
namespace {

KernelCall private_call(const KernelOp& op, const Call& call) {
  const auto has_rows = [&](size_t k) { return op.operands[k].shape[0] != 0; };
  const c10::SymDimVector shape = call.broadcast(
      [&](size_t k) { return c10::SymDimVector(has_rows(k) ? call.operand(k).sym_sizes() : c10::SymIntArrayRef()); });
  const c10::DimVector dims = read_dims(call.op.title, call.option("dim"), std::ssize(shape));
  for (size_t k = 0; k < op.operands.size() && has_rows(k); ++k) {
    const Tensor& x = call.operand(k);
    for (const int64_t dim : dims) {
      TORCH_CHECK(x.dim() >= -dim && x.sym_size(dim) == shape.end()[dim], call.op.title, ": ", op.operands[k].name,
                  " has the shape ", x.sym_sizes(), ", but the vectors along dim must have the same length");
    }
  }
  Stack arguments = call.operands().vec();
  arguments.emplace_back(c10::IntArrayRef(dims));
  for (const c10::Argument& wanted : c10::ArrayRef(op.declared()).slice(arguments.size())) {
    const IValue* given = call.op.find_option(wanted.name(), call.arguments);
    arguments.push_back(given ? *given : wanted.name() == "keepdim" ? false : wanted.default_value().value());
  }
  return {op, std::move(arguments)};
}

}  // namespace

c10::DimVector read_dims(const std::string& title, const IValue& given, int64_t rank) {
  c10::DimVector dims = given.isInt()    ? c10::DimVector{given.toInt()}
                        : given.isNone() ? c10::DimVector{}
                                         : given.toDimVector();
  const int64_t count = std::max<int64_t>(rank, 1);  // as in torch, a 0-d tensor has the dimension 0
  for (int64_t& dim : dims) {
    TORCH_CHECK_INDEX(-count <= dim && dim < count, title, ": dim is ", dim, ", but the input has ", rank,
                      " dimensions");
    dim = dim < 0 ? dim : dim - count;
  }
  std::ranges::sort(dims);
  TORCH_CHECK_VALUE(std::ranges::adjacent_find(dims) == dims.end(), title, ": dim names a dimension twice: ", given);
  if (dims.empty() || rank == 0) {
    dims.resize(rank);
    std::iota(dims.begin(), dims.end(), -rank);
  }
  return dims;
}

void define_public(torch::Library& library, Op op, const char* for_halves) {
  const KernelOp &with_kernels = op_named(op.name), &of_halves = op_named(for_halves ? for_halves : op.name);
  op.operands = with_kernels.operands;
  op.outputs = with_kernels.outputs;
  op.title = with_kernels.title;
  define_function(library, std::move(op), calling([&](const Call& call) {
                    return private_call(c10::elementSize(call.type) == 2 ? of_halves : with_kernels, call);
                  }));
}

}  // namespace gradops::ops::rows
