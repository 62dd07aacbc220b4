// 512-bit registers with one mask bit a lane: AVX-512 F, DQ, BW and VL.
#pragma once

#include <immintrin.h>

#include "vector.h"

namespace gradops::math::inline avx512 {

constexpr int kRegistersPerNumber = 2;
constexpr int kMostRegistersPerNumber = 4;  // two do not hide the FMA latency of double's long polynomials

template <class T> struct Register : VectorRegister<T, 64> {
  using typename VectorRegister<T, 64>::Raw;
  using Mask = std::conditional_t<sizeof(T) == 4, __mmask16, __mmask8>;
  static constexpr bool has_scale = true;
  // The unmasked intrinsics pass an undefined operand, of which GCC 12 warns; a full mask gives the same code.
  static constexpr Mask kAll = Mask(-1);

  GRADOPS_INLINE static Raw fma(Raw a, Raw b, Raw c) { GRADOPS_RETURN_PS_OR_PD(_mm512_fmadd, , a, b, c); }
  GRADOPS_INLINE static Raw sqrt(Raw x) { GRADOPS_RETURN_PS_OR_PD(_mm512_maskz_sqrt, , kAll, x); }
  GRADOPS_INLINE static Raw floor(Raw x) { return to_whole<_MM_FROUND_FLOOR>(x); }
  GRADOPS_INLINE static Raw round(Raw x) { return to_whole<_MM_FROUND_NINT>(x); }
  GRADOPS_INLINE static Raw min(Raw a, Raw b) { GRADOPS_RETURN_PS_OR_PD(_mm512_maskz_min, , kAll, a, b); }
  GRADOPS_INLINE static Raw max(Raw a, Raw b) { GRADOPS_RETURN_PS_OR_PD(_mm512_maskz_max, , kAll, a, b); }
  GRADOPS_INLINE static Raw scale(Raw x, Raw n) { GRADOPS_RETURN_PS_OR_PD(_mm512_maskz_scalef, , kAll, x, n); }
  GRADOPS_INLINE static Raw select(Mask m, Raw a, Raw b) { GRADOPS_RETURN_PS_OR_PD(_mm512_mask_blend, , m, b, a); }
  GRADOPS_INLINE static Mask less(Raw a, Raw b) { return compare<_CMP_LT_OQ>(a, b); }
  GRADOPS_INLINE static Mask less_equal(Raw a, Raw b) { return compare<_CMP_LE_OQ>(a, b); }
  GRADOPS_INLINE static Mask equal(Raw a, Raw b) { return compare<_CMP_EQ_OQ>(a, b); }
  GRADOPS_INLINE static Mask not_equal(Raw a, Raw b) { return compare<_CMP_NEQ_UQ>(a, b); }
  GRADOPS_INLINE static Mask sign_bit(Raw x) {
    return sizeof(T) == 4 ? _mm512_movepi32_mask((__m512i)x) : _mm512_movepi64_mask((__m512i)x);
  }
  // kClasses has the bits of vfpclass.
  template <int kClasses> GRADOPS_INLINE static Mask is_in(Raw x) {
    GRADOPS_RETURN_PS_OR_PD(_mm512_fpclass, _mask, x, kClasses);
  }
  GRADOPS_INLINE static Mask both(Mask a, Mask b) { return sizeof(T) == 4 ? _kand_mask16(a, b) : _kand_mask8(a, b); }
  GRADOPS_INLINE static Mask either(Mask a, Mask b) { return sizeof(T) == 4 ? _kor_mask16(a, b) : _kor_mask8(a, b); }
  GRADOPS_INLINE static Mask invert(Mask m) { return sizeof(T) == 4 ? _knot_mask16(m) : _knot_mask8(m); }
  GRADOPS_INLINE static bool any(Mask m) { return m != 0; }
  GRADOPS_INLINE static bool all(Mask m) { return m == kAll; }

 private:
  template <int kPredicate> GRADOPS_INLINE static Mask compare(Raw a, Raw b) {
    GRADOPS_RETURN_PS_OR_PD(_mm512_cmp, _mask, a, b, kPredicate);
  }
  template <int kDirection> GRADOPS_INLINE static Raw to_whole(Raw x) {
    GRADOPS_RETURN_PS_OR_PD(_mm512_maskz_roundscale, , kAll, x, kDirection);
  }
};

}  // namespace gradops::math::inline avx512
