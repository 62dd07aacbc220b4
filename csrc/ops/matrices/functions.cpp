// Functions of a symmetric matrix. docs/linalg.md has the formulas.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/stack.h>

#include <numeric>

#include "ops/matrices/spectral.h"

namespace gradops::ops::matrices::functions {

using namespace kernels::matrices;
using E = pointwise::Expression;

// The older vmap, which gradcheck uses, lacks broadcast_tensors.
Tensor stacked(std::vector<Tensor> parts, int64_t dim) {
  c10::SymDimVector shape;
  for (const Tensor& x : parts) shape = at::infer_size_symdimvector(shape, x.sym_sizes());
  for (Tensor& x : parts) x = x.expand_symint(shape);
  return at::stack(parts, dim);
}

// Broadcasts `points` into tuples. Stacking on dim 0 keeps each tensor contiguous, so the kernel loads full registers.
Tensor divided_differences(const std::vector<Tensor>& points, const Call& c) {
  return call("divided_difference", {stacked(points, 0).movedim(0, -1), c.option("function"), c.option("p")})[0];
}

Tensors large(const Call& call) {
  const ScalarFunction<math::Number<double>> f{static_cast<int>(call.option("function").toInt()),
                                               call.option("p").toDouble()};
  const Tensors factors = eigh_in_aten(call["a"]);
  Tensor values = factors[0];
  const Tensor& vectors = factors[1];
  if (!f.takes_negatives()) {
    const double epsilon = call.type == at::kDouble ? math::Format<double>::epsilon : math::Format<float>::epsilon;
    const double rounding =
        rounding_of_eigenvalues(values.size(-1), epsilon, call.option("epsilon_of_half").toDouble());
    values = values.masked_fill((values < 0) & (values >= values.slice(-1, -1) * -rounding), 0);
  }
  const Tensor mapped = divided_differences({values}, call);
  return {symmetric_part((vectors * mapped.unsqueeze(-2)).matmul(vectors.mT())), vectors,
          f.kind == kRoot ? mapped : values.masked_fill(mapped.isnan(), math::kNan)};
}

// The derivative along k directions sums over the index paths i, m[0], ..., m[k - 2], j of the eigenvalues, and over
// the permutations of the directions (Daleckii and Krein 1965, AMS Transl. 47). Looping over the m bounds the memory.
Tensor along(at::TensorList given, const Call& c) {
  const Tensor &vectors = c["vectors"], &values = c["values"];
  const auto part = c.option("function").toInt() == kSkew ? skew_part : symmetric_part;
  std::vector<Tensor> directions;
  for (const Tensor& direction : given) directions.push_back(part(into_basis(vectors, direction, vectors)));
  const int64_t n = values.size(-1), count = std::ssize(directions);
  std::vector<int64_t> path(count - 1), order(count);
  E total = 0;
  for (int64_t number = 0, paths = std::llround(std::pow(n, count - 1)); number < paths; ++number) {
    std::vector points{values.unsqueeze(-1), values.unsqueeze(-2)};
    for (int64_t k = 0, rest = number; k + 1 < count; ++k, rest /= n) {
      points.push_back(as_matrices(values.select(-1, path[k] = rest % n)));
    }
    E terms = 0;
    std::iota(order.begin(), order.end(), 0);
    do {
      E term = 1;
      for (int64_t k = 0; k < count; ++k) {
        const Tensor rows = k > 0 ? directions[order[k]].narrow(-2, path[k - 1], 1) : directions[order[k]];
        term = chain(term, E(k + 1 < count ? rows.narrow(-1, path[k], 1) : rows));
      }
      terms = E((terms + term).tensor());
    } while (std::next_permutation(order.begin(), order.end()));
    total = E((total + chain(terms, E(divided_differences(points, c)))).tensor());
  }
  Tensor result = part(from_basis(vectors, total.tensor(), vectors));
  for (const Tensor& direction : given) {
    if (!zero_rule_is_idle(direction, result)) result.masked_fill_(has_nonzero(direction).logical_not(), 0);
  }
  return result;
}

Tensors large_slope(const Call& call) { return {along({call["direction"]}, call)}; }
Tensors higher_derivative(const Call& call) { return {along(call["directions"].unbind(-3), call)}; }

void check_order(const Call& call) {
  const c10::SymInt order = call["directions"].sym_size(-3);
  TORCH_CHECK_NOT_IMPLEMENTED(order > 0 && order < DividedDifference::kMostPoints, call.op.title,
                              ": has derivatives up to the order ", DividedDifference::kMostPoints - 1);
}

void check_points(const Call& call) {
  call.require(call["points"].sym_size(-1) <= DividedDifference::kMostPoints, 0, "fewer");
}

// A derivative is symmetric in its directions, and a gradient acts as one more. So one op serves both modes.
Tensor derivative_along(const std::vector<Tensor>& directions, const Context& c) {
  const bool is_first = directions.size() == 1;
  return call(is_first ? "function_slope" : "function_derivative",
              {c["a"], is_first ? directions[0] : stacked(directions, -3), c["vectors"], c["values"],
               c.option("function"), c.option("p")})[0];
}

// The op's own directions, with `other` appended, or substituted at the index `place`.
std::vector<Tensor> directions_with(const Tensor& other, const Context& c, std::optional<size_t> place = {}) {
  std::vector<Tensor> directions;
  if (c.op.operands.size() > 1) {
    const Tensor& given = c[c.op.operands[1].name];
    directions = std::strlen(c.op.operands[1].shape) == 2 ? std::vector{given} : given.unbind(-3);
  }
  (place ? directions[*place] : directions.emplace_back()) = other;
  return directions;
}

bool has_several(const Context& c) { return std::strlen(c.op.operands[1].shape) > 2; }

Tensors backward(const Tensors& grads, const Context& c) {
  Tensors results{c.wants(0) ? derivative_along(directions_with(grads[0], c), c) : Tensor()};
  if (!c.wants(1)) return results;
  if (!has_several(c)) return {results[0], derivative_along({grads[0]}, c)};
  std::vector<Tensor> parts;
  for (int64_t k = 0; c["directions"].sym_size(-3) > k; ++k)
    parts.push_back(derivative_along(directions_with(grads[0], c, k), c));
  return {results[0], at::stack(parts, -3)};
}

Tensors tangent(const Tensors& tangents, const Context& c) {
  E total = c.wants(0) ? E(derivative_along(directions_with(tangents[0], c), c)) : 0;
  if (!c.wants(1)) return {total.tensor()};
  const std::vector<Tensor> parts = has_several(c) ? tangents[1].unbind(-3) : std::vector{tangents[1]};
  for (size_t k = 0; k < parts.size(); ++k) total = total + E(derivative_along(directions_with(parts[k], c, k), c));
  return {total.tensor()};
}

// The square root r satisfies r dr + dr r = da. Forward and reverse mode share this formula.
Tensors change_of_root(const Tensors& directions, const Context& c) {
  return {solve_sylvester(c["result"], directions[0], c["vectors"], c["values"], kRoot)};
}

Tensor solved_again(const Tensor& right_side, const Context& c) {
  return solve_sylvester(c["a"], right_side, c["vectors"], c["values"],
                         static_cast<FunctionKind>(c.option("function").toInt()));
}

Tensors sylvester_backward(const Tensors& grads, const Context& c) {
  const Tensor by_right_side = solved_again(grads[0], c);
  return {c.wants(0) ? symmetric_part(direction_times(by_right_side, c["result"].mT())).mul(-2) : Tensor(),
          by_right_side};
}

// The factor 2 stands for the transposed term, since the op takes the symmetric or skew part of its right-hand side.
Tensors sylvester_tangent(const Tensors& tangents, const Context& c) {
  const E moved = c.wants(0) ? E(direction_times(symmetric_part(tangents[0]), c["result"]).mul(2)) : 0;
  return {solved_again((or_zero(tangents[1]) - moved).tensor(), c)};
}

KernelCall private_call(const Call& call, FunctionKind kind) {
  const double p = kind == kPower ? call.option("p").toDouble() : 0;
  TORCH_CHECK_VALUE(std::isfinite(p), call.op.title, ": p must be finite, but is ", p);
  const double epsilon_of_half = call.type == at::kHalf ? 0x1p-10 : call.type == at::kBFloat16 ? 0x1p-7 : 0;
  return {op_named(kind == kRoot ? "sym_sqrtm" : "sym_function"), {call["a"], int64_t{kind}, p, epsilon_of_half}};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot a{"a", "nn"}, result{"result", "nn"}, vectors{"vectors", "nn"}, values{"values", "n"};
  const char *options = "int function, float p", *with_epsilon = "int function, float p, float epsilon_of_half";
  // The derivatives read `vectors` and `values` in place of `a`. Their formulas include how those two change with `a`.
  Op function{.name = "sym_function",
              .operands = {a},
              .outputs = {result, vectors, values},
              .options = with_epsilon,
              .may_wait = true};
  define(library, function, by<SymmetricFunction>(large), {{{"a", "vectors", "values"}}, backward, tangent});
  function.name = "sym_sqrtm";
  define(library, function, by<SymmetricFunction>(large),
         {{{"result", "vectors", "values"}}, change_of_root, change_of_root});

  Op slope{.name = "function_slope",
           .operands = {a, {"direction", "nn"}, vectors, values},
           .outputs = {result},
           .options = options};
  define(library, slope, by<FunctionSlope>(large_slope),
         {{{"a", "direction", "vectors", "values"}, {"a", "vectors", "values"}}, backward, tangent});
  slope.name = "sylvester";
  define(library, slope, by<FunctionSlope>(large_slope),
         {{{"a", "result", "vectors", "values"}, {"a", "vectors", "values"}}, sylvester_backward, sylvester_tangent});
  const std::vector all{"a", "directions", "vectors", "values"};
  define(library,
         {.name = "function_derivative",
          .operands = {a, {"directions", "knn"}, vectors, values},
          .outputs = {result},
          .options = options,
          .title = "gradops.linalg.sym_function"},
         checking(without_kernel(higher_derivative), check_order), {{all, all}, backward, tangent});
  define(library,
         {.name = "divided_difference", .operands = {{"points", "k"}}, .outputs = {{"difference"}}, .options = options},
         checking(by<DividedDifference>(), check_points));

  for (const auto& [name, kind] :
       {std::pair{"sym_sqrtm", kRoot}, {"sym_logm", kLog}, {"sym_expm", kExp}, {"sym_powm", kPower}}) {
    define_public(library,
                  {.name = name,
                   .operands = {a},
                   .outputs = {result},
                   .options = kind == kPower ? "float p" : "",
                   .autocast = Autocast::kFloat32OnCpu},
                  calling([kind = kind](const Call& call) { return private_call(call, kind); }));
  }
}

}  // namespace gradops::ops::matrices::functions

namespace gradops::ops::matrices {

Tensor solve_sylvester(const Tensor& p, const Tensor& c, const Tensor& vectors, const Tensor& values,
                       kernels::matrices::FunctionKind kind) {
  return call("sylvester", {p, c, vectors, values, int64_t{kind}, 0.0})[0];
}

}  // namespace gradops::ops::matrices
