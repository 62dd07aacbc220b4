// The singular value decomposition. docs/linalg.md has the formulas.
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_svdvals.h>
#include <ATen/ops/zeros_like.h>

#include "ops/matrices/spectral.h"

namespace gradops::ops::matrices::singular {

using namespace kernels::matrices;
using E = pointwise::Expression;

Tensors large(const Call& call) { return svd_in_aten(call["a"], call.option("full_matrices").toBool()); }

Tensors large_values(const Call& call) {
  const FiniteMatrices given(call["a"]);
  return {given.vectors(at::linalg_svdvals(given.finite))};
}

// The factors of a, or of its transpose if that is wide. `rest` has the further columns of a full u, if there are any.
class Factors {
 public:
  explicit Factors(const Context& c) {
    const Tensors all = c.op.outputs.size() == 1 ? call("svd", {c["a"], false}) : Tensors{c["values"], c["u"], c["vh"]};
    is_wide_ = less(all[1].sym_size(-2), all[2].sym_size(-1));
    values = all[0];
    std::tie(u, rest, v) = split(all[1], all[2]);
    is_tall = less(u.sym_size(-1), u.sym_size(-2));
  }

  // From tensors like u and vh, which may be undefined, to those like the members.
  std::tuple<Tensor, Tensor, Tensor> split(const Tensor& like_u, const Tensor& like_vh) const {
    const Tensor like_v = like_vh.defined() ? like_vh.mT() : like_vh;
    const Tensor &left = is_wide_ ? like_v : like_u, &right = is_wide_ ? like_u : like_v;
    const c10::SymInt count = values.sym_size(-1);
    if (!left.defined() || !less(count, left.sym_size(-1))) return {left, {}, right};
    return {left.slice_symint(-1, 0, count), left.slice_symint(-1, count), right};
  }
  Tensors joined(const Tensor& left, const Tensor& right) const {
    return is_wide_ ? Tensors{right, left.mT()} : Tensors{left, right.mT()};
  }
  Tensor turned(const Tensor& like_a) const { return is_wide_ ? like_a.mT() : like_a; }
  Tensor over_values(const Tensor& columns) const { return chain(E(columns), 1 / E(values.unsqueeze(-2))).tensor(); }

  Tensor values, u, rest, v;
  bool is_tall;

 private:
  bool is_wide_;
};

template <bool kMovesRest> Tensors backward(const Tensors& grads, const Context& c) {
  const Factors f(c);
  auto [by_u, by_rest, by_v] = grads.size() > 1 ? f.split(grads[1], grads[2]) : f.split({}, {});
  if (!kMovesRest) by_rest = Tensor();
  if (!by_rest.defined() && is_small_final_backward({grads[0], by_u, by_v}, f.u))
    return {f.turned(call("svd_backward", with_flags({grads[0], by_u, by_v}, {f.values, f.u, f.v}))[0])};

  E left = grads[0].defined() ? E(chain(grads[0].unsqueeze(-2), f.u)) : 0, of_u = 0, of_v = 0;
  if (by_u.defined()) {
    const Tensor along = times_direction(f.u.mT(), by_u);
    if (f.is_tall) left = left + E(f.over_values(by_u - times_direction(f.u, along)));
    of_u = E(skew_part(along));
  }
  if (by_v.defined()) of_v = E(skew_part(times_direction(f.v.mT(), by_v)));
  if (by_rest.defined()) left = left - E(f.over_values(times_direction(f.rest, direction_times(by_rest.mT(), f.u))));
  if (by_u.defined() || by_v.defined()) {
    const E uses = columns_in_use(by_u, by_v);
    const E inner =
        Gaps(f.values, -1).of_gradient(of_u + of_v, uses) + Gaps(f.values, 1).of_gradient(of_u - of_v, uses);
    left = left + E(times_direction(f.u, inner.tensor()));
  }
  return {f.turned(direction_times(left.tensor(), f.v.mT()))};
}

template <bool kMovesRest> Tensors tangent(const Tensors& tangents, const Context& c) {
  const Factors f(c);
  const Tensor moved = direction_times(f.turned(tangents[0]), f.v), inner = times_direction(f.u.mT(), moved);
  Tensors results{inner.diagonal(0, -2, -1).clone(at::MemoryFormat::Contiguous)};
  if (c.op.outputs.size() == 1) return results;
  const E even = Gaps(f.values, -1).of_tangent(E(symmetric_part(inner)));
  const E odd = Gaps(f.values, 1).of_tangent(E(skew_part(inner)));
  Tensor of_u = times_direction(f.u, (even + odd).tensor());
  if (f.is_tall) of_u = of_u + f.over_values(moved - times_direction(f.u, inner));
  if (f.rest.defined()) {
    const Tensor of_rest = times_direction(f.u, f.over_values(times_direction(f.rest.mT(), moved)).mT());
    of_u = at::cat({of_u, kMovesRest ? of_rest.neg() : at::zeros_like(of_rest)}, -1);
  }
  results.append(f.joined(of_u, times_direction(f.v, (even - odd).tensor())));
  return results;
}

// The public op has the values between the vectors.
KernelCall private_call(const Call& call) { return {op_named("svd"), call.arguments.vec()}; }
Tensors swapped(Tensors x) {
  x.resize(3);
  std::swap(x[0], x[1]);
  return x;
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot a{"a", "mn"}, values{"values", "<"}, u{"u", "mM"}, vh{"vh", "Nn"};
  const char* options = "bool full_matrices=True";
  define(library, {.name = "svd", .operands = {a}, .outputs = {values, u, vh}, .options = options, .may_wait = true},
         by<Svd>(large), derivative_of_svd(true));
  define(library, {.name = "svdvals", .operands = {a}, .outputs = {values}, .may_wait = true}, by<Svd>(large_values),
         {{{"a"}}, backward<true>, tangent<true>});
  define(library,
         {.name = "svd_backward",
          .operands = {{"by_values", "n"}, {"by_u", "mn"}, {"by_v", "nn"}, {"values", "n"}, {"u", "mn"}, {"v", "nn"}},
          .outputs = {{"by_a", "mn"}},
          .options = "bool has_values, bool has_u, bool has_v"},
         by<SvdBackward>());

  define_public(
      library,
      {.name = "svd",
       .operands = {a},
       .outputs = {u, values, vh},
       .options = options,
       .autocast = Autocast::kFloat32OnCpu,
       .for_complex = "aten::linalg_svd"},
      {[](const Call& call) { return swapped(private_call(call).outputs()); },
       [](const Call& call, const Tensors& grads) { return private_call(call).gradients(call, swapped(grads)); }, 3});
  // Save the vectors, so that the backward pass needs no second factorisation.
  define_public(library,
                {.name = "svdvals",
                 .operands = {a},
                 .outputs = {values},
                 .autocast = Autocast::kFloat32OnCpu,
                 .for_complex = "aten::linalg_svdvals"},
                calling([](const Call& call) {
                  return is_recorded(call["a"]) ? KernelCall{op_named("svd"), {call["a"], false}}
                                                : KernelCall{op_named("svdvals"), {call["a"]}};
                }));
}

}  // namespace gradops::ops::matrices::singular

gradops::ops::Derivative gradops::ops::matrices::derivative_of_svd(bool moves_extra_columns) {
  using singular::backward, singular::tangent;
  return {{{"values", "u", "vh"}},
          moves_extra_columns ? backward<true> : backward<false>,
          moves_extra_columns ? tangent<true> : tangent<false>,
          3};
}
