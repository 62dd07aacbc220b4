// The sum of the exponentials of a row, on which logsumexp, softmax and the losses build.
#pragma once

#include "kernels/rows/algorithm.h"
#include "math/exp.h"
#include "math/log.h"

namespace gradops::kernels::rows {

// exp(x) for x <= top (the row's max), scaled so that exp(top) is near 2^64. Then no significant term is subnormal, and
// no sum overflows. Rounding x - top would cost |x - top| ulp, so a moderate top only shifts the result's exponent. For
// a large top, x - top is exact wherever its exponential is not 0 (Sterbenz).
template <class V> class Lifted {
 public:
  GRADOPS_INLINE explicit Lifted(V top) : anchor_(select(abs(top) > 2 * math::kExpLimit<V>, top, 0)) {
    const V near_top = select(anchor_ == 0, top, 0), lift = (V::bias + 64) - math::reduce_by_ln2(near_top).n;
    shift_ = lift + math::kRoundingShift<V>;
    floor_ = lift * -math::kLn2;
    of_top = of_near(near_top);
  }

  GRADOPS_INLINE V below_top(V x) const { return of_near(max(floor_, x - anchor_)); }

  V of_top;

 private:
  // The low bits of `shifted` are the exponent field of the result. At the floor they are 0, and so is the result.
  GRADOPS_INLINE V of_near(V near) const {
    const V shifted = fma(near, math::kLog2E, shift_);
    return math::exp_over_power_of_two(near, shifted - shift_) * V::from_bits(shifted.bits() << V::fraction_bits);
  }

  V anchor_, floor_, shift_;
};

// For half types, with a GPU's approximate exp. A rounded x - top suffices: the exponent is off by 2^-17 at most.
template <class V>
  requires math::kEstimates<V>
class Lifted<V> {
 public:
  GRADOPS_INLINE explicit Lifted(V top) : top_(top) {}

  GRADOPS_INLINE V below_top(V x) const { return math::exp_over_power_of_two(x - top_, V(-64)); }

  V of_top = 0x1p64;

 private:
  V top_;
};

// The sum of exp(x - top) is 1 + excess. The elements equal to the max are counted separately, which keeps a small
// excess accurate, and gives equal infinities equal shares.
template <class V> struct Exponentials {
  V top;
  Lifted<V> lifted;
  V excess = 0, over_sum = 0;  // the latter turns a lifted term into its share

  GRADOPS_INLINE explicit Exponentials(V largest) : top(largest), lifted(largest) {}
  template <RowIo Io>
  GRADOPS_INLINE explicit Exponentials(Io& io)
      : Exponentials(fold<Max>(io, [](V x) GRADOPS_LAMBDA { return values(x); }).at[0]) {}

  // The element's lifted exponential, or 0 if the element equals the max.
  GRADOPS_INLINE V term_of(Entry<V> at) const { return select(at.first != top, lifted.below_top(at.first), 0); }
  // term_of for use in a map, from the values that add_up<true> has cached.
  template <RowIo Io> GRADOPS_INLINE auto kept_terms(Io& io) const {
    return io.kept([*this](Entry<V> at) GRADOPS_LAMBDA { return term_of(at); });
  }

  // Sums the terms, and in the same pass the two Values that `more` returns. Their totals are at[2] and at[3].
  template <bool kKeeps, class Io, class More> GRADOPS_INLINE auto add_up(Io& io, More more) {
    const auto sums = fold<Sum, kKeeps>(io, [*this, more](Entry<V> at) GRADOPS_LAMBDA {
      const auto others = more(at);
      return values(term_of(at), select(at.first != top, 0, 1), others.at[0], others.at[1]);
    });
    return set(sums), sums;
  }
  template <bool kKeeps = false, RowIo Io> GRADOPS_INLINE void add_up(Io& io) {
    add_up_where<kKeeps>(io, Everywhere{});
  }
  template <bool kKeeps = false, RowIo Io, class Mask> GRADOPS_INLINE void add_up_where(Io& io, Mask wanted) {
    set(io.template fold<Sum, kKeeps>(
        wanted, [*this](Entry<V> at) GRADOPS_LAMBDA { return values(term_of(at), select(at.first != top, 0, 1)); }));
  }
  template <RowIo Io> GRADOPS_INLINE auto add_up_and_keep(Io& io) { return add_up<true>(io), kept_terms(io); }

  GRADOPS_INLINE V log_of_sum() const { return math::log1p(excess); }
  // The softmax probability of x, given its term_of.
  GRADOPS_INLINE V share_of(V x, V term) const { return select(x == top, share_of_top(), term * over_sum); }
  GRADOPS_INLINE V share_of_top() const { return of_top_; }
  // top - x, also between equal infinities.
  GRADOPS_INLINE V gap_to(V x) const { return select(x == top, 0, top - x); }
  // Whether all of the row is -inf.
  GRADOPS_INLINE typename V::Mask is_masked() const { return (top == -math::kInfinity) & (excess == excess); }
  GRADOPS_INLINE void drop_if_masked() { of_top_ = select(is_masked(), 0, of_top_); }

 private:
  template <int N> GRADOPS_INLINE void set(Values<V, N> sums) {
    excess = sums.at[0] / lifted.of_top + (sums.at[1] - 1);
    over_sum = 1 / fma(sums.at[1], lifted.of_top, sums.at[0]);
    of_top_ = 1 / (1 + excess);
  }

  V of_top_ = 0;
};

}  // namespace gradops::kernels::rows
