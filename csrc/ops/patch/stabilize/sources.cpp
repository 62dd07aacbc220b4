// The functions with which formulas begin.
#include "ops/patch/stabilize/site.h"

namespace gradops::ops::stabilize::sources {

using enum Kind;

// For exp, sigmoid, tanh and ndtr, torch saves the output and not the input, so a rewrite must copy the input.
template <Kind kKind> void begin(Site& site) {
  constexpr bool copies = kKind == kExp || kKind == kSigmoid || kKind == kTanh || kKind == kNdtr;
  const bool has_twins = kKind == kExp || kKind == kSin;
  site.give({kKind, site.input(0, copies), has_twins ? std::optional(identity_of(site.tensor(0))) : std::nullopt});
}

void softmax(Site& site) {
  const Reduction along(site);
  site.give({kPositive, lazily([along](const E& x) { return along("log_softmax", x, true); }, site.input(0, true))});
}

void power_of_number(Site& site) {
  const std::optional<double> base = site.number(0);
  if (base > 0) site.give({kPositive, lazily([=](const E& x) { return x * std::log(*base); }, site.input(1))});
}

}  // namespace gradops::ops::stabilize::sources

void gradops::ops::stabilize::add_sources(Steps& steps) {
  using namespace sources;
  steps.add_source({"exp"}, begin<kExp>);
  steps.add_source({"sigmoid"}, begin<kSigmoid>);
  steps.add_source({"cosh"}, begin<kCosh>);
  steps.add_source({"tanh"}, begin<kTanh>);
  steps.add_source({"erf"}, begin<kErf>);
  steps.add_source({"erfc"}, begin<kErfc>);
  steps.add_source({"special_ndtr"}, begin<kNdtr>);
  steps.add_source({"cos"}, begin<kCos>);
  steps.add_source({"sin"}, begin<kSin>);
  steps.add_source({"_softmax"}, softmax);
  steps.add_source({"pow.Scalar"}, power_of_number);
}
