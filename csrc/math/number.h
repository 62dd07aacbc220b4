// Number<T>: the one type that every formula is written in. It holds one float or double on a CUDA thread, and
// up to four SIMD registers of them on the CPU, where independent registers hide each other's latency.
#pragma once

#include <math.h>

#include <type_traits>

#include "config.h"
#include "format.h"
#include GRADOPS_TARGET_HEADER

namespace gradops::math::inline GRADOPS_TARGET {

// Runs a statement for each register k. A loop would do, but triples the build time.
#define GRADOPS_FOR_REGISTER(index, statement) \
  if constexpr (K > index) {                   \
    constexpr int k = index;                   \
    statement;                                 \
  }
#define GRADOPS_FOR_EACH(statement)  \
  GRADOPS_FOR_REGISTER(0, statement) \
  GRADOPS_FOR_REGISTER(1, statement) GRADOPS_FOR_REGISTER(2, statement) GRADOPS_FOR_REGISTER(3, statement)
#define GRADOPS_RETURN_EACH(Result, expression) \
  Result result;                                \
  GRADOPS_FOR_EACH(result.r[k] = expression);   \
  return result

// One truth value a lane.
template <class T, int K, bool kForHalves> struct Mask {
  using R = Register<T>;
  typename R::Mask r[K];

  GRADOPS_INLINE friend Mask operator&(Mask a, Mask b) { GRADOPS_RETURN_EACH(Mask, R::both(a.r[k], b.r[k])); }
  GRADOPS_INLINE friend Mask operator|(Mask a, Mask b) { GRADOPS_RETURN_EACH(Mask, R::either(a.r[k], b.r[k])); }
  GRADOPS_INLINE friend Mask operator~(Mask a) { GRADOPS_RETURN_EACH(Mask, R::invert(a.r[k])); }
  GRADOPS_INLINE friend bool any(Mask a) {
    GRADOPS_FOR_EACH(if (k > 0) a.r[0] = R::either(a.r[0], a.r[k]));
    return R::any(a.r[0]);
  }
  GRADOPS_INLINE friend bool all(Mask a) {
    GRADOPS_FOR_EACH(if (k > 0) a.r[0] = R::both(a.r[0], a.r[k]));
    return R::all(a.r[0]);
  }
};

// The bit pattern of each lane, as an unsigned integer.
template <class T, int K> struct Bits {
  using Word = typename Format<T>::Word;
  typename Register<T>::Bits r[K];

  Bits() = default;
  GRADOPS_INLINE Bits(Word word) { GRADOPS_FOR_EACH(r[k] = typename Register<T>::Bits{} + word); }

  GRADOPS_INLINE friend Bits operator+(Bits a, Bits b) { GRADOPS_RETURN_EACH(Bits, a.r[k] + b.r[k]); }
  GRADOPS_INLINE friend Bits operator-(Bits a, Bits b) { GRADOPS_RETURN_EACH(Bits, a.r[k] - b.r[k]); }
  GRADOPS_INLINE friend Bits operator&(Bits a, Bits b) { GRADOPS_RETURN_EACH(Bits, a.r[k] & b.r[k]); }
  GRADOPS_INLINE friend Bits operator|(Bits a, Bits b) { GRADOPS_RETURN_EACH(Bits, a.r[k] | b.r[k]); }
  GRADOPS_INLINE friend Bits operator^(Bits a, Bits b) { GRADOPS_RETURN_EACH(Bits, a.r[k] ^ b.r[k]); }
  GRADOPS_INLINE friend Bits operator<<(Bits a, int n) { GRADOPS_RETURN_EACH(Bits, a.r[k] << n); }
  GRADOPS_INLINE friend Bits operator>>(Bits a, int n) { GRADOPS_RETURN_EACH(Bits, a.r[k] >> n); }
};

// kForHalves: the result will be rounded to 11 bits or fewer, so a function needs only some 15.
template <class T, int K = kRegistersPerNumber, bool kForHalves = false> struct Number : Format<T> {
  using R = Register<T>;
  using Element = T;
  using Mask = GRADOPS_TARGET::Mask<T, K, kForHalves>;
  using Full = Number<T, K>;
  using Bits = GRADOPS_TARGET::Bits<T, K>;
  using Word = typename Format<T>::Word;
  static constexpr bool is_single = sizeof(T) == 4, is_for_halves = kForHalves;
  static constexpr int lanes = K * sizeof(typename R::Raw) / sizeof(T);
  static constexpr Word sign_mask = Word{1} << (Format<T>::width - 1);

  typename R::Raw r[K];

  Number() = default;
  // Implicit, so that formulas can hold plain literals. They are rounded to T at compile time.
  GRADOPS_INLINE Number(double x) { GRADOPS_FOR_EACH(r[k] = R::splat(static_cast<T>(x))); }

  template <bool kOther> GRADOPS_INLINE explicit Number(Number<T, K, kOther> x) { GRADOPS_FOR_EACH(r[k] = x.r[k]); }

  GRADOPS_INLINE static Number load(const T* from) { GRADOPS_RETURN_EACH(Number, R::load(from + k * kStep)); }
  GRADOPS_INLINE void store(T* to) const { GRADOPS_FOR_EACH(R::store(to + k * kStep, r[k])); }
  // The value of a number that is the same in all lanes, such as an op's parameter.
  GRADOPS_INLINE T uniform() const { return R::first(r[0]); }
  GRADOPS_INLINE Bits bits() const { GRADOPS_RETURN_EACH(Bits, R::to_bits(r[k])); }
  GRADOPS_INLINE static Number from_bits(Bits b) { GRADOPS_RETURN_EACH(Number, R::from_bits(b.r[k])); }

  using N = Number;
  GRADOPS_INLINE friend N operator-(N a) { GRADOPS_RETURN_EACH(N, -a.r[k]); }
  GRADOPS_INLINE friend N operator+(N a, N b) { GRADOPS_RETURN_EACH(N, a.r[k] + b.r[k]); }
  GRADOPS_INLINE friend N operator-(N a, N b) { GRADOPS_RETURN_EACH(N, a.r[k] - b.r[k]); }
  GRADOPS_INLINE friend N operator*(N a, N b) { GRADOPS_RETURN_EACH(N, a.r[k] * b.r[k]); }
  GRADOPS_INLINE friend N operator/(N a, N b) { GRADOPS_RETURN_EACH(N, a.r[k] / b.r[k]); }
  GRADOPS_INLINE friend Mask operator<(N a, N b) { GRADOPS_RETURN_EACH(Mask, R::less(a.r[k], b.r[k])); }
  GRADOPS_INLINE friend Mask operator<=(N a, N b) { GRADOPS_RETURN_EACH(Mask, R::less_equal(a.r[k], b.r[k])); }
  GRADOPS_INLINE friend Mask operator>(N a, N b) { return b < a; }
  GRADOPS_INLINE friend Mask operator>=(N a, N b) { return b <= a; }
  GRADOPS_INLINE friend Mask operator==(N a, N b) { GRADOPS_RETURN_EACH(Mask, R::equal(a.r[k], b.r[k])); }
  GRADOPS_INLINE friend Mask operator!=(N a, N b) { GRADOPS_RETURN_EACH(Mask, R::not_equal(a.r[k], b.r[k])); }

  // a * b + c, rounded once.
  GRADOPS_INLINE friend N fma(N a, N b, N c) { GRADOPS_RETURN_EACH(N, R::fma(a.r[k], b.r[k], c.r[k])); }
  GRADOPS_INLINE friend N sqrt(N a) { GRADOPS_RETURN_EACH(N, R::sqrt(a.r[k])); }
  GRADOPS_INLINE friend N floor(N a) { GRADOPS_RETURN_EACH(N, R::floor(a.r[k])); }
  GRADOPS_INLINE friend N round(N a) { GRADOPS_RETURN_EACH(N, R::round(a.r[k])); }
  // These two return b if either is NaN. Write min(limit, x) to let a NaN pass.
  GRADOPS_INLINE friend N min(N a, N b) { GRADOPS_RETURN_EACH(N, R::min(a.r[k], b.r[k])); }
  GRADOPS_INLINE friend N max(N a, N b) { GRADOPS_RETURN_EACH(N, R::max(a.r[k], b.r[k])); }
  GRADOPS_INLINE friend N abs(N a) {
    if constexpr (lanes == 1) {  // free on a GPU, unlike the mask
      GRADOPS_RETURN_EACH(N, ::fabs(a.r[k]));
    } else {
      return from_bits(a.bits() & ~sign_mask);
    }
  }
  GRADOPS_INLINE friend Mask sign_bit(N a) { GRADOPS_RETURN_EACH(Mask, R::sign_bit(a.r[k])); }
  // a, negated where b has its sign bit set.
  GRADOPS_INLINE friend N flip_sign(N a, N b) { return from_bits(a.bits() ^ (b.bits() & sign_mask)); }
  GRADOPS_INLINE friend N copysign(N a, N b) { return flip_sign(abs(a), b); }

  GRADOPS_INLINE static N blend(Mask m, N a, N b) { GRADOPS_RETURN_EACH(N, R::select(m.r[k], a.r[k], b.r[k])); }
  GRADOPS_INLINE static N zero_where(Mask m, N b) { GRADOPS_RETURN_EACH(N, R::zero_where(m.r[k], b.r[k])); }
  GRADOPS_INLINE static N native_scale(N a, N n) { GRADOPS_RETURN_EACH(N, R::scale(a.r[k], n.r[k])); }

 private:
  static constexpr int kStep = lanes / K;
};

#undef GRADOPS_RETURN_EACH
#undef GRADOPS_FOR_EACH
#undef GRADOPS_FOR_REGISTER

// a where the mask holds, else b. Either may be a literal.
template <class T, int K, bool kForHalves, class A, class B>
GRADOPS_INLINE Number<T, K, kForHalves> select(Mask<T, K, kForHalves> mask, A a, B b) {
  using N = Number<T, K, kForHalves>;
  if constexpr (std::is_same_v<A, int> && requires { &N::R::zero_where; }) {
    if (a == 0) return N::zero_where(mask, b);
  }
  return N::blend(mask, a, b);
}

using HalfNumber = Number<float, kRegistersPerNumber, true>;

}  // namespace gradops::math::inline GRADOPS_TARGET
