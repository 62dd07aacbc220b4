// 256-bit registers: AVX2 with FMA.
#pragma once

#include <immintrin.h>

#include "vector.h"

namespace gradops::math::inline avx2 {

constexpr int kRegistersPerNumber = 4;  // two do not hide the FMA latency of a polynomial
constexpr int kMostRegistersPerNumber = kRegistersPerNumber;

template <class T> struct Register : VectorRegister<T, 32> {
  using typename VectorRegister<T, 32>::Raw;
  using typename VectorRegister<T, 32>::Bits;
  using typename VectorRegister<T, 32>::Mask;

  GRADOPS_INLINE static Raw fma(Raw a, Raw b, Raw c) { GRADOPS_RETURN_PS_OR_PD(_mm256_fmadd, , a, b, c); }
  GRADOPS_INLINE static Raw sqrt(Raw x) { GRADOPS_RETURN_PS_OR_PD(_mm256_sqrt, , x); }
  GRADOPS_INLINE static Raw floor(Raw x) { GRADOPS_RETURN_PS_OR_PD(_mm256_round, , x, _MM_FROUND_FLOOR); }
  GRADOPS_INLINE static Raw round(Raw x) { GRADOPS_RETURN_PS_OR_PD(_mm256_round, , x, _MM_FROUND_NINT); }
  GRADOPS_INLINE static Raw min(Raw a, Raw b) { GRADOPS_RETURN_PS_OR_PD(_mm256_min, , a, b); }
  GRADOPS_INLINE static Raw max(Raw a, Raw b) { GRADOPS_RETURN_PS_OR_PD(_mm256_max, , a, b); }
  GRADOPS_INLINE static Raw select(Mask m, Raw a, Raw b) { GRADOPS_RETURN_PS_OR_PD(_mm256_blendv, , b, a, (Raw)m); }
  // GCC would take a blend, which competes with the multiplications.
  GRADOPS_INLINE static Raw zero_where(Mask m, Raw b) { GRADOPS_RETURN_PS_OR_PD(_mm256_andnot, , (Raw)m, b); }
  GRADOPS_INLINE static bool any(Mask m) { return _mm256_movemask_ps((__m256)m) != 0; }
  GRADOPS_INLINE static bool all(Mask m) { return _mm256_movemask_ps((__m256)m) == 0xff; }

  // Whether the upper 32 bits of all lanes are under those of `end`.
  template <int K> GRADOPS_INLINE static bool all_under(const Bits (&bits)[K], Bits end) {
    __m256i largest = (__m256i)bits[0];
#pragma GCC unroll 4
    for (int k = 1; k < K; ++k) largest = _mm256_max_epu32(largest, (__m256i)bits[k]);
    const __m256i reaches = _mm256_cmpeq_epi32(_mm256_max_epu32(largest, (__m256i)end), largest);
    return (sizeof(T) == 4 ? _mm256_movemask_ps((__m256)reaches) : _mm256_movemask_pd((__m256d)reaches)) == 0;
  }
};

}  // namespace gradops::math::inline avx2
