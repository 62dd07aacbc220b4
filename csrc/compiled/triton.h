// nvcc turns this into PTX for each family of rules, which Triton's kernels then take as inline assembly.
#pragma once

#include <utility>

#include "../math/config.h"
// Inline assembly cannot define a function.
#undef GRADOPS_OUTLINE
#define GRADOPS_OUTLINE GRADOPS_INLINE

#include "step.h"

namespace gradops::compiled {

// Python finds a function by the mangled form of its name and template arguments.
template <class Family, int kIndex, int kMask, class T> __device__ T for_triton(T a, T b, T c, T d, T e, T f) {
  using V = math::Number<T, 1>;
  const V arguments[] = {a, b, c, d, e, f};
  static_assert(sizeof arguments / sizeof(V) == rules::kMostInputs + rules::kMostParameters);
  return step<RuleAt<Family, kIndex>, kMask>(arguments).uniform();
}

// nvcc emits a function only if something refers to it.
template <class Family, int kIndex, int kMask> __device__ void refer_to_kernel(void* volatile* sink) {
  using Rule = RuleAt<Family, kIndex>;
  if constexpr (rules::kHasKernel<Rule, rules::GradMask{kMask}> && !rules::kStandsAlone<Rule>) {
    *sink = reinterpret_cast<void*>(for_triton<Family, kIndex, kMask, float>);
    *sink = reinterpret_cast<void*>(for_triton<Family, kIndex, kMask, double>);
  }
}

template <class... Rules> __device__ void refer_to_family(rules::Family<Rules...>, void* volatile* sink) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (refer_to_kernel<rules::Family<Rules...>, kIndex / 4, (1 << kIndex % 4) / 2>(sink), ...);  // 0, 1, 2 and 4
  }(std::make_integer_sequence<int, 4 * sizeof...(Rules)>{});
}

}  // namespace gradops::compiled

#define GRADOPS_DEFINE_FAMILY(family) \
  __global__ void keep(void** sink) { gradops::compiled::refer_to_family(gradops::rules::family{}, sink); }
