// Numbers with their partials in the two shapes of a Beta distribution: a Dual has the first, a Jet the second too.
#pragma once

#include "dual.h"

namespace gradops::math {

// Overloads with a plain number, which skip the products with its zero derivatives.
template <class V> GRADOPS_INLINE Dual<V> operator+(Dual<V> a, V b) { return {a.value + b, a.first, a.second}; }
template <class V> GRADOPS_INLINE Dual<V> operator*(Dual<V> a, V b) { return {a.value * b, a.first * b, a.second * b}; }

template <class V> GRADOPS_INLINE Dual<V> fma(Dual<V> a, V b, V c) {
  return {fma(a.value, b, c), a.first * b, a.second * b};
}

template <class V> struct Jet {
  Dual<V> dual;
  V aa = 0, ab = 0, bb = 0;

  GRADOPS_INLINE Jet(double constant) : dual(constant) {}
  GRADOPS_INLINE Jet(V value, V by_a, V by_b) : dual(value, by_a, by_b) {}
  GRADOPS_INLINE Jet(Dual<V> dual, V aa, V ab, V bb) : dual(dual), aa(aa), ab(ab), bb(bb) {}

  using J = Jet;
  GRADOPS_INLINE friend J operator-(J x) { return {-x.dual, -x.aa, -x.ab, -x.bb}; }
  GRADOPS_INLINE friend J operator+(J x, J y) { return {x.dual + y.dual, x.aa + y.aa, x.ab + y.ab, x.bb + y.bb}; }
  GRADOPS_INLINE friend J operator-(J x, J y) { return x + -y; }
  GRADOPS_INLINE friend J operator*(J x, J y) { return product(x, y); }
  GRADOPS_INLINE friend J operator/(J x, J y) { return quotient(x, y); }
  GRADOPS_INLINE friend J fma(J x, J y, J z) { return x * y + z; }
  GRADOPS_INLINE friend J select(typename V::Mask mask, J x, J y) {
    return {select(mask, x.dual, y.dual), select(mask, x.aa, y.aa), select(mask, x.ab, y.ab), select(mask, x.bb, y.bb)};
  }

 private:
  // The second partials of q y, without the terms that contain second partials of q.
  GRADOPS_INLINE static J cross_terms(const Dual<V>& q, const J& y) {
    const Dual<V>& d = y.dual;
    return {0, fma(q.value, y.aa, 2 * q.first * d.first),
            fma(q.value, y.ab, fma(q.first, d.second, q.second * d.first)),
            fma(q.value, y.bb, 2 * q.second * d.second)};
  }

  GRADOPS_INLINE static J product(const J& x, const J& y) {
    const J rest = cross_terms(x.dual, y);
    const V factor = y.dual.value;
    return {x.dual * y.dual, fma(x.aa, factor, rest.aa), fma(x.ab, factor, rest.ab), fma(x.bb, factor, rest.bb)};
  }

  GRADOPS_INLINE static J quotient(const J& x, const J& y) {
    const Dual<V> q = x.dual / y.dual;
    const J rest = cross_terms(q, y);
    const V divisor = y.dual.value;
    return {q, (x.aa - rest.aa) / divisor, (x.ab - rest.ab) / divisor, (x.bb - rest.bb) / divisor};
  }
};

template <class V> GRADOPS_INLINE Jet<V> operator+(Jet<V> x, V y) { return {x.dual + y, x.aa, x.ab, x.bb}; }
template <class V> GRADOPS_INLINE Jet<V> operator*(Jet<V> x, V y) { return {x.dual * y, x.aa * y, x.ab * y, x.bb * y}; }
template <class V> GRADOPS_INLINE Jet<V> fma(Jet<V> x, V y, V z) { return x * y + z; }

// The partials of log(x). The value is left at 0.
template <class V> GRADOPS_INLINE Jet<V> partials_of_log(Jet<V> x) {
  const Jet<V> y = x * (1 / x.dual.value);
  const V by_a = y.dual.first, by_b = y.dual.second;
  return {{0, by_a, by_b}, fma(-by_a, by_a, y.aa), fma(-by_a, by_b, y.ab), fma(-by_b, by_b, y.bb)};
}

}  // namespace gradops::math
