// Quotients whose numerator and denominator overflow or vanish together.
#include "ops/patch/stabilize/site.h"

namespace gradops::ops::stabilize::quotients {

using enum Kind;

// a (1 + e^x)
bool is_logistic(const Form& form) { return form.kind == kExp && form.offset == form.scale; }

// The result is scale sigmoid(x).
bool complete_sigmoid(Site& site, const char* formula, const Lazy& x, double scale, Parts parts) {
  if (!site.complete({formula, "sigmoid"}, lazily(std::bind_front(times, scale), lazy_rule("sigmoid", x)), parts))
    return false;
  site.give({kSigmoid, x, {}, scale}, parts);
  return true;
}

void reciprocal(Site& site) {
  for (const Form& form : forms_of(site.tensor(0))) {
    if (is_logistic(form) && exponent_of(site) == -1)
      complete_sigmoid(site, "1 / (1 + exp(-x))", lazy_rule("neg", form.argument), 1 / form.scale, {{0, form}});
  }
}

// The argument at k is a norm or its inverse, and the other one may be its vector.
void normalise(Site& site, size_t k, const Form& form, double scale) {
  if (!is_aligned(form, site.tensor(k)) || site.number(1 - k)) return;
  if (identity_of(site.tensor(1 - k)) != form.identity) return;
  site.complete({"x / norm(x)", "normalize"}, lazily(std::bind_front(times, scale), form.total->share), {{k, form}});
}

void multiply(Site& site) {
  for (const size_t k : {0, 1}) {
    for (const Form& form : forms_of(site.tensor(k))) {
      if (form.kind == kInverseNorm) normalise(site, k, form, form.scale);
    }
  }
}

void divide_exponentials(Site& site, const Form& top, const Form& bottom) {
  const Parts parts{{0, top}, {1, bottom}};
  const double scale = top.scale / bottom.scale;
  if (is_logistic(bottom)) {
    complete_sigmoid(site, "exp(x) / (1 + exp(x))", top.argument, scale, parts);
  } else if (bottom.kind == kPositive && is_aligned(bottom, site.tensor(1))) {
    if (!site.complete({"exp(x) / sum(exp(x))", "softmax"}, lazily(std::bind_front(times, scale), bottom.total->share),
                       parts))
      return;
    const auto log = [shape = bottom.total->sizes](const E& x, const E& total) {
      return x - E(total.tensor().reshape_symint(shape));
    };
    site.give({kPositive, lazily(log, top.argument, bottom.argument), {}, scale}, parts);
  }
}

// Far from 0, sin(x) / x is more accurate than sinc, whose argument x / pi is rounded.
void divide_sine(Site& site, const Form& sine) {
  if (identity_of(site.tensor(1)) != sine.identity) return;
  const auto value = [by = sine.scale](const E& x) {
    return times(by, select(E(x.tensor().detach().abs()) < 1, rule("sinc", {x * (1 / M_PI)}), rule("sin", {x}) / x));
  };
  site.complete({"sin(x) / x", "sinc(x / pi)"}, lazily(value, sine.argument), {{0, sine}});
}

void divide(Site& site) {
  if (!site.find("rounding_mode").isNone() || site.number(1)) return;
  const c10::ArrayRef<Form> tops = forms_of(site.tensor(0));
  for (const Form& top : tops) {
    if (top.is_plain(kSin)) divide_sine(site, top);
  }
  for (const Form& bottom : forms_of(site.tensor(1))) {
    for (const Form& top : tops) {
      if (top.is_plain(kExp) && top.identity == bottom.identity) divide_exponentials(site, top, bottom);
    }
    if (bottom.kind == kNorm) normalise(site, 1, bottom, 1 / bottom.scale);
    if (!is_logistic(bottom) || site.completion) continue;
    const Lazy x = lazy_rule("neg", bottom.argument);
    if (const std::optional<double> top = site.number(0)) {
      if (top != 0) complete_sigmoid(site, "1 / (1 + exp(-x))", x, *top / bottom.scale, {{1, bottom}});
    } else if (tops.empty() || !tops[0].is_positive()) {  // a positive top may overflow too: leave it to a later log
      const auto value = [by = 1 / bottom.scale](const E& y, const E& x) {
        return y * times(by, rule("sigmoid", {x}));
      };
      site.complete({"y / (1 + exp(-x))", "sigmoid"}, lazily(value, site.input(0), x), {{1, bottom}});
    }
  }
}

}  // namespace gradops::ops::stabilize::quotients

void gradops::ops::stabilize::add_quotient_steps(Steps& steps) {
  steps.add({"reciprocal", "pow.Tensor_Scalar"}, quotients::reciprocal);
  steps.add({"mul.Tensor"}, quotients::multiply);
  steps.add({"div.Tensor", "div.Tensor_mode"}, quotients::divide);
}
