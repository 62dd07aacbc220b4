// 128-bit registers on aarch64: NEON, which every such CPU has. It is the portable target there.
#pragma once

#include <arm_neon.h>

#include "vector.h"

namespace gradops::math::inline portable {

constexpr int kRegistersPerNumber = 4;  // a core has up to four multipliers, each with a latency of four cycles
constexpr int kMostRegistersPerNumber = kRegistersPerNumber;

// Calls the float or the double form of an intrinsic.
#define GRADOPS_RETURN_F32_OR_F64(intrinsic, ...) \
  if constexpr (sizeof(T) == 4) {                 \
    return intrinsic##_f32(__VA_ARGS__);          \
  } else {                                        \
    return intrinsic##_f64(__VA_ARGS__);          \
  }

template <class T> struct Register : VectorRegister<T, 16> {
  using typename VectorRegister<T, 16>::Raw;
  using typename VectorRegister<T, 16>::Bits;
  using typename VectorRegister<T, 16>::Mask;

  GRADOPS_INLINE static Raw fma(Raw a, Raw b, Raw c) { GRADOPS_RETURN_F32_OR_F64(vfmaq, c, a, b); }
  GRADOPS_INLINE static Raw sqrt(Raw x) { GRADOPS_RETURN_F32_OR_F64(vsqrtq, x); }
  GRADOPS_INLINE static Raw floor(Raw x) { GRADOPS_RETURN_F32_OR_F64(vrndmq, x); }
  GRADOPS_INLINE static Raw round(Raw x) { GRADOPS_RETURN_F32_OR_F64(vrndnq, x); }
  GRADOPS_INLINE static Raw select(Mask m, Raw a, Raw b) { GRADOPS_RETURN_F32_OR_F64(vbslq, (Bits)m, a, b); }
  // NEON's own min and max are symmetric in NaN, but the formulas rely on getting b if either is NaN.
  GRADOPS_INLINE static Raw min(Raw a, Raw b) { return select((Mask)(a < b), a, b); }
  GRADOPS_INLINE static Raw max(Raw a, Raw b) { return select((Mask)(a > b), a, b); }
  GRADOPS_INLINE static bool any(Mask m) { return vmaxvq_u32((uint32x4_t)m) != 0; }
  GRADOPS_INLINE static bool all(Mask m) { return vminvq_u32((uint32x4_t)m) != 0; }
};

#undef GRADOPS_RETURN_F32_OR_F64

}  // namespace gradops::math::inline portable
