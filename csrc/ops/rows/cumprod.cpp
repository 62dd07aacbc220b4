// cumprod. Its derivatives are linear recurrences, whose own derivatives are recurrences again.
#include <ATen/ops/cat.h>
#include <ATen/ops/full_like.h>

#include "ops/pointwise/graph_op.h"
#include "ops/rows/along.h"
#include "ops/singular/peek.h"

namespace gradops::ops::rows::cumprod {

using namespace kernels::rows;
using E = Expression;

// Each entry gets the one before it, or the one after it. The entry that has none gets `filler`.
Tensor shifted(const Tensor& x, const IValue& dims, bool is_backwards, double filler) {
  if (dims.toListRef().empty() || equal(x.sym_numel(), 0)) return at::full_like(x, filler);
  const int64_t dim = dims.toListRef()[0].toInt();
  const Tensor end = at::full_like(x.narrow(dim, 0, 1), filler),
               rest = x.narrow_symint(dim, is_backwards, x.sym_size(dim) - 1);
  return is_backwards ? at::cat({rest, end}, dim) : at::cat({end, rest}, dim);
}

Tensors scan(const char* name, Stack arguments, const IValue& dims) {
  arguments.insert(arguments.end(), {dims, true});
  return op_named(name).call(std::move(arguments));
}

Tensors scaled_recurrence(const Tensor& a, const Tensor& fraction, const Tensor& exponent, const IValue& dims,
                          bool is_backwards) {
  return scan(is_backwards ? "scaled_recurrence_backwards" : "scaled_recurrence", {a, fraction, exponent}, dims);
}

Tensor run(const char* text, Stack inputs) { return (*pointwise::GraphOp::of_text(text))(std::move(inputs))[0]; }

Tensors recurrence_kernel(const Call& call) {
  const Tensors h = scaled_recurrence(call["a"], call["b"], call["b"].new_zeros({}), call.option("dims"),
                                      call.option("is_backwards").toBool());
  return {run("v1 tt; ldexp 0 $0 $1; return $2", {h[0], h[1]})};
}

E recurrence(const IValue& dims, const Tensor& a, const E& b, bool is_backwards) {
  return E(op_named("recurrence").call({a, b.tensor(), dims, true, is_backwards})[0]);
}

Tensors recurrence_backward(const Tensors& grads, const Context& c) {
  const bool is_backwards = c.option("is_backwards").toBool();
  const E by_b =
      recurrence(c.option("dims"), shifted(c["a"], c.option("dims"), !is_backwards, 0), E(grads[0]), !is_backwards);
  return {c.wants(0) ? chain(by_b, E(shifted(c["h"], c.option("dims"), is_backwards, 0))).tensor() : Tensor(),
          by_b.tensor()};
}

Tensors recurrence_tangent(const Tensors& tangents, const Context& c) {
  const bool is_backwards = c.option("is_backwards").toBool();
  const E terms =
      chain(to_opmath(tangents[0]), E(shifted(c["h"], c.option("dims"), is_backwards, 0))) + to_opmath(tangents[1]);
  return {recurrence(c.option("dims"), c["a"], terms, is_backwards).tensor()};
}

// The gradient or the tangent. Its value comes from numbers that keep their exponents, and its own derivatives from
// the same formula in differentiable ops.
template <bool kIsGradient> Tensor change(const Tensor& given_x, const Tensor& given_direction, const IValue& dims) {
  const Tensor x = to_opmath(given_x).tensor(), direction = to_opmath(given_direction).tensor();
  const Tensor factors = kIsGradient ? shifted(x, dims, true, 0) : x, earlier = shifted(x, dims, false, 1);
  const bool is_final = is_final_backward({x, direction});
  const auto constant = [=](const Tensor& y) {
    return is_final ? y : run("v1 t; detach $0; return $1", {y});
  };  // the older vmap lacks detach()

  const Tensors before = scan("scaled_cumprod", {constant(earlier)}, dims);
  Tensor value;
  if (kIsGradient) {
    const Tensors after = scaled_recurrence(constant(factors), constant(direction), x.new_zeros({}), dims, true);
    value = run("v1 tttt; _times 0 $0 $2; add 0 $1 $3 1; ldexp 0 $4 $5; return $6",
                {after[0], after[1], before[0], before[1]});
  } else {
    const Tensors h = scaled_recurrence(constant(factors), chain(E(constant(direction)), E(before[0])).tensor(),
                                        before[1], dims, false);
    value = run("v1 tt; ldexp 0 $0 $1; return $2", {h[0], h[1]});
  }
  if (is_final) return value;
  const E products(scan("cumprod", {earlier}, dims)[0]);
  const E formula = kIsGradient ? chain(recurrence(dims, factors, E(direction), true), products)
                                : recurrence(dims, factors, chain(E(direction), products), false);
  return run("v1 tt; custom $0 $1 1; return $2", {value, formula.tensor()});
}

// On the CPU the quotient can be looked at, and only the rows that it fails on need the recurrence.
Tensors backward_kernel(const Call& call) {
  const c10::DimVector dims = call.option("dims").toDimVector();
  if (dims.empty() || c10::elementSize(call.type) < 4 || !call.device.is_cpu())
    return {change<true>(call["x"], call["grad"], call.option("dims"))};
  const Tensor result = scan("cumprod_by_quotient", {call["x"], call["grad"], call["y"]}, call.option("dims"))[0];
  if (singular::has_entry(result, singular::kNotFinite) == false) return {result};
  const auto rows = [&](const Tensor& y) { return y.expand_as(result).movedim(dims[0], -1).unsqueeze(0); };
  const c10::List<std::optional<Tensor>> failed{rows(result).sum(-1).isfinite().logical_not()};
  rows(result).index_put_(
      failed, change<true>(rows(call["x"]).index(failed), rows(call["grad"]).index(failed), std::vector<int64_t>{-1}));
  return {result};
}

Tensors backward(const Tensors& grads, const Context& c) {
  if (!is_final_backward({c["x"], grads[0]})) return {change<true>(c["x"], grads[0], c.option("dims"))};
  return scan("cumprod_backward", {c["x"], grads[0], c["y"]}, c.option("dims"));
}

Tensors tangent(const Tensors& tangents, const Context& c) {
  return {change<false>(c["x"], tangents[0], c.option("dims"))};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot x = row("x"), a = row("a"), fraction = row("fraction"), exponent = row("exponent");
  const std::vector<Slot> scaled{row("fractions"), row("exponents")};
  define(library, {.name = "cumprod", .operands = {x}, .outputs = {row("y")}}, kAlgorithm<Cumprod>,
         {{{"x", "y"}}, backward, tangent});
  define(library, {.name = "cumprod_by_quotient", .operands = {x, row("grad"), row("y")}, .outputs = {row("gradient")}},
         kAlgorithm<CumprodByQuotient>);
  define(library, {.name = "cumprod_backward", .operands = {x, row("grad"), row("y")}, .outputs = {row("gradient")}},
         {.algorithm = -1, .first = backward_kernel});
  define(library, {.name = "scaled_cumprod", .operands = {x}, .outputs = scaled}, kAlgorithm<ScaledCumprod>);
  define(library, {.name = "scaled_recurrence", .operands = {a, fraction, exponent}, .outputs = scaled},
         kAlgorithm<Recurrence<false>>);
  define(library, {.name = "scaled_recurrence_backwards", .operands = {a, fraction, exponent}, .outputs = scaled},
         kAlgorithm<Recurrence<true>>);
  define(library,
         {.name = "recurrence", .operands = {a, row("b")}, .outputs = {row("h")}, .options = "bool is_backwards"},
         {.algorithm = -1, .first = recurrence_kernel}, {{{"a", "h"}, {"a"}}, recurrence_backward, recurrence_tangent});
  define_public(
      library,
      {.name = "cumprod", .options = "int dim", .autocast = Autocast::kFloat32OnCuda, .for_complex = "aten::cumprod"});
}

}  // namespace gradops::ops::rows::cumprod
