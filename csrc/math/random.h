// Random draws as pure functions of a counter, so that no lane or thread depends on another.
#pragma once

#include "exp.h"
#include "log.h"
#include "trig.h"

namespace gradops::math {

template <class Bits> struct RandomWords {
  Bits first, second;
};

// Threefry-2x64 with 13 rounds and a key of zero (Salmon et al. 2011, "Parallel random numbers: as easy as 1, 2, 3").
template <class Bits> GRADOPS_INLINE RandomWords<Bits> threefry(Bits a, Bits b) {
  constexpr uint64_t parity = 0x1BD11BDAA9FC1A22;  // the third word of the key's schedule
  const auto mix = [&](int turn) {
    a = a + b;
    b = ((b << turn) | (b >> (64 - turn))) ^ a;
  };
  mix(16), mix(42), mix(12), mix(31);
  b = b + (parity + 1);
  mix(16), mix(32), mix(24), mix(21);
  a = a + parity, b = b + 2;
  mix(16), mix(42), mix(12), mix(31);
  b = b + 3;
  mix(16);
  return {a, b};
}

// The top kBits of a word, as the middle of one of 2^kBits equal parts of (0, 1).
template <int kBits, class V> GRADOPS_INLINE V open_uniform(typename V::Bits word) {
  const auto fraction = word >> (64 - kBits) << (52 - kBits);
  return V::from_bits(fraction | V(1).bits()) - (1 - 0.5 / (uint64_t{1} << kBits));
}

// A Gamma(a, 1) draw is base * exp(log_factor).
template <class V> struct DrawnGamma {
  V base, log_factor;
};

// Marsaglia and Tsang (2000), in double. A shape under 1 is raised by 1, and the draw multiplied by U^(1 / a).
template <class V> GRADOPS_OUTLINE DrawnGamma<V> draw_gamma(V a, V counter) {
  using Bits = typename V::Bits;
  const auto raised = a < 1;
  const V d = select(raised, a + 1, a) - 1.0 / 3, c = (1.0 / 3) / sqrt(d);
  DrawnGamma<V> draw{select(a >= 0, a, kNan), 0};
  auto open = (a > 0) & is_finite(a);
  // An attempt fails less than once in 20, so the bound only rules out an endless loop.
  for (uint64_t attempt = 1; attempt <= 64 && any(open); ++attempt) {
    const auto [first, second] = threefry(counter.bits(), Bits(attempt));
    const V normal = sqrt(-2 * log(open_uniform<52, V>(first))) * cos_pi(open_uniform<32, V>(second));  // Box-Muller
    const V y = c * normal, root = 1 + y;
    const V log_chance = d * fma(y * y, 1.5 - y, 3 * (log1p_moderate(y) - y));
    // The chance to fail is near 1 / (36 d). From 2^50 on, that is less than the rounding error of log_chance.
    const auto accepted = open & (root > 0) & ((log(open_uniform<32, V>(second << 32)) < log_chance) | (d > 0x1p50));
    draw.base = select(accepted, d * (root * root * root), draw.base);
    open = open & ~accepted;
  }
  if (any(raised)) {
    draw.log_factor = select(raised, log(open_uniform<52, V>(threefry(counter.bits(), Bits(0)).first)) / a, 0);
  }
  return draw;
}

}  // namespace gradops::math
