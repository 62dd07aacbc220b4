// Steps for arithmetic between a tensor and a number, and the rewrites of 1 - f(x) that it can complete.
#include <ATen/ops/ones_like.h>

#include "ops/patch/stabilize/affine.h"

namespace gradops::ops::stabilize {
namespace affine {

using enum Kind;

// 1 - f(x), for each f where that can be computed without cancellation.
struct Complement {
  Kind of, kind;  // the kinds of f(x) and of 1 - f(x)
  Name name;
  E (*value)(const E& x);
  double sign_of_argument = 1;
};

E sech_squared(const E& x) {
  return E::apply(pointwise::rule_named("tanh"), rules::kBackwardX, {E(at::ones_like(x.tensor())), x});
}

const Complement kComplements[] = {
    {kSigmoid, kSigmoid, {"1 - sigmoid(x)", "sigmoid(-x)"}, [](const E& x) { return rule("sigmoid", {-x}); }, -1},
    {kNdtr, kNdtr, {"1 - ndtr(x)", "ndtr(-x)"}, [](const E& x) { return rule("ndtr", {-x}); }, -1},
    {kErf, kErfc, {"1 - erf(x)", "erfc"}, [](const E& x) { return rule("erfc", {x}); }},
    {kExp, kOneMinusExp, {"exp(x) - 1", "expm1"}, [](const E& x) { return -rule("expm1", {x}); }},
    {kTanhSquared, kSechSquared, {"1 - tanh(x)^2", "tanh_backward(1, x)"}, sech_squared},
    {kCos,
     kVersine,
     {"1 - cos(x)", "sin(x / 2), squared and doubled"},
     [](const E& x) { return 2 * rule("square", {rule("sin", {x * 0.5})}); }},
};

const Complement* complement_in(const Form& form) {
  const auto found = std::ranges::find(kComplements, form.kind, &Complement::of);
  return found != std::end(kComplements) && form.offset == -form.scale ? found : nullptr;
}

// The step for a call that computes factor x + addend, where x is argument k.
void apply(Site& site, size_t k, double factor, double addend) {
  const Tensor& x = site.tensor(k);
  if (!x.is_floating_point() || factor == 0 || !std::isfinite(factor) || !std::isfinite(addend)) return;
  for (const Form& form : forms_of(x)) {
    const std::optional<Form> next = shifted(form, factor, addend);
    if (!next) continue;
    if (const Complement* complement = addend != 0 ? complement_in(*next) : nullptr) {
      const auto value = [complement, by = next->offset](const E& x) { return times(by, complement->value(x)); };
      if (site.complete(complement->name, lazily(value, form.argument), {{k, form}}))
        site.give(settled(*next), {{k, form}});
    } else if (const Form result = settled(*next); result.offset == 0 || result.is_positive()) {
      site.give(result, {{k, form}});
    }
  }
  if (addend == 0) {
    if (factor != -1 && !forms_of(x).empty()) return;  // no rewrite needs to recognise this multiple again
    site.multiple = identity_of(x);
    site.multiple->factor = site.multiple->factor.value_or(1) * factor;
  } else if (addend == 1 && std::abs(factor) == 1 && !site.completion) {
    site.give({kOnePlus, factor == 1 ? site.input(k, true) : lazy_rule("neg", site.input(k))});
  }
}

// x + sign alpha y, where one of them is a number.
template <int kSign, size_t kFirst> void add(Site& site) {
  const std::optional<double> alpha = site.number(2), first = site.number(kFirst), second = site.number(1 - kFirst);
  if (!alpha || first.has_value() == second.has_value() || !site.arguments[second ? kFirst : 1 - kFirst].isTensor())
    return;
  second ? apply(site, kFirst, 1, kSign * *alpha * *second) : apply(site, 1 - kFirst, kSign * *alpha, *first);
}

void multiply(Site& site) {
  const std::optional<double> first = site.number(0), second = site.number(1);
  if (first.has_value() != second.has_value() && site.arguments[first ? 1 : 0].isTensor())
    apply(site, first ? 1 : 0, first ? *first : *second, 0);
}

void divide(Site& site) {
  const std::optional<double> divisor = site.number(1);
  if (divisor && site.find("rounding_mode").isNone() && !site.number(0)) apply(site, 0, 1 / *divisor, 0);
}

}  // namespace affine

// Merges a second addend into the offset only if both are positive, so that rounding cannot swallow an epsilon.
std::optional<Form> shifted(const Form& form, double factor, double addend) {
  using enum Kind;
  const bool takes_any = form.kind != kCosine && form.kind < kLeftVectors;
  if (!takes_any || (addend != 0 && form.offset != 0 && !(form.is_positive() && factor > 0 && addend > 0))) return {};
  Form next = form;
  next.scale *= factor, next.offset = form.offset * factor + addend;
  return std::isnormal(next.scale) && std::isfinite(next.offset) ? std::optional(std::move(next)) : std::nullopt;
}

Form settled(const Form& form) {
  if (const affine::Complement* complement = affine::complement_in(form)) {
    const Lazy argument = complement->sign_of_argument < 0 ? lazy_rule("neg", form.argument) : form.argument;
    return {complement->kind, argument, {}, form.offset};
  }
  if (form.kind != Kind::kErf || form.offset != form.scale) return form;
  return {Kind::kNdtr, lazily([](const E& x) { return x * std::sqrt(2); }, form.argument), {}, 2 * form.scale};
}

void add_affine_steps(Steps& steps) {
  steps.add_source({"add.Tensor", "add.Scalar"}, affine::add<1, 0>);
  steps.add_source({"sub.Tensor", "sub.Scalar"}, affine::add<-1, 0>);
  steps.add_source({"rsub.Tensor", "rsub.Scalar"}, affine::add<-1, 1>);
  steps.add_source({"mul.Tensor", "mul.Scalar"}, affine::multiply);
  steps.add_source({"div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode"}, affine::divide);
  steps.add_source({"neg"}, [](Site& site) { affine::apply(site, 0, -1, 0); });
}

}  // namespace gradops::ops::stabilize
