// Sums of squares, and the roots that complete them.
#include <ATen/ops/broadcast_tensors.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/std.h>

#include "ops/patch/stabilize/site.h"

namespace gradops::ops::stabilize::squares {

using enum Kind;

bool is_squares(const Form& form) { return (form.is_plain(kSquare) || form.is_plain(kSquares)) && form.scale > 0; }

// The terms whose squares the form sums, including its scale. Null if they are not known.
Lazy components_of(const Form& form) {
  if (form.kind != kSquare && !form.components) return {};
  const auto scaled = [by = std::sqrt(form.scale), is_one = form.kind == kSquare](const E& x) {
    return times(by, is_one ? E(x.tensor().unsqueeze(-1)) : x);
  };
  return lazily(scaled, form.kind == kSquare ? form.argument : form.components);
}

E length_of(const E& components) {
  return E(call_public("gradops::norm", {components.tensor(), std::vector<int64_t>{-1}, false})[0]);
}

// The step for x^2. With `is_product` the call is x * x, on one tensor or on equal views.
void square_of(Site& site, bool is_product) {
  for (const Form& form : forms_of(site.tensor(0))) {
    const Part first{0, form}, second{is_product, form};
    const double scale = form.scale * form.scale;
    if (form.is_plain(kTanh)) site.give({kTanhSquared, form.argument, {}, scale}, {first, second});
    if (form.is_plain(kNorm) && form.argument)
      site.complete({"norm(x)^2", "square, summed"}, lazily(std::bind_front(times, scale), form.argument),
                    {first, second});
  }
  if (!site.completion) site.give({kSquare, site.input(0), identity_of(site.tensor(0))});
}

// One norm of all components has the right second derivatives where some are 0. Nested norms would not.
void add(Site& site) {
  if (site.number(2) != 1) return;
  const c10::ArrayRef<Form> firsts = forms_of(site.tensor(0)), seconds = forms_of(site.tensor(1));
  const auto first = std::ranges::find_if(firsts, is_squares), second = std::ranges::find_if(seconds, is_squares);
  if (first == firsts.end() || second == seconds.end() || !components_of(*first) || !components_of(*second)) return;
  const bool are_single = first->kind == kSquare && second->kind == kSquare;
  if (!are_single && site.tensor(0).sym_sizes() != site.tensor(1).sym_sizes()) return;  // it would copy much
  const auto joined = [are_single](const E& a, const E& b) {
    const std::vector both{a.tensor(), b.tensor()};
    return at::cat(are_single ? at::broadcast_tensors(both) : both, -1);
  };
  const auto hypotenuse = [a = std::sqrt(first->scale), b = std::sqrt(second->scale)](const E& x, const E& y) {
    return rule("hypot", {times(a, x), times(b, y)});
  };
  const Lazy components = lazily(joined, components_of(*first), components_of(*second));
  const Lazy root = are_single ? lazily(hypotenuse, first->argument, second->argument) : lazily(length_of, components);
  site.give({.kind = kSquares, .argument = root, .components = components}, {{0, *first}, {1, *second}});
}

// Moves the reduced dimensions into the last one, which holds the components.
E gathered(const Reduction& along, const E& components) {
  c10::DimVector from, to;
  for (const int64_t dim : along.dims)
    from.push_back(dim - 1), to.push_back(std::ssize(to) - std::ssize(along.dims) - 1);
  Tensor x = components.tensor().movedim(from, to).flatten(-std::ssize(from) - 1);
  for (auto dim = from.rbegin(); along.keepdim && dim != from.rend(); ++dim) x = x.unsqueeze(*dim);
  return chain(E(x), along.power_of_divisor(-0.5, components));
}

// The form of sum(x^2) or mean(x^2). Most never reach a sqrt, so to keep it cheap the closures share one Reduction.
Form sum_of_squares(Reduction given, const Lazy& x, const TensorIdentity& identity) {
  const auto along = std::make_shared<const Reduction>(std::move(given));
  const auto root = [along](const E& x) {
    return chain((*along)("norm", x, along->keepdim), along->power_of_divisor(-0.5, x));
  };
  const auto share = [along](const E& x) {
    return chain((*along)("normalize", x, true), along->power_of_divisor(0.5, x));
  };
  return {.kind = kSquares,
          .argument = lazily(root, x),
          .identity = identity,
          .components = lazily([along](const E& x) { return gathered(*along, E(x.tensor().unsqueeze(-1))); }, x),
          .total = std::make_shared<Total>(Total{lazily(share, x), along->kept_sizes, along->sizes})};
}

void sum(Site& site) {
  for (const Form& form : forms_of(site.tensor(0))) {
    if (!is_squares(form)) continue;
    if (form.kind == kSquare) {
      Form result = sum_of_squares(Reduction(site), form.argument, *form.identity);
      result.scale = form.scale;
      site.give(std::move(result), {{0, form}});
    } else if (form.components) {
      const Lazy components = lazily(std::bind_front(gathered, Reduction(site)), components_of(form));
      site.give({.kind = kSquares, .argument = lazily(length_of, components), .components = components}, {{0, form}});
    }
  }
}

Form root_of(const Form& squares) {
  const auto sum_again = [](const E& x) { return rule("square", {x}).tensor().sum(-1); };
  return {.kind = kNorm,
          .argument = squares.components ? lazily(sum_again, squares.components) : Lazy(),
          .identity = squares.identity,
          .scale = std::sqrt(squares.scale),
          .total = squares.total};
}

Form inverse_of(const Form& norm) {
  return {.kind = kInverseNorm, .identity = norm.identity, .scale = 1 / norm.scale, .total = norm.total};
}

void power(Site& site) {
  const std::optional<double> p = exponent_of(site);
  if (p == 2) return square_of(site, false);
  for (const Form& form : forms_of(site.tensor(0))) {
    if (p == -1 && form.is_plain(kNorm) && form.total) site.give(inverse_of(form), {{0, form}});
    if ((p != 0.5 && p != -0.5) || !is_squares(form)) continue;
    const auto value = [by = std::sqrt(form.scale), is_one = form.kind == kSquare, is_inverse = p < 0](const E& x) {
      const E root = times(by, is_one ? rule("abs", {x}) : x);
      return is_inverse ? rule("reciprocal", {root}) : root;
    };
    const Name name = form.kind == kSquare ? Name{"sqrt(x^2)", "abs"}
                                           : Name{"a root of a sum of squares", "norm or hypot, or torch.std"};
    if (site.complete(name, lazily(value, form.argument), {{0, form}}))
      site.give(p < 0 ? inverse_of(root_of(form)) : root_of(form), {{0, form}});
  }
}

void norm(Site& site) {
  if (site.arguments[1].isNone() || site.number(1) == 2)
    site.give(root_of(sum_of_squares(Reduction(site), site.input(0), identity_of(site.tensor(0)))));
}

void variance(Site& site) {
  const auto deviation = [along = Reduction(site),
                          correction = site.find("correction").toOptional<c10::Scalar>()](const E& x) {
    return at::std(x.tensor(), c10::IntArrayRef(along.dims), correction, along.keepdim);
  };
  const Lazy root = lazily(deviation, site.input(0));
  site.give({.kind = kSquares, .argument = root, .components = components_of({kSquare, root})});
}

void squared_error(Site& site) {
  const int64_t reduction = site.arguments[2].toInt();
  if (site.tensor(0).sym_sizes() != site.tensor(1).sym_sizes() || site.number(0) || site.number(1)) return;
  const Lazy error = lazily(std::minus<E>(), site.input(0), site.input(1));
  Reduction along(site);
  if (reduction == at::Reduction::Mean) along.divisor = site.tensor(0).sym_numel();
  site.give(reduction == at::Reduction::None ? Form{kSquare, error, new_identity()}
                                             : sum_of_squares(along, error, new_identity()));
}

void dot(Site& site) {
  if (same_value(site.tensor(0), site.tensor(1)))
    site.give(sum_of_squares(Reduction(site), site.input(0), identity_of(site.tensor(0))));
}

}  // namespace gradops::ops::stabilize::squares

void gradops::ops::stabilize::add_square_steps(Steps& steps) {
  using namespace squares;
  steps.add_source({"mul.Tensor"}, [](Site& site) {
    if (same_value(site.tensor(0), site.tensor(1))) square_of(site, true);
  });
  steps.add_source({GRADOPS_POWERS}, power);
  steps.add({"add.Tensor"}, add);
  steps.add({GRADOPS_SUMS}, sum);
  steps.add_source({"linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim"}, norm);
  steps.add_source({"mse_loss"}, squared_error);
  steps.add_source({"dot"}, dot);
  steps.add_source({"var.correction"}, variance);
}
