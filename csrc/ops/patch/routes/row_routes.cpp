// The routes of the reductions.
#include <ATen/ops/linalg_vector_norm.h>

#include "ops/autograd/modes.h"
#include "ops/core/registration.h"
#include "ops/patch/routes/route.h"
#include "ops/rows/row_op.h"
#include "ops/singular/peek.h"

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

// For a compiler, which would otherwise get torch's norm with our clamp and quotient, and make slower code of them.
Stack normalize_in_torch(Stack given) {
  const Unrouted unrouted;
  const Tensor& x = given[0].toTensor();
  check_storage(rows::op_named("normalize"), "x", x);
  return {x / at::linalg_vector_norm(x, 2, given[1].toInt(), true).clamp_min(given[2].toDouble()).expand_as(x)};
}

bool is_for_compiler(const Request& r, int longest_routed) {
  if (r.is_ordinary) return false;
  const Tensor& x =
      r.tensor(r.arguments.size() > 1 && r.arguments[1].isTensor() && r.tensor(1).dim() > r.tensor(0).dim());
  c10::SymInt length = 1;
  for (const int64_t dim : rows::read_dims("", r.find("dim"), x.dim())) length *= x.sym_size(dim);
  return r.leaves_rows_to_compiler(length, longest_routed);
}

template <Adapter kAdapter, int kLongestRouted> Tensors unless_compiled(const Request& r) {
  return is_for_compiler(r, kLongestRouted) ? declined() : kAdapter(r);
}

Tensors reduce(const Request& r, const char* name, const Tensor& x, const IValue& option = {}) {
  const IValue dim = r.find("dim"), dims = dim.isInt() ? IValue(std::vector{dim.toInt()}) : dim;
  Stack arguments{x, name, dims, r.find("keepdim").isBool() && r.find("keepdim").toBool(), option};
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
  if (!is_euclidean || (type != own && !may_widen)) return declined();
  return reduce(r, "norm", type == own ? r.tensor(0) : r.tensor(0).to(type), /*drops_at_zero=*/1);
}

// torch's own derivative would lose the curvature at the distance 0.
Tensors dist(const Request& r) {
  if (!(r.is_ordinary || is_within_transform()) || !r.arguments[2].toScalar().equal(2)) return declined();
  return reduce(r, "norm", r.tensor(0).sub(r.tensor(1)), /*drops_at_zero=*/1);
}

Tensors logsumexp(const Request& r) {
  if (r.find("dim").toListRef().empty()) return declined();
  return reduce(r, r.settings.is_exact ? "logsumexp" : "logsumexp_from_output", r.tensor(0));
}

// torch's results are contiguous, and it saves them and not x.
Tensor logits(const Request& r) {
  return (r.find("half_to_float").toBool() ? r.tensor(0).to(at::kFloat) : r.tensor(0)).contiguous();
}
Tensors softmax(const Request& r) {
  const Tensor x = logits(r);
  if (!r.settings.is_exact) return reduce(r, "softmax_from_output", x);
  return x.element_size() == 2 ? reduce(r, "softmax_of_halves", r.private_copy(x)) : reduce(r, "softmax", x);
}
Tensors log_softmax(const Request& r) {
  return r.settings.is_exact ? reduce(r, "log_softmax", r.private_copy(logits(r)))
                             : reduce(r, "log_softmax_from_output", logits(r));
}

Tensors logcumsumexp(const Request& r) { return {reduce(r, "logcumsumexp", r.tensor(0))[0].contiguous()}; }

// A scan gives each row one lane, so on the CPU torch is faster for a few rows. Its derivatives divide by x, which is
// right as long as no product comes near the ends of the range, or they only decay gently.
Tensors cumprod(const Request& r) {
  const Tensor& x = r.tensor(0);
  const IValue& type = r.arguments[2];
  if (!x.is_floating_point() || (!type.isNone() && type.toScalarType() != x.scalar_type())) return declined();
  if (!r.settings.is_named && is_readable(x) && x.dim() > 0 && x.numel() < 32 * x.size(r.arguments[1].toInt()) &&
      singular::has_entry(x, singular::kZero) == false) {
    const Tensor y = x.cumprod(r.arguments[1].toInt());
    const double most = x.scalar_type() == at::kHalf ? 0x1p7 : 0x1p63;
    const bool decays = x.scalar_type() != at::kHalf && singular::has_entry(x, {1 + 0x1p-7, 0x1p-7}) == false &&
                        singular::has_entry(y, {2, math::kNan}) == false;
    if (decays || singular::has_entry(y, {most, 1 / most}) == false) return {y};
  }
  return {reduce(r, "cumprod", x)[0].contiguous()};
}

Tensors cosine_similarity(const Request& r) {
  const Tensor &u = r.tensor(0), &v = r.tensor(1);
  if (u.dtype() != v.dtype() || !(r.find("eps").toDouble() >= 0)) return declined();
  return call_public("gradops::_cosine_similarity", r.arguments.vec());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  along_op =
      define_composite(library, "_along(Tensor x, str op, int[]? dim, bool keepdim, Scalar? option) -> Tensor", along);
  define_composite(library, "_normalize_in_torch(Tensor x, int dim, float eps) -> Tensor", normalize_in_torch);
}

void add_row_routes(Table& table) {
  table.add(
      {"norm", "linalg_norm linalg_vector_norm linalg_matrix_norm frobenius_norm"},
      {"linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim", "norm.ScalarOpt_dtype", "norm.ScalarOpt_dim_dtype"},
      unless_compiled<norm, kLongestCompiledNorm>);
  table.add_more({"dist"}, dist);
  table.add({"logsumexp", "special_logsumexp"}, {"logsumexp"}, unless_compiled<logsumexp, kLongestCompiledSoftmax>);
  table.add({"softmax", "special_softmax softmin"}, {"_softmax"}, unless_compiled<softmax, kLongestCompiledSoftmax>);
  table.add({"log_softmax", "special_log_softmax"}, {"_log_softmax"},
            unless_compiled<log_softmax, kLongestCompiledSoftmax>);
  table.add({"logcumsumexp"}, {"logcumsumexp"}, logcumsumexp);
  table.add({"cumprod"}, {"cumprod"}, cumprod, Changes::kGradients);
  table.add({"cosine_similarity"}, {"cosine_similarity"}, unless_compiled<cosine_similarity, kLongestCompiledNorm>);
  table.add({"normalize"}, {}, nullptr);  // a Python function
}

}  // namespace gradops::ops::patch
