// The routes of the reductions.
#include "ops/patch/route.h"
#include "ops/rows/row_op.h"

namespace gradops::ops::patch {
namespace {

Tensors reduce(const Request& r, const char* name, const Tensor& x, const Stack& options = {}) {
  const c10::DimVector dims = rows::read_dims(name, r.find("dim"), x.dim());
  Stack arguments{x, c10::IntArrayRef(dims), r.find("keepdim").isBool() && r.find("keepdim").toBool()};
  arguments.insert(arguments.end(), options.begin(), options.end());
  return rows::op_named(name).call(std::move(arguments));
}

// With a wider `dtype` the op would save a copy of x, which torch does not.
Tensors norm(const Request& r) {
  const IValue &order = r.arguments[1], dtype = r.find("dtype");
  const at::ScalarType own = r.tensor(0).scalar_type(), type = dtype.isNone() ? own : dtype.toScalarType();
  const bool is_euclidean = order.isNone() || ((order.isInt() || order.isDouble()) && order.toScalar().equal(2));
  const bool may_widen = r.settings.is_named && at::isFloatingType(type) && c10::promoteTypes(own, type) == type;
  if (!is_euclidean || (type != own && !may_widen)) return {};
  return reduce(r, "norm", type == own ? r.tensor(0) : r.tensor(0).to(type), {/*drops_at_zero=*/true});
}

Tensors logsumexp(const Request& r) {
  if (r.find("dim").toListRef().empty()) return {};
  return reduce(r, r.settings.is_exact ? "logsumexp" : "logsumexp_from_output", r.tensor(0));
}

}  // namespace

void add_row_routes(Table& table) {
  table.add(
      {"norm", "linalg_norm linalg_vector_norm linalg_matrix_norm frobenius_norm"},
      {"linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim", "norm.ScalarOpt_dtype", "norm.ScalarOpt_dim_dtype"},
      norm);
  table.add({"logsumexp", "special_logsumexp"}, {"logsumexp"}, logsumexp);
  table.add({"normalize"}, {}, nullptr);  // a Python function
}

}  // namespace gradops::ops::patch
