// What Inductor's C++ loops call. Inductor defines these macros for the instruction set that it has picked.
#pragma once

#if defined(CPU_CAPABILITY_AVX512)
#define GRADOPS_TARGET_avx512
#elif defined(CPU_CAPABILITY_AVX2)
#define GRADOPS_TARGET_avx2
#endif

#include <string.h>

#include "step.h"

namespace gradops::compiled {

// A scalar fills a register. It so meets the same instructions as a vector, and the compiler has half as much to do.
template <class Family, int kIndex, int kMask, class T, class... Scalars>
GRADOPS_INLINE T on_scalars(Scalars... scalars) {
  using V = math::Number<T, 1>;
  const V arguments[] = {V(static_cast<T>(scalars))...};
  return step<RuleAt<Family, kIndex>, kMask>(arguments).uniform();
}

// A Vector is one of at::vec. The compiler keeps the arrays in registers. In a long loop it would not inline a Vector's
// own load and store, and each call of those spills all registers.
template <class Family, int kIndex, int kMask, class T, class Vector, class... Rest>
GRADOPS_INLINE Vector on_vectors(const Vector& first, const Rest&... rest) {
  constexpr int count = 1 + sizeof...(rest), lanes = Vector::size(), registers = lanes / math::Number<T, 1>::lanes;
  using V = math::Number<T, (registers < math::kRegistersPerNumber ? registers : math::kRegistersPerNumber)>;
  static_assert(lanes % V::lanes == 0 && ((sizeof rest == sizeof first) && ... && (sizeof first == lanes * sizeof(T))));
  alignas(64) T given[count][lanes], result[lanes];
  int stored = 0;
  memcpy(given[stored++], &first, sizeof first);
  (memcpy(given[stored++], &rest, sizeof rest), ...);
  for (int lane = 0; lane < lanes; lane += V::lanes) {
    V arguments[count];
    for (int k = 0; k < count; ++k) arguments[k] = V::load(given[k] + lane);
    step<RuleAt<Family, kIndex>, kMask>(arguments).store(result + lane);
  }
  Vector vector = first;
  memcpy(static_cast<void*>(&vector), result, sizeof vector);
  return vector;
}

}  // namespace gradops::compiled
