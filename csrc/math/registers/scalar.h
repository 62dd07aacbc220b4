// One number a register: a CUDA thread, or plain host code.
#pragma once

#include <math.h>
#include <string.h>

#include "../config.h"
#include "../format.h"

namespace gradops::math::inline scalar {

constexpr int kRegistersPerNumber = 1;

template <class T> struct Register {
  using Raw = T;
  using Bits = typename Format<T>::Word;
  using Mask = bool;
  static constexpr bool has_fast_fma = true, has_scale = false;

  GRADOPS_INLINE static Bits to_bits(T x) { return reinterpret<Bits>(x); }
  GRADOPS_INLINE static T from_bits(Bits x) { return reinterpret<T>(x); }
  GRADOPS_INLINE static T load(const T* from) { return *from; }
  GRADOPS_INLINE static void store(T* to, T x) { *to = x; }
  GRADOPS_INLINE static T first(T x) { return x; }
  GRADOPS_INLINE static T splat(T x) { return x; }
  GRADOPS_INLINE static T fma(T a, T b, T c) { return ::fma(a, b, c); }
  GRADOPS_INLINE static T sqrt(T x) { return ::sqrt(x); }
  // A GPU estimates these to 2 ulp of a float in one instruction, for a normal x and a normal result.
  GRADOPS_INLINE static T estimate_reciprocal(T x) {
#ifdef __CUDA_ARCH__
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return 1 / x;
#endif
  }
  GRADOPS_INLINE static T estimate_exp2(T x) {
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return ::exp2f(x);
#endif
  }
  GRADOPS_INLINE static T floor(T x) { return ::floor(x); }
  GRADOPS_INLINE static T round(T x) { return ::rint(x); }
  GRADOPS_INLINE static T min(T a, T b) { return a < b ? a : b; }
  GRADOPS_INLINE static T max(T a, T b) { return a > b ? a : b; }
  GRADOPS_INLINE static bool less(T a, T b) { return a < b; }
  GRADOPS_INLINE static bool less_equal(T a, T b) { return a <= b; }
  GRADOPS_INLINE static bool equal(T a, T b) { return a == b; }
  GRADOPS_INLINE static bool not_equal(T a, T b) { return a != b; }
  GRADOPS_INLINE static bool sign_bit(T x) { return to_bits(x) >> (Format<T>::width - 1); }
  GRADOPS_INLINE static bool both(bool a, bool b) { return a && b; }
  GRADOPS_INLINE static bool either(bool a, bool b) { return a || b; }
  GRADOPS_INLINE static bool invert(bool m) { return !m; }
  GRADOPS_INLINE static bool any(bool m) { return m; }
  GRADOPS_INLINE static bool all(bool m) { return m; }
  GRADOPS_INLINE static T select(bool m, T a, T b) { return m ? a : b; }

 private:
  template <class To, class From> GRADOPS_INLINE static To reinterpret(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
  }
};

}  // namespace gradops::math::inline scalar
