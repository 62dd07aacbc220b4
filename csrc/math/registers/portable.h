// 128-bit registers with no intrinsics: SSE2 on any x86-64 CPU.
#pragma once

#include <math.h>

#include "vector.h"

namespace gradops::math::inline portable {

constexpr int kRegistersPerNumber = 1;
constexpr int kMostRegistersPerNumber = kRegistersPerNumber;

template <class T> struct Register : VectorRegister<T, 16> {
  using typename VectorRegister<T, 16>::Raw;
  using typename VectorRegister<T, 16>::Bits;
  using typename VectorRegister<T, 16>::Mask;
#ifndef __FP_FAST_FMA
  static constexpr bool has_fast_fma = false;
#endif

  GRADOPS_INLINE static Raw fma(Raw a, Raw b, Raw c) {
    if constexpr (Register::has_fast_fma) {
      return library_fma(a, b, c);
    } else {
      return emulated_fma(a, b, c);
    }
  }
  GRADOPS_INLINE static Raw sqrt(Raw x) {
    for (int i = 0; i < kLanes; ++i) x[i] = ::sqrt(x[i]);
    return x;
  }
  GRADOPS_INLINE static Raw floor(Raw x) {
    for (int i = 0; i < kLanes; ++i) x[i] = ::floor(x[i]);
    return x;
  }
  GRADOPS_INLINE static Raw round(Raw x) {
    for (int i = 0; i < kLanes; ++i) x[i] = ::rint(x[i]);
    return x;
  }
  GRADOPS_INLINE static Raw select(Mask m, Raw a, Raw b) {
    m = opaque(m);
    return (Raw)((m & (Mask)a) | (~m & (Mask)b));
  }
  GRADOPS_INLINE static Mask both(Mask a, Mask b) { return opaque(a) & opaque(b); }
  GRADOPS_INLINE static Mask either(Mask a, Mask b) { return opaque(a) | opaque(b); }
  // GCC 12 merges comparisons into one of 64-bit integers, which SSE2 lacks: it then goes lane by lane, or crashes.
  GRADOPS_INLINE static Mask opaque(Mask m) {
#ifdef __x86_64__
    asm("" : "+x"(m));
#endif
    return m;
  }
#if defined(__x86_64__) && __GNUC__ == 11
  // With SSE2 alone, GCC 11 crashes where comparisons of doubles from two branches meet. It leaves builtins alone.
#define GRADOPS_COMPARISON(name, builtin)                                          \
  GRADOPS_INLINE static Mask name(Raw a, Raw b) {                                  \
    if constexpr (sizeof(T) == 4) return (Mask)__builtin_ia32_##builtin##ps(a, b); \
    if constexpr (sizeof(T) == 8) return (Mask)__builtin_ia32_##builtin##pd(a, b); \
  }
  GRADOPS_COMPARISON(less, cmplt)
  GRADOPS_COMPARISON(less_equal, cmple)
  GRADOPS_COMPARISON(equal, cmpeq)
  GRADOPS_COMPARISON(not_equal, cmpneq)
#undef GRADOPS_COMPARISON
#endif
  GRADOPS_INLINE static Raw min(Raw a, Raw b) { return select(Register::less(a, b), a, b); }
  GRADOPS_INLINE static Raw max(Raw a, Raw b) { return select(Register::less(b, a), a, b); }
  GRADOPS_INLINE static bool any(Mask m) { return (((Halves)m)[0] | ((Halves)m)[1]) != 0; }
  GRADOPS_INLINE static bool all(Mask m) { return !any(~m); }

 private:
  static constexpr int kLanes = 16 / sizeof(T);
  typedef uint64_t Halves __attribute__((vector_size(16)));

  GRADOPS_INLINE static Raw library_fma(Raw a, Raw b, Raw c) {
    for (int i = 0; i < kLanes; ++i) a[i] = ::fma(a[i], b[i], c[i]);
    return a;
  }

  // The C library's fma is very slow without the instruction. This one may round twice, but is exact
  // whenever the result is representable, which is what the error-free products need.
  GRADOPS_OUTLINE static Raw emulated_fma(Raw a, Raw b, Raw c) {
    if constexpr (sizeof(T) == 4) {
      for (int i = 0; i < kLanes; ++i) a[i] = static_cast<T>(static_cast<double>(a[i]) * b[i] + c[i]);
      return a;
    } else {  // Dekker (1971): halves of 26 bits multiply exactly
      const auto high = [](Raw x) { return (Raw)(((Bits)x + (1ull << 26)) & (~0ull << 27)); };
      const Raw a1 = high(a), a2 = a - a1, b1 = high(b), b2 = b - b1, product = a * b;
      const Raw product_error = ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2;
      const Raw sum = product + c, c_part = sum - product;
      const Raw error = ((product - (sum - c_part)) + (c - c_part)) + product_error;
      const Raw result = select((Mask)(error == 0), sum, sum + error);
      const Mask underflows = (Mask)((product < 0x1p-960) & (product > -0x1p-960) & (a != 0) & (b != 0));
      const Mask unsafe = underflows | (Mask)(result - result != 0);
      return any(unsafe) ? select(unsafe, library_fma(a, b, c), result) : result;
    }
  }
};

}  // namespace gradops::math::inline portable
