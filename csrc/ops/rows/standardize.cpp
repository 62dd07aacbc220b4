// The core of the normalisation layers. Its Jacobian J is symmetric, and so is its second derivative, so both modes
// take the same formulas. docs/ops.md has them.
#include "ops/rows/along.h"

namespace gradops::ops::rows::standardize {

using namespace kernels::rows;
using E = Expression;

class Maps {
 public:
  explicit Maps(const Context& c)
      : along(c),
        options{c.option("eps"), c.option("centres")},
        dims_(c.option("dims").toDimVector()),
        x_(to_opmath(c["x"])) {}

  E standard() const { return along("standardize", {x_}, options); }
  E inverse() const { return along("inverse_deviation", {x_}, options); }
  E change(const E& d) const { return d.is_zero() ? d : along("standardize_change", {x_, d}, options); }
  E mean(const E& x) const { return dims_.empty() ? x : E(x.tensor().mean(dims_, /*keepdim=*/true)); }
  // The gradient in x of h . J d, given J h.
  E curvature(const E& d, const E& h, const E& of_h) const {
    if (h.is_zero()) return h;
    const E y = standard(), of_d = change(d);
    const E sum = chain(mean(chain(h, of_d)), y) + chain(mean(chain(h, y)), of_d) + chain(mean(chain(d, y)), of_h);
    return -chain(sum, inverse());
  }

  const Along along;
  const Stack options;

 private:
  const c10::DimVector dims_;
  const E x_;
};

Tensors change(const Tensors& directions, const Context& c) {
  const Maps maps(c);
  if (directions[0].dtype() != c["x"].dtype()) return {maps.change(to_opmath(directions[0])).tensor()};
  return maps.along.kernel("standardize_change", {c["x"], directions[0]}, maps.options);
}

Tensors change_backward(const Tensors& grads, const Context& c) {
  if (!c.wants(0)) return {Tensor(), change(grads, c)[0]};
  const Maps maps(c);
  if (is_final_backward({grads[0], c["x"], c["d"]}))
    return maps.along.kernel("standardize_curvature", {c["x"], c["d"], grads[0]}, maps.options);
  const E h = to_opmath(grads[0]), of_h = maps.change(h);
  return {maps.curvature(to_opmath(c["d"]), h, of_h).tensor(), of_h.tensor()};
}

Tensors change_tangent(const Tensors& tangents, const Context& c) {
  const Maps maps(c);
  const E t = to_opmath(tangents[0]);
  return {(maps.curvature(to_opmath(c["d"]), t, maps.change(t)) + maps.change(to_opmath(tangents[1]))).tensor()};
}

// The slope of r in an element is -r^2 y / n.
Tensors inverse_backward(const Tensors& grads, const Context& c) {
  const Maps maps(c);
  c10::SymInt length = 1;
  for (const int64_t dim : c.option("dims").toDimVector()) length *= c["x"].sym_size(dim);
  const E r = maps.inverse(), grad(maps.along.from_numbers(grads[0]).tensor().div(-length));
  return {chain(chain(chain(grad, r), r), maps.standard()).tensor()};
}

Tensors inverse_tangent(const Tensors& tangents, const Context& c) {
  const Maps maps(c);
  const E r = maps.inverse();
  return {maps.along.to_numbers(-chain(chain(maps.mean(chain(to_opmath(tangents[0]), maps.standard())), r), r))};
}

Tensors affine_backward(const Tensors& grads, const Context& c) {
  if (!c.wants(0) && !c.wants(1)) return {Tensor(), Tensor(), grads[0]};
  const Maps maps(c);
  if (c.wants(0) && is_final_backward({grads[0], c["x"], c["weight"]})) {
    const Tensors both =
        maps.along.kernel("standardize_affine_backward", {c["x"], grads[0], c["weight"]}, maps.options);
    return {both[0], both[1], grads[0]};
  }
  const E grad = to_opmath(grads[0]);
  return {c.wants(0) ? maps.change(chain(grad, to_opmath(c["weight"]))).tensor() : Tensor(),
          c.wants(1) ? chain(grad, maps.standard()).tensor() : Tensor(), grads[0]};
}

Tensors affine_tangent(const Tensors& tangents, const Context& c) {
  const Maps maps(c);
  E sum = chain(maps.change(to_opmath(tangents[0])), to_opmath(c["weight"])) + to_opmath(tangents[2]);
  if (tangents[1].defined()) sum = sum + chain(to_opmath(tangents[1]), maps.standard());
  return {sum.tensor().expand_symint(c.outputs[0].sym_sizes())};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot x = row("x"), y = row("y"), d = row("d"), weight = row("weight");
  const auto op = [](const char* name, std::vector<Slot> operands, std::vector<Slot> outputs) {
    return Op{.name = name,
              .operands = std::move(operands),
              .outputs = std::move(outputs),
              .options = "float eps, bool centres"};
  };
  define(library, op("standardize", {x}, {y}), kAlgorithm<Standardize>, {{{"x"}}, change, change});
  define(library, op("standardize_change", {x, d}, {y}), kAlgorithm<StandardizeChange>,
         {{{"x", "d"}, {"x"}}, change_backward, change_tangent});
  define(library, op("standardize_curvature", {x, d, row("h")}, {row("by_x"), row("by_d")}),
         kAlgorithm<StandardizeCurvature>);
  define(library, op("inverse_deviation", {x}, {number("inverse"), number("mean")}), kAlgorithm<InverseDeviation>,
         {{{"x"}}, inverse_backward, inverse_tangent});
  define(library, op("standardize_affine", {x, weight, row("bias")}, {y}), kAlgorithm<StandardizeAffine>,
         {{{"x", "weight"}, {"x"}, {}}, affine_backward, affine_tangent});
  define(library, op("standardize_affine_backward", {x, row("grad"), weight}, {row("by_x"), row("by_weight")}),
         kAlgorithm<StandardizeAffineBackward>);
}

}  // namespace gradops::ops::rows::standardize
