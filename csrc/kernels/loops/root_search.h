// The search for a change of sign between two bounds, for the CPU and CUDA alike. It needs no slope.
//
// It is the method of Chandrupatla (1997, Advances in Engineering Software 28, 145): inverse quadratic interpolation
// where the last three points allow it, and else bisection. No lane's result depends on another lane.
#pragma once

#include "math/number.h"

namespace gradops::kernels::loops {

// In the first rounds a bisection halves the interval, which suits a tight bracket. Later it halves the count of the
// floats in it, which needs at most a round for each bit. Interpolation takes some ten rounds at a simple root, and
// some twenty in doubles after bisecting the exponent. After that it is not working, and stops.
constexpr int kLinearRounds = 12, kInterpolatingRounds = 44;

template <class V> struct Search {
  using Mask = typename V::Mask;
  using Bits = typename V::Bits;

  // f is to be evaluated at x. `a` is the newest point and `b` the other end. A lane is done when x is a.
  V x, a, fa, b, fb;

  // With the bounds in a and b.
  GRADOPS_INLINE void begin() { x = a = within_range(a), b = within_range(b); }
  GRADOPS_INLINE void take_first(V fx) { fa = fx, x = b; }

  // A polynomial may be inf - inf at both ends of the whole line. Both then lose half their exponent, and it says so.
  GRADOPS_INLINE Mask take_second(V fx) {
    fb = fx;
    const Mask is_lost = is_nan(fa) & is_nan(fb) & (a * b <= 0), has_far_a = is_lost & (abs(a) > 1024),
               has_far_b = is_lost & (abs(b) > 1024);
    x = a = select(has_far_a, copysign(sqrt(abs(a)), a), a), b = select(has_far_b, copysign(sqrt(abs(b)), b), b);
    return has_far_a | has_far_b;
  }

  // These two say which lanes go on.
  GRADOPS_INLINE Mask choose_first() {
    const Mask has_no_bound = is_nan(a) | is_nan(b);
    a = select(has_no_bound, 0, a), fa = select(has_no_bound, math::kNan, fa),
    fb = select(has_no_bound, math::kNan, fb);
    const Mask is_hopeless = (is_nan(fa) & is_nan(fb)) | ((fa < 0) & (fb < 0)) | ((fa > 0) & (fb > 0));
    b = select(is_hopeless, a, b);
    return choose(a, 0);
  }

  GRADOPS_INLINE Mask advance(V fx, int round) {
    if (round >= kInterpolatingRounds + 2 * V::width) return V(0) != 0;  // only a stretch of NaN takes so long
    // Between ends that have signs, a NaN says nothing, as at the 0 / 0 of sin(x) / x. The next try is nearer to b.
    const Mask has_missed = is_nan(fx) & ~is_nan(fa) & ~is_nan(fb);
    const V retry = select(has_missed, x * 0.375 + b * 0.625, math::kNan);
    x = select(has_missed, a, x);

    // An end where f is NaN counts as the opposite of the other end, so the search leaves it behind if it can.
    const V side = select(is_nan(fa), -fb, fa);
    const Mask replaces_a = ((fx < 0) & (side < 0)) | ((fx > 0) & (side > 0)) | (is_nan(fx) & is_nan(fa)) | (x == a);
    const V c = select(replaces_a, a, b), fc = select(replaces_a, fa, fb);
    b = select(replaces_a, b, a), fb = select(replaces_a, fb, fa), fa = select(x == a, fa, fx), a = x;
    if (round >= kInterpolatingRounds) return choose(retry, round);

    const V share = (a - b) / (c - b), share_of_f = (fa - fb) / (fc - fb), rest = 1 - share_of_f;
    const Mask is_monotone = (share_of_f * share_of_f < share) & (rest * rest < 1 - share);
    const V step = fa / (fc - fb) * ((c - a) * (fb / (fc - fa)) - (b - a) * (fc / (fb - fa)));
    // The least step rounds to one ulp. It crosses a root that has been reached, and so closes the bracket.
    return choose(select(is_monotone, a + copysign(max(abs(a) * (0.6 * V::epsilon), abs(step)), b - a), retry), round);
  }

  GRADOPS_INLINE V root() const {
    const Mask is_closed = abs(a - b) <= abs(a) * (4 * V::epsilon) + 2 * V::tiny;
    const Mask changes_sign = (fa == 0) | (fb == 0) | (is_closed & (((fa < 0) & (fb > 0)) | ((fa > 0) & (fb < 0))));
    const V nearer = select((fb == 0) | (abs(fb) < abs(fa)), b, a);
    return select(changes_sign, select(abs(nearer) == V::huge, nearer * 2, nearer), math::kNan);
  }

 private:
  GRADOPS_INLINE static Mask is_nan(V x) { return x != x; }
  GRADOPS_INLINE static V within_range(V x) { return min(V::huge, max(-V::huge, x)); }
  GRADOPS_INLINE Mask is_inside(V point) const { return (min(a, b) < point) & (point < max(a, b)); }

  // Unsigned integers in the order of the floats, and back.
  GRADOPS_INLINE static Bits rank_of(V x) {
    return x.bits() ^ ((Bits(0) - (x.bits() >> (V::width - 1))) | V::sign_mask);
  }
  GRADOPS_INLINE static V of_rank(Bits rank) {
    return V::from_bits(rank ^ (((rank >> (V::width - 1)) - Bits(1)) | V::sign_mask));
  }

  // Bisects where the guess is not inside the bracket.
  GRADOPS_INLINE Mask choose(V guess, int round) {
    const Bits of_a = rank_of(a), of_b = rank_of(b);
    const V middle = round < kLinearRounds ? a * 0.5 + b * 0.5 : of_rank((of_a & of_b) + ((of_a ^ of_b) >> 1));
    const V next = select(is_inside(guess), guess, middle);
    const Mask goes_on = is_inside(next) & (fa != 0) & (fb != 0);
    x = select(goes_on, next, a);
    return goes_on;
  }
};

// lanes.evaluate() computes f at x. lanes.update(visit) calls visit(search, fx) for each Search, keeps its changes, and
// says whether any lane goes on. So does lanes.narrow, and from then on it and evaluate may skip the lanes that do not.
// At the end each x is the root.
template <class Lanes> GRADOPS_INLINE void find_roots(Lanes& lanes) {
  lanes.update([](auto& search, auto) GRADOPS_LAMBDA { return search.begin(), false; });
  // With one call of evaluate(), a GPU has its code only once.
  for (int round = -2;; ++round) {
    lanes.evaluate();
    if (round == -2) {
      lanes.update([](auto& search, auto fx) GRADOPS_LAMBDA { return search.take_first(fx), false; });
    } else if (round >= 0) {
      if (!lanes.narrow([=](auto& search, auto fx) GRADOPS_LAMBDA { return any(search.advance(fx, round)); })) break;
    } else if (lanes.update([](auto& search, auto fx) GRADOPS_LAMBDA { return any(search.take_second(fx)); })) {
      round = -3;
    } else if (!lanes.narrow([](auto& search, auto) GRADOPS_LAMBDA { return any(search.choose_first()); })) {
      break;
    }
  }
  lanes.update([](auto& search, auto) GRADOPS_LAMBDA { return search.x = search.root(), false; });
}

}  // namespace gradops::kernels::loops
