// The probes of the family GRADOPS_FAMILY, which is in the header GRADOPS_RULES. Both compilers get this file.
#include "probes.h"

#include "compiled/step.h"
#include GRADOPS_RULES

#ifdef __CUDACC__
#define GRADOPS_PROBE __global__
#else
#define GRADOPS_PROBE
#endif

namespace gradops::ptx_check {

using Family = rules::GRADOPS_FAMILY;

// The template arguments are plain numbers, so that translate.py can read them in the mangled name.
template <int kRule, int kMaskNumber, int kPrecision>
GRADOPS_PROBE void probe(const void* inputs, const double* parameters, void* outputs) {
  using Rule = compiled::RuleAt<Family, kRule>;
  constexpr rules::GradMask kMask{kMaskNumber};
  if constexpr (kPrecision == kernels::kInteger) {
    const auto* in = static_cast<const int64_t*>(inputs);
    *static_cast<int64_t*>(outputs) = Rule::integer(in[0], in[1]);
  } else {
    using V = kernels::pointwise::NumberFor<kernels::Precision{kPrecision}>;
    using T = typename V::Element;
    const V numbers[] = {rules::parameter<Rule, V>(parameters, 0), rules::parameter<Rule, V>(parameters, 1)};
    V in[rules::kInputs<Rule, kMask>], out[rules::kOutputs<kMask>];
    for (int k = 0; k < rules::kInputs<Rule, kMask>; ++k) in[k] = V::load(static_cast<const T*>(inputs) + k);
    rules::evaluate<Rule, kMask>(in, numbers, out);
    for (int k = 0; k < rules::kOutputs<kMask>; ++k) out[k].store(static_cast<T*>(outputs) + k);
  }
}

template <class Rule, class... Rules> constexpr int place_of(rules::Family<Rules...>) {
  constexpr bool is_it[] = {std::is_same_v<Rule, Rules>...};
  int place = 0;
  while (!is_it[place]) ++place;
  return place;
}

template <class Rule, rules::GradMask kMask, kernels::Precision kPrecision>
constexpr Probe kProbe{.run = probe<place_of<Rule>(Family{}), kMask, kPrecision>,
                       .info = &Rule::info,
                       .rule = place_of<Rule>(Family{}),
                       .grad_mask = kMask,
                       .precision = kPrecision,
                       .input_count = rules::kInputs<Rule, kMask>,
                       .output_count = rules::kOutputs<kMask>,
                       .stands_alone = rules::kStandsAlone<Rule>};

struct Maker {
  using Kernel = const Probe*;
  template <class Rule, rules::GradMask kMask, kernels::Precision kPrecision> static constexpr Kernel make() {
    return &kProbe<Rule, kMask, kPrecision>;
  }
};

// The back ends fill their tables in this way too, so each of their kernels has a probe. Under nvcc it serves only to
// refer to the probes.
std::vector<Probe> cpu_probes() {
  const auto table = kernels::pointwise::kernels_of_family<Maker>(Family{});
  std::vector<Probe> probes;
  for (int rule = 0; rule < Family::size; ++rule) {
    for (const Probe* found : table[rule].all) {
      if (found) probes.push_back(*found);
    }
  }
  return probes;
}

}  // namespace gradops::ptx_check
