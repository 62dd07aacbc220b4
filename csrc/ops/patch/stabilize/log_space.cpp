// Positive results whose logarithms are known, and the logarithms that complete them.
#include "ops/patch/stabilize/affine.h"

namespace gradops::ops::stabilize::log_space {

using enum Kind;

// log f(x), for the f of each kind.
struct Logarithm {
  Kind kind;
  Name name;
  E (*value)(const E& x);
};

E itself(const E& x) { return x; }

E log_of_erfc(const E& x) {
  const E through_ndtr = rule("log_ndtr", {x * -std::sqrt(2)}) + std::log(2);
  return select(x < 0.5, rule("log1p", {-rule("erf", {x})}), through_ndtr);
}

// NaN for a negative determinant.
E log_of_determinant(const E& a) {
  const Tensors results = call_public("gradops::slogdet", {a.tensor()});
  return E(results[1]) + E(results[0].log());
}

const Logarithm kLogarithms[] = {
    {kExp, {"log(exp(x))", "logaddexp"}, itself},
    {kPositive, {"a logarithm of sums and products of exponentials", "logsumexp, logaddexp or log_softmax"}, itself},
    {kSizeOfDeterminant, {"log(abs(det(a)))", "linalg.slogdet"}, itself},
    {kSigmoid, {"log(sigmoid(x))", "log_sigmoid"}, [](const E& x) { return rule("log_sigmoid", {x}); }},
    {kCosh, {"log(cosh(x))", "log_cosh"}, [](const E& x) { return rule("log_cosh", {x}); }},
    {kSechSquared, {"log(1 - tanh(x)^2)", "log_cosh, times -2"}, [](const E& x) { return rule("log_cosh", {x}) * -2; }},
    {kNdtr, {"log(ndtr(x))", "log_ndtr"}, [](const E& x) { return rule("log_ndtr", {x}); }},
    {kErfc, {"log(1 - erf(x))", "log_ndtr"}, log_of_erfc},
    {kVersine,
     {"log(1 - cos(x))", "sin(x / 2), and twice the log of its size"},
     [](const E& x) { return rule("log", {rule("abs", {rule("sin", {x * 0.5})})}) * 2 + std::log(2); }},
    {kOneMinusExp, {"log(1 - exp(x))", "log1mexp"}, [](const E& x) { return rule("log1mexp", {x}); }},
    {kOnePlus, {"log(1 + x)", "log1p"}, [](const E& x) { return rule("log1p", {x}); }},
    {kDeterminant, {"log(det(a))", "linalg.slogdet"}, log_of_determinant},
};

const Logarithm& logarithm_of(Kind kind) { return *std::ranges::find(kLogarithms, kind, &Logarithm::kind); }

// For a form whose scale is positive and whose offset is not negative.
Lazy log_of(const Form& form) {
  return lazily(
      [value = logarithm_of(form.kind).value, scale = form.scale, offset = form.offset](const E& x) {
        if (offset == scale) return rule("softplus", {value(x), 1}) + std::log(scale);
        const E scaled = value(x) + std::log(scale);
        return offset == 0 ? scaled : rule("logaddexp", {scaled, std::log(offset)});
      },
      form.argument);
}

std::optional<std::pair<Name, Lazy>> stable_log(const Form& form) {
  if (form.is_plain(kOneMinusExp) && form.scale < 0) {
    const auto value = [by = -form.scale](const E& x) { return x + rule("log1mexp", {-x}) + std::log(by); };
    return {{{"log(exp(x) - 1)", "log1mexp(-x), plus x"}, lazily(value, form.argument)}};
  }
  if (!form.is_positive() && !(form.kind <= kDeterminant && form.scale > 0 && form.offset == 0)) return {};
  const bool is_softplus = form.kind == kExp && form.offset == form.scale;
  return {{is_softplus ? Name{"log(1 + exp(x))", "softplus"} : logarithm_of(form.kind).name, log_of(form)}};
}

// The logarithm to the base e, 2 or 10, or with kBase = 1 log1p.
template <int kBase> void logarithm(Site& site) {
  const double factor = kBase > 1 ? 1 / std::log(kBase) : 1;
  for (const Form& form : forms_of(site.tensor(0))) {
    const std::optional<Form> whole = kBase == 1 ? shifted(form, 1, 1) : form;
    if (!whole || (kBase == 1 && form.kind == kErf && form.scale > 0)) continue;  // log1p is better near 0 there
    const auto found = stable_log(kBase == 1 ? settled(*whole) : *whole);
    if (!found || !site.complete(found->first, lazily(std::bind_front(times, factor), found->second), {{0, form}}))
      continue;
    return site.give({kStableLog, {}, identity_of(site.tensor(0))});
  }
  if (kBase != 1) site.give({kLog, site.input(0), identity_of(site.tensor(0)), factor});
}

// x log(x), where x may also be a multiple of the logarithm's argument.
void times_logarithm(Site& site) {
  for (const size_t k : {0, 1}) {
    for (const Form& form : forms_of(site.tensor(k))) {
      const bool is_log = form.is_plain(kLog) || form.is_plain(kStableLog);
      if (!is_log || site.number(1 - k) || !form.identity->is_multiple_of(identity_of(site.tensor(1 - k)))) continue;
      const Name name{"x * log(x)", "xlogy"};
      if (form.kind == kStableLog) {
        const auto value = [](const E& x, const E& log) { return x * select(x == 0, 0, log); };
        site.complete(name, lazily(value, site.input(1 - k), site.input(k)), {});
      } else {
        const auto value = [by = form.scale](const E& x, const E& y) { return times(by, rule("xlogy", {x, y})); };
        site.complete(name, lazily(value, site.input(1 - k), form.argument), {{k, form}});
      }
    }
  }
}

const Form* positive_form(const Site& site, size_t k) {
  const c10::ArrayRef<Form> forms = forms_of(site.tensor(k));
  const auto found = std::ranges::find_if(forms, &Form::is_positive);
  return found == forms.end() ? nullptr : &*found;
}

void combine(Site& site, E (*of_logs)(const E&, const E&)) {
  const Form *first = positive_form(site, 0), *second = positive_form(site, 1);
  if (site.completion) return;
  if (first && second)
    site.give({kPositive, lazily(of_logs, log_of(*first), log_of(*second))}, {{0, *first}, {1, *second}});
}

void add(Site& site) {
  if (site.number(2) == 1) combine(site, [](const E& a, const E& b) { return rule("logaddexp", {a, b}); });
}

void divide(Site& site) {
  if (!site.find("rounding_mode").isNone()) return;
  combine(site, [](const E& a, const E& b) { return a - b; });
  const Form* divisor = positive_form(site, 1);
  if (const std::optional<double> top = divisor ? site.number(0) : std::nullopt; top > 0)
    site.give({kPositive, lazy_rule("neg", log_of(*divisor)), {}, *top}, {{1, *divisor}});
}

void power(Site& site) {
  const Form* form = positive_form(site, 0);
  if (const std::optional<double> p = form ? exponent_of(site) : std::nullopt; p && p != 0)
    site.give({kPositive, lazily(std::bind_front(times, *p), log_of(*form))}, {{0, *form}});
}

void sum(Site& site) {
  const Form* form = positive_form(site, 0);
  if (!form) return;
  const Reduction along(site);
  const auto log_of_sum = [along](const E& x) {
    return along("logsumexp", x, along.keepdim) - along.log_of_divisor(x);
  };
  Form result{kPositive, lazily(log_of_sum, log_of(*form))};
  if (form->is_plain(kExp)) {
    // This softmax saves its input, so that a model may overwrite the quotient.
    const auto share = [along](const E& x) {
      return chain(along("softmax_of_halves", x, true), along.power_of_divisor(1, x));
    };
    result.argument = lazily(log_of_sum, form->argument), result.scale = form->scale, result.identity = form->identity;
    result.total = std::make_shared<Total>(Total{lazily(share, form->argument), along.kept_sizes, along.sizes});
  }
  site.give(std::move(result), {{0, *form}});
}

// Keeps argument `kept` where the mask is true. Elsewhere `other` is a number >= 0 (default 0) or a positive form.
void masked(Site& site, size_t mask, size_t kept, std::optional<size_t> other, bool is_inverted = false) {
  const Form* form = positive_form(site, kept);
  if (!form || site.tensor(mask).scalar_type() != at::kBool) return;
  const Lazy holds = site.input(mask);
  const auto choose = [=](const E& m, const E& a, const E& b) {
    return is_inverted ? select(m, b, a) : select(m, a, b);
  };
  if (const std::optional<double> number = other ? site.number(*other) : 0; number >= 0) {
    const auto log = [=](const E& m, const E& a) { return choose(m, a, std::log(*number)); };
    site.give({kPositive, lazily(log, holds, log_of(*form))}, {{kept, *form}});
  } else if (const Form* rest = site.arguments[*other].isTensor() ? positive_form(site, *other) : nullptr) {
    site.give({kPositive, lazily(choose, holds, log_of(*form), log_of(*rest))}, {{kept, *form}, {*other, *rest}});
  }
}

void running_sum(Site& site) {
  const Form* form = positive_form(site, 0);
  if (!form) return;
  site.give({kPositive,
             lazily([along = Reduction(site)](const E& x) { return along("logcumsumexp", x, true); }, log_of(*form))},
            {{0, *form}});
}

void size_of_determinant(Site& site) {
  for (const Form& form : forms_of(site.tensor(0))) {
    if (!form.is_plain(kDeterminant)) continue;
    const auto value = [](const E& a) { return call_public("gradops::slogdet", {a.tensor()})[1]; };
    site.give({kSizeOfDeterminant, lazily(value, form.argument), {}, std::abs(form.scale)}, {{0, form}});
  }
}

void determinant(Site& site) {
  if (site.tensor(0).element_size() > 2) site.give({kDeterminant, site.input(0)});
}

// Clamps an infinite logit, as from a mask, so that its loss is still 100, where torch's BCE clamps.
void cross_entropy(Site& site) {
  for (const Form& form : forms_of(site.tensor(0))) {
    if (!form.is_plain(kSigmoid) || form.scale != 1 || site.tensor(1).dtype() != site.tensor(0).dtype()) continue;
    const Lazy target = site.input(1), weight = site.arguments[2].isTensor() ? site.input(2) : Lazy();
    const char* reduction = std::array{"none", "mean", "sum"}.at(site.arguments[3].toInt());
    const auto value = [logits = form.argument, target, weight, reduction](const Evaluation& at) {
      return call_public("gradops::binary_cross_entropy_with_logits",
                         {logits(at).tensor().nan_to_num(math::kNan, 100, -100),
                          target(at).tensor(),
                          weight ? IValue(weight(at).tensor()) : IValue(),
                          {},
                          {},
                          reduction,
                          {}})[0];
    };
    site.complete({"binary_cross_entropy(sigmoid(x), t)", "binary_cross_entropy_with_logits"}, value, {{0, form}});
  }
}

}  // namespace gradops::ops::stabilize::log_space

void gradops::ops::stabilize::add_log_space_steps(Steps& steps) {
  using namespace log_space;
  steps.add_source({"log"}, logarithm<0>);
  steps.add({"log1p"}, logarithm<1>);
  steps.add_source({"log2"}, logarithm<2>);
  steps.add_source({"log10"}, logarithm<10>);
  steps.add({"mul.Tensor"}, times_logarithm);
  steps.add({"mul.Tensor"}, [](Site& site) { combine(site, [](const E& a, const E& b) { return a + b; }); });
  steps.add({"add.Tensor"}, add);
  steps.add({"div.Tensor", "div.Tensor_mode"}, divide);
  steps.add({GRADOPS_POWERS}, power);
  steps.add({GRADOPS_SUMS}, sum);
  steps.add({"mul.Tensor"}, [](Site& site) { masked(site, 0, 1, {}), masked(site, 1, 0, {}); });
  steps.add({"masked_fill.Scalar"}, [](Site& site) { masked(site, 1, 0, 2, /*is_inverted=*/true); });
  steps.add({"where.self"}, [](Site& site) { masked(site, 0, 1, 2); });
  steps.add({"cumsum"}, running_sum);
  steps.add_source({"_linalg_det"}, determinant);
  steps.add({"abs"}, size_of_determinant);
  steps.add({"binary_cross_entropy"}, cross_entropy);
}
