// The routes of the reductions.
#include "ops/core/registration.h"
#include "ops/patch/route.h"
#include "ops/rows/row_op.h"

namespace gradops::ops::patch {
namespace {

// Runs a row op of one operand, with `dim` as torch spells it. A trace holds this op, and so does not fix the rank.
Stack along(Stack given) {
  const std::string& name = given[1].toStringRef();
  const KernelOp& op = rows::op_named(name);
  TORCH_CHECK(op.operands.size() == 1 && given[0].toTensor().defined(), op.title, ": _along takes ops of one tensor");
  const c10::DimVector dims = rows::read_dims(op.title, given[2], given[0].toTensor().dim());
  Stack arguments{given[0], c10::IntArrayRef(dims), given[3]};
  if (!given[4].isNone()) {  // to TorchScript, a flag is no Scalar
    const bool is_flag = op.declared().back().type()->kind() == c10::TypeKind::BoolType;
    arguments.push_back(is_flag ? IValue(given[4].toScalar().toBool()) : given[4]);
  }
  return {op.call(std::move(arguments))[0]};
}

std::optional<c10::OperatorHandle> along_op;

Tensors reduce(const Request& r, const char* name, const Tensor& x, const IValue& option = {}) {
  Stack arguments{x, name, r.find("dim"), r.find("keepdim").isBool() && r.find("keepdim").toBool(), option};
  if (r.is_ordinary) return tensors_of(along(std::move(arguments)));
  rows::read_dims(name, arguments[2], x.dim());  // so that an error leads back to torch
  along_op->callBoxed(arguments);
  return tensors_of(arguments);
}

// With a wider `dtype` the op would save a copy of x, which torch does not.
Tensors norm(const Request& r) {
  const IValue &order = r.arguments[1], dtype = r.find("dtype");
  const at::ScalarType own = r.tensor(0).scalar_type(), type = dtype.isNone() ? own : dtype.toScalarType();
  const bool is_euclidean = order.isNone() || ((order.isInt() || order.isDouble()) && order.toScalar().equal(2));
  const bool may_widen = r.settings.is_named && at::isFloatingType(type) && c10::promoteTypes(own, type) == type;
  if (!is_euclidean || (type != own && !may_widen)) return {};
  return reduce(r, "norm", type == own ? r.tensor(0) : r.tensor(0).to(type), /*drops_at_zero=*/1);
}

Tensors logsumexp(const Request& r) {
  if (r.find("dim").toListRef().empty()) return {};
  return reduce(r, r.settings.is_exact ? "logsumexp" : "logsumexp_from_output", r.tensor(0));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  along_op =
      define_composite(library, "_along(Tensor x, str op, int[]? dim, bool keepdim, Scalar? option) -> Tensor", along);
}

void add_row_routes(Table& table) {
  table.add(
      {"norm", "linalg_norm linalg_vector_norm linalg_matrix_norm frobenius_norm"},
      {"linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim", "norm.ScalarOpt_dtype", "norm.ScalarOpt_dim_dtype"},
      norm);
  table.add({"logsumexp", "special_logsumexp"}, {"logsumexp"}, logsumexp);
  table.add({"normalize"}, {}, nullptr);  // a Python function
}

}  // namespace gradops::ops::patch
