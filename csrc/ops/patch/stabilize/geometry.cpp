// The angle of a cosine, and the orthogonal factor of an SVD.
#include <ATen/ops/broadcast_tensors.h>

#include "ops/patch/stabilize/site.h"

namespace gradops::ops::stabilize::geometry {

using enum Kind;

// torch's eps changes the result, so for a vector shorter than eps keep acos(cosine_similarity) as written.
void cosine(Site& site) {
  const auto angle = [dim = site.arguments[2].toInt(), eps = site.arguments[3].toDouble()](const E& first,
                                                                                           const E& second) {
    const std::vector both = at::broadcast_tensors({first.tensor(), second.tensor()});
    const auto length = [&](const Tensor& x) {
      return call_public("gradops::norm", {x.detach(), std::vector{dim}, false})[0];
    };
    const E is_short(length(both[0]).minimum(length(both[1])).le(eps));
    const E written = rule("acos", {E(call_public("gradops::_cosine_similarity", {both[0], both[1], dim, eps})[0])});
    return select(is_short, written, E(call_public("gradops::angle_between", {both[0], both[1], dim})[0]));
  };
  if (site.tensor(0).dtype() == site.tensor(1).dtype())
    site.give({kCosine, lazily(angle, site.input(0), site.input(1))});
}

void arc_cosine(Site& site) {
  for (const Form& form : forms_of(site.tensor(0))) {
    if (form.kind == kCosine)
      site.complete({"acos(cosine_similarity(u, v))", "angle_between"}, form.argument, {{0, form}});
  }
}

// Marks U and Vh of an SVD. Their `total` is used only to record their shapes.
void factors(Site& site) {
  const Tensor& a = site.tensor(0);
  if (!site.find("compute_uv").toBool() || a.dim() < 2 || a.element_size() == 2) return;
  const c10::SymInt m = a.sym_size(-2), n = a.sym_size(-1), k = less(m, n) ? m : n;
  if (site.find("full_matrices").toBool() && !equal(m, n)) return;
  const TensorIdentity identity = new_identity();
  const auto form = [&](Kind kind, const c10::SymInt& rows, const c10::SymInt& columns) {
    c10::SymDimVector sizes(a.sym_sizes());
    sizes.end()[-2] = rows, sizes.back() = columns;
    return Form{.kind = kind,
                .argument = site.input(0),
                .identity = identity,
                .total = std::make_shared<Total>(Total{{}, sizes})};
  };
  site.give(form(kLeftVectors, m, k), {}, 0);
  site.give(form(kRightVectors, k, n), {}, 2);
}

// Whether x is still the whole U or Vh, up to a reshape of the batch dimensions.
bool is_whole(const Form& form, const Tensor& x) {
  if (form.kind < kLeftVectors || x.dim() < 2) return false;
  const c10::SymDimVector& sizes = form.total->sizes;
  return equal(x.sym_numel(), c10::multiply_integers(sizes)) &&
         equal(x.sym_size(-1), sizes.end()[-1 - form.is_transposed]) &&
         equal(x.sym_size(-2), sizes.end()[-2 + form.is_transposed]);
}

bool swaps_last_two(const Site& site) {
  const int64_t rank = site.tensor(0).dim();
  const auto place = [=](const IValue& dim) { return c10::maybe_wrap_dim(dim.toInt(), rank); };
  if (site.arguments.size() != 2)
    return site.arguments.size() == 1 || place(site.arguments[1]) + place(site.arguments[2]) == 2 * rank - 3;
  c10::DimVector order;
  for (const IValue& dim : site.arguments[1].toListRef()) order.push_back(place(dim));
  return std::ssize(order) == rank && std::is_sorted(order.begin(), order.end() - 1) && order.back() == rank - 2;
}

void transpose(Site& site) {
  const Tensor& x = site.tensor(0);
  for (Form form : forms_of(x)) {
    if (!is_whole(form, x)) continue;
    if (!swaps_last_two(site)) continue;
    form.is_transposed = !form.is_transposed;
    site.give(form, {{0, form}});
  }
}

// U @ Vh, or its transpose V @ U^T. The value is still the product of the given factors: only the derivative changes.
void product(Site& site) {
  const Tensor &a = site.tensor(0), &b = site.tensor(1);
  for (const Form& first : forms_of(a)) {
    for (const Form& second : forms_of(b)) {
      const bool turns = first.kind == kRightVectors;
      if (!is_whole(first, a) || !is_whole(second, b) || first.kind == second.kind ||
          first.identity != second.identity || a.dtype() != b.dtype() || first.is_transposed != turns ||
          second.is_transposed != turns)
        continue;
      const auto value = [turns, matrix = first.argument, a = a.detach(), b = b.detach()](const Evaluation& at) {
        const Tensor x = matrix(at).tensor();
        const bool is_wide = less(x.sym_size(-2), x.sym_size(-1)), is_turned = is_wide != turns;
        c10::SymDimVector shape(a.sym_sizes());
        shape.end()[-2] = x.sym_size(is_wide ? -1 : -2), shape.back() = x.sym_size(is_wide ? -2 : -1);
        const Tensor tall = (is_wide ? x.mT() : x).reshape_symint(shape);
        const Tensor u =
            at.replacement ? call_public("gradops::polar", {tall})[0]
                           : call_public("gradops::_matrices_polar_of_factors",
                                         {tall, is_turned ? a.matmul(b).mT() : a.matmul(b), is_turned ? a : b.mT()})[0];
        return (is_turned ? u.mT() : u).clone(at::MemoryFormat::Contiguous);
      };
      site.complete({"U @ Vh of one svd", "linalg.polar"}, value, {{0, first}, {1, second}});
    }
  }
}

}  // namespace gradops::ops::stabilize::geometry

void gradops::ops::stabilize::add_geometry_steps(Steps& steps) {
  steps.add_source({"cosine_similarity"}, geometry::cosine);
  steps.add({"acos"}, geometry::arc_cosine);
  steps.add_source({"_linalg_svd"}, geometry::factors);
  steps.add({"transpose.int", "t", "permute"}, geometry::transpose);
  steps.add({"mm", "bmm"}, geometry::product);
}
