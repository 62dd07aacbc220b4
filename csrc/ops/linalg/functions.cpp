// The public ops: they check their arguments, and shape them for the primitives.
#include "ops/linalg/functions.h"

#include <ATen/TensorOperators.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/diagonal_backward.h>
#include <c10/core/DefaultDtype.h>

#include "ops/checks.h"
#include "ops/linalg/derivatives.h"
#include "ops/types.h"

namespace gradops::ops::matrices {
namespace {

// One call of a public op, or of its backward. The op's tensors lead its arguments.
class Call {
 public:
  Call(std::string title, const std::vector<const char*>& names, Arguments arguments, bool float32_under_cpu_autocast)
      : title(std::move(title)),
        given(tensors_of(arguments, names.size())),
        options(arguments.slice(names.size())),
        names_(names) {
    const auto name_of = [&](int k) { return names[k]; };
    const c10::Device device = common_device({[&] { return this->title; }, name_of}, arguments.slice(0, names.size()));
    for (size_t k = 0; k < given.size(); ++k) {
      TORCH_CHECK_TYPE(plan_type(given[k].scalar_type()), this->title, ": ", names[k], " has the type ",
                       given[k].scalar_type(), ", which this op does not support");
    }
    type_ = at::native::result_type(at::TensorList(given));
    if (!at::isFloatingType(type_)) type_ = c10::get_default_dtype_as_scalartype();
    computes_in_ = type_ == at::kDouble ? at::kDouble : at::kFloat;
    if (float32_under_cpu_autocast && device.is_cpu() && at::autocast::is_autocast_enabled(at::kCPU))
      type_ = computes_in_;
  }

  void require(bool holds, int k, const char* what) const {
    TORCH_CHECK(holds, title, ": ", names_[k], " must be ", what, ", but has the shape ", given[k].sym_sizes());
  }
  Tensor widen(const Tensor& x) const { return x.scalar_type() == computes_in_ ? x : x.to(computes_in_); }
  Tensor narrow(const Tensor& x) const { return x.scalar_type() == type_ ? x : x.to(type_); }
  Tensor matrices(int k) const {
    require(given[k].dim() >= 2, k, "a matrix or a batch of them");
    return widen(given[k]);
  }
  Tensor squares(int k) const {
    require(given[k].dim() >= 2 && given[k].sym_size(-1) == given[k].sym_size(-2), k,
            "a square matrix or a batch of them");
    return widen(given[k]);
  }
  void check_broadcast(const Tensor& first, const Tensor& second) const {
    broadcast_shape({[&] { return title; }, [&](int k) { return names_[k]; }}, {first, second}, 2);
  }

  const std::string title;
  const Tensors given;
  const Arguments options;

 private:
  const std::vector<const char*>& names_;
  at::ScalarType type_, computes_in_;
};

// An op's outputs, and the way back from the gradient of its one differentiable output to those of its tensors.
struct Result {
  Tensors outputs;
  std::function<Tensors(const Tensor& grad)> pull_back;
  size_t differentiable = 0;
};

Tensor as_numbers(const Tensor& matrices) {
  return matrices.view_symint(matrices.sym_sizes().slice(0, matrices.dim() - 2));
}
Tensor as_matrices(const Tensor& numbers) { return numbers.unsqueeze(-1).unsqueeze(-1); }
Tensor as_info(const Tensor& matrices) { return as_numbers(matrices).to(at::kInt); }

// The entries on and below a diagonal, or on and above it. The others are dropped, NaN or not.
Tensor triangle(const Tensor& x, bool upper, int64_t diagonal) {
  const Tensor ones = ones_like_one(x);
  return times(upper ? ones.triu(diagonal) : ones.tril(diagonal), x);
}

template <bool kUpper> Result tri(const Call& c) {
  const int64_t diagonal = c.options[0].toInt();
  return {{triangle(c.matrices(0), kUpper, diagonal)},
          [=](const Tensor& grad) { return Tensors{triangle(grad, kUpper, diagonal)}; }};
}

Tensor diagonal_of(const Tensor& matrix, int64_t diagonal) {
  return matrix.diagonal(diagonal).clone(at::MemoryFormat::Contiguous);
}

Tensor on_diagonal(const Tensor& vector, c10::SymIntArrayRef shape, int64_t diagonal) {
  return at::diagonal_backward_symint(vector, shape, diagonal, 0, 1);
}

Result diag(const Call& c) {
  const Tensor x = c.narrow(c.given[0]);
  const int64_t diagonal = c.options[0].toInt();
  c.require(x.dim() == 1 || x.dim() == 2, 0, "a vector or a matrix");
  if (x.dim() == 2)
    return {{diagonal_of(x, diagonal)},
            [=](const Tensor& grad) { return Tensors{on_diagonal(grad, x.sym_sizes(), diagonal)}; }};
  const c10::SymInt side = x.sym_size(0) + std::abs(diagonal);
  return {{on_diagonal(x, {side, side}, diagonal)},
          [=](const Tensor& grad) { return Tensors{diagonal_of(grad, diagonal)}; }};
}

Result trace(const Call& c) {
  const Tensors in{c.matrices(0)};
  return {{as_numbers(call(Algorithm::kTrace, in)[0])},
          [=](const Tensor& grad) { return kOfTrace.backward(as_matrices(grad), in, {}, {}); }};
}

// As in torch.linalg, `dim` counts in the broadcast shape.
Result cross(const Call& c) {
  const int64_t rank = std::max(c.given[0].dim(), c.given[1].dim()), dim = c.options[0].toInt(),
                from_end = dim < 0 ? dim : dim - rank;
  TORCH_CHECK_INDEX(-rank <= dim && dim < rank, c.title, ": dim is ", dim, ", but the operands have ", rank,
                    " dimensions");
  const auto to_columns = [=](const Tensor& x) { return (from_end == -1 ? x : x.movedim(from_end, -1)).unsqueeze(-1); };
  const auto from_columns = [=](const Tensor& x) {
    return from_end == -1 ? x.squeeze(-1) : x.squeeze(-1).movedim(-1, from_end);
  };
  Tensors in;
  for (int k = 0; k < 2; ++k) {
    c.require(c.given[k].dim() >= -from_end && c.given[k].sym_size(from_end) == 3, k, "of size 3 in the dimension dim");
    in.push_back(to_columns(c.widen(c.given[k])));
  }
  c.check_broadcast(in[0], in[1]);
  return {{from_columns(call(Algorithm::kCross, in)[0])}, [=](const Tensor& grad) {
            const Tensors gradients = kOfCross.backward(to_columns(grad), in, {}, {});
            return Tensors{from_columns(gradients[0]), from_columns(gradients[1])};
          }};
}

template <bool kChecks> Result inv(const Call& c) {
  const Tensors in{c.squares(0)}, out = call(Algorithm::kInvert, in, kChecks ? c.title : "");
  return {kChecks ? Tensors{out[0]} : Tensors{out[0], as_info(out[1])},
          [=](const Tensor& grad) { return kOfInvert.backward(grad, in, out, {}); }};
}

enum class Solving { kChecked, kWithInfo, kGesv };

// As in torch, b is a vector if it has one dimension, or the shape of a without its last.
template <Solving kForm> Result solve(const Call& c) {
  constexpr int a_at = kForm == Solving::kGesv, b_at = 1 - a_at;
  const Tensor a = c.squares(a_at), b = c.widen(c.given[b_at]);
  const bool is_vector = b.dim() == 1 || b.sym_sizes() == a.sym_sizes().slice(0, a.dim() - 1);
  const Tensors in{a, is_vector ? b.unsqueeze(-1) : b};
  c.require(b.dim() >= 1 && in[1].sym_size(-2) == a.sym_size(-1), b_at, "a vector or matrix with as many rows as a");
  c.check_broadcast(in[a_at], in[b_at]);
  const Tensors out = call(Algorithm::kSolve, in, kForm == Solving::kWithInfo ? "" : c.title);
  Tensors outputs{is_vector ? out[0].squeeze(-1) : out[0]};
  if (kForm != Solving::kChecked) {  // one of each for every matrix of a, however b broadcasts
    Tensor extra = out[kForm == Solving::kGesv ? 1 : 3];
    if (extra.sym_sizes().slice(0, extra.dim() - 2) != a.sym_sizes().slice(0, a.dim() - 2)) {
      extra = call(Algorithm::kFactor, {a})[kForm == Solving::kGesv ? 0 : 2];
    }
    outputs.push_back(kForm == Solving::kGesv ? extra.mT() : as_info(extra));
  }
  return {outputs, [=](const Tensor& grad) {
            Tensors gradients = kOfSolve.backward(is_vector ? grad.unsqueeze(-1) : grad, in, out, {});
            if (is_vector) gradients[1] = gradients[1].squeeze(-1);
            return Tensors{gradients[a_at], gradients[b_at]};
          }};
}

Result factor_symmetric(const Call& c, const Tensor& a, bool checks) {
  const bool upper = c.options[0].toBool();
  const auto turn = [=](const Tensor& x) { return upper ? x.mT() : x; };
  const Tensors in{turn(a)}, out = call(Algorithm::kCholesky, in, checks ? c.title : "");
  return {checks ? Tensors{turn(out[0])} : Tensors{turn(out[0]), as_info(out[1])},
          [=](const Tensor& grad) { return kOfCholesky.backward(turn(grad), in, out, {}); }};
}

template <bool kChecks> Result cholesky(const Call& c) { return factor_symmetric(c, c.squares(0), kChecks); }

// The factor of the symmetric matrix that one triangle stands for.
Result potrf(const Call& c) {
  const bool upper = c.options[0].toBool();
  const auto mirrored = [=](const Tensor& x) { return triangle(x, upper, upper ? 1 : -1); };
  const Tensor a = c.squares(0);
  const Result result = factor_symmetric(c, triangle(a, upper, 0) + mirrored(a).mT(), true);
  return {result.outputs, [=](const Tensor& grad) {
            const Tensor symmetric = result.pull_back(grad)[0];
            return Tensors{triangle(symmetric, upper, 0) + mirrored(symmetric)};
          }};
}

// The transpose has the same determinant, and LAPACK takes it without a slow transposing copy.
Tensor for_lapack(const Tensor& a) { return less(64, a.sym_size(-1)) ? a.mT() : a; }

Tensors with_factors(const Tensor& given) {
  const Tensor a = for_lapack(given);
  const Tensors lu = call(Algorithm::kFactor, {a});
  return {a, lu[0], lu[1]};
}

Result det(const Call& c) {
  const Tensors in = with_factors(c.squares(0));
  return {{as_numbers(call(Algorithm::kDeterminant, in)[0])}, [=](const Tensor& grad) {
            return Tensors{for_lapack(kOfDeterminant.backward(as_matrices(grad), in, {}, {})[0])};
          }};
}

Result slogdet(const Call& c) {
  const Tensors in = with_factors(c.squares(0)), out = call(Algorithm::kLogDeterminant, in);
  return {{as_numbers(out[1]), as_numbers(out[0])},
          [=](const Tensor& grad) {
            return Tensors{for_lapack(kOfLogDeterminant.backward(as_matrices(grad), in, {}, {})[0])};
          },
          1};
}

struct Function {
  const char* name;
  std::vector<const char*> tensors;
  const char* options;
  int outputs;
  Result (*run)(const Call&);
  const char* for_complex;  // ATen's op, or null
  bool float32_under_cpu_autocast;
};

Stack run_in_aten(const Function& function, Stack arguments) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(function.for_complex, "");
  const auto& declared = op.schema().arguments();
  while (arguments.size() < declared.size()) arguments.push_back(*declared[arguments.size()].default_value());
  op.callBoxed(arguments);
  return arguments;
}

Stack forward(const Function& function, Stack arguments) {
  const auto is_complex = [](const IValue& x) { return x.isTensor() && x.toTensor().is_complex(); };
  if (function.for_complex && std::any_of(arguments.begin(), arguments.end(), is_complex))
    return run_in_aten(function, std::move(arguments));
  const Call c(std::string("gradops.linalg.") + function.name, function.tensors, arguments,
               function.float32_under_cpu_autocast);
  Stack outputs;
  for (const Tensor& output : function.run(c).outputs)
    outputs.emplace_back(output.is_floating_point() ? c.narrow(output) : output);
  return outputs;
}

Stack backward(const Function& function, Stack arguments) {
  const Call c(std::string("gradops.linalg.") + function.name + "_backward", function.tensors,
               Arguments(arguments).slice(1), false);
  const FullPrecision guard;
  const Result result = function.run(c);
  const Tensor &grad = arguments[0].toTensor(), &output = result.outputs[result.differentiable];
  TORCH_CHECK(grad.defined() && grad.sym_sizes() == output.sym_sizes(), c.title, ": grad must have the output's shape ",
              output.sym_sizes());
  Stack gradients;
  for (const Tensor& gradient : result.pull_back(c.widen(grad)))
    gradients.emplace_back(like_operand(gradient, c.given[gradients.size()]));
  return gradients;
}

}  // namespace

std::vector<Composite> public_functions() {
  const Function functions[] = {
      {"diag", {"x"}, ", int diagonal=0", 1, diag, "aten::diag"},
      {"tril", {"x"}, ", int diagonal=0", 1, tri<false>, "aten::tril"},
      {"triu", {"x"}, ", int diagonal=0", 1, tri<true>, "aten::triu"},
      {"trace", {"x"}, "", 1, trace, "aten::trace", true},
      {"cross", {"x", "y"}, ", int dim=-1", 1, cross, "aten::linalg_cross"},
      {"inv", {"a"}, "", 1, inv<true>, "aten::linalg_inv", true},
      {"inverse", {"a"}, "", 1, inv<true>, "aten::linalg_inv", true},
      {"inv_ex", {"a"}, "", 2, inv<false>, "aten::linalg_inv_ex", true},
      {"solve", {"a", "b"}, "", 1, solve<Solving::kChecked>, "aten::linalg_solve", true},
      {"solve_ex", {"a", "b"}, "", 2, solve<Solving::kWithInfo>, "aten::linalg_solve_ex", true},
      {"gesv", {"b", "a"}, "", 2, solve<Solving::kGesv>, nullptr, true},
      {"cholesky", {"a"}, ", bool upper=False", 1, cholesky<true>, "aten::linalg_cholesky", true},
      {"cholesky_ex", {"a"}, ", bool upper=False", 2, cholesky<false>, "aten::linalg_cholesky_ex", true},
      {"potrf", {"a"}, ", bool upper=True", 1, potrf, nullptr, true},
      {"det", {"a"}, "", 1, det, "aten::linalg_det"},
      {"slogdet", {"a"}, "", 2, slogdet, "aten::linalg_slogdet"},
  };
  std::vector<Composite> composites;
  for (const Function& function : functions) {
    add_with_backward(composites, "gradops.linalg.", function.name, function.tensors, function.options,
                      function.outputs, std::bind_front(forward, function), std::bind_front(backward, function));
  }
  return composites;
}

}  // namespace gradops::ops::matrices
