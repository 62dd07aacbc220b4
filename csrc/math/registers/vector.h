// What the SIMD targets share, written with the vector extensions of GCC and Clang.
#pragma once

#include <type_traits>

#include "../config.h"
#include "../format.h"

namespace gradops::math::inline GRADOPS_TARGET {

// A mask is a vector whose lanes are all ones or all zeros.
template <class T, int kBytes> struct VectorRegister {
  using Word = typename Format<T>::Word;
  typedef T Raw __attribute__((vector_size(kBytes)));
  typedef Word Bits __attribute__((vector_size(kBytes)));
  typedef std::make_signed_t<Word> Mask __attribute__((vector_size(kBytes)));
  typedef T Unaligned __attribute__((vector_size(kBytes), aligned(1), may_alias));
  static constexpr bool has_fast_fma = true, has_scale = false;

  GRADOPS_INLINE static Bits to_bits(Raw x) { return (Bits)x; }
  GRADOPS_INLINE static Raw from_bits(Bits x) { return (Raw)x; }
  GRADOPS_INLINE static Raw load(const T* from) { return *reinterpret_cast<const Unaligned*>(from); }
  GRADOPS_INLINE static void store(T* to, Raw x) { *reinterpret_cast<Unaligned*>(to) = x; }
  GRADOPS_INLINE static T first(Raw x) { return x[0]; }
  GRADOPS_INLINE static Raw splat(T x) { return x - Raw{}; }  // adding would turn -0 into +0
  GRADOPS_INLINE static Mask less(Raw a, Raw b) { return (Mask)(a < b); }
  GRADOPS_INLINE static Mask less_equal(Raw a, Raw b) { return (Mask)(a <= b); }
  GRADOPS_INLINE static Mask equal(Raw a, Raw b) { return (Mask)(a == b); }
  GRADOPS_INLINE static Mask not_equal(Raw a, Raw b) { return (Mask)(a != b); }
  GRADOPS_INLINE static Mask sign_bit(Raw x) { return (Mask)((Mask)x < 0); }
  GRADOPS_INLINE static Mask both(Mask a, Mask b) { return a & b; }
  GRADOPS_INLINE static Mask either(Mask a, Mask b) { return a | b; }
  GRADOPS_INLINE static Mask invert(Mask m) { return ~m; }
};

// Calls the float or the double form of an x86 intrinsic, in a class whose element type is T.
#define GRADOPS_RETURN_PS_OR_PD(intrinsic, suffix, ...) \
  if constexpr (sizeof(T) == 4) {                       \
    return intrinsic##_ps##suffix(__VA_ARGS__);         \
  } else {                                              \
    return intrinsic##_pd##suffix(__VA_ARGS__);         \
  }

}  // namespace gradops::math::inline GRADOPS_TARGET
