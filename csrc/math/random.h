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
  const auto mix = [&](int turn) GRADOPS_LAMBDA {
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

// Threefry-2x32 with 20 rounds, from the same paper. The second word of its key is zero.
template <class Bits> GRADOPS_INLINE RandomWords<Bits> threefry(Bits a, Bits b, uint32_t key) {
  const uint32_t third = 0x1BD11BDA ^ key;
  const auto mix = [&](int turn) GRADOPS_LAMBDA {
    a = a + b;
    b = ((b << turn) | (b >> (32 - turn))) ^ a;
  };
  const auto odd = [&]() GRADOPS_LAMBDA { mix(13), mix(15), mix(26), mix(6); };
  const auto even = [&]() GRADOPS_LAMBDA { mix(17), mix(29), mix(16), mix(24); };
  a = a + key;
  odd(), b = b + (third + 1);
  even(), a = a + third, b = b + (key + 2);
  odd(), a = a + key, b = b + 3;
  even(), b = b + (third + 4);
  odd();
  return {a + third, b + (key + 5)};
}

// The top kBits of a word, as the middle of one of 2^kBits equal parts of (0, 1). Past the bits of a fraction it is
// rounded, and so may be 1.
template <int kBits, class V> GRADOPS_INLINE V open_uniform(typename V::Bits word) {
  if constexpr (kBits > V::fraction_bits) {
    constexpr double kPart = 1.0 / (uint64_t{1} << V::fraction_bits);
    const V low = open_uniform<kBits - V::fraction_bits, V>(word << V::fraction_bits);
    return fma(low - 0.5, kPart, open_uniform<V::fraction_bits, V>(word));
  } else {
    const auto fraction = word >> (V::width - kBits) << (V::fraction_bits - kBits);
    return V::from_bits(fraction | V(1).bits()) - (1 - 0.5 / (uint64_t{1} << kBits));
  }
}

template <class V> struct Uniforms {
  V radius, angle, verdict;
};

// Those of one attempt at a draw. A counter has 64 bits: those of a double, or of two floats.
template <class V> GRADOPS_INLINE Uniforms<V> uniforms_of(V counter, [[maybe_unused]] V high, uint32_t attempt) {
  if constexpr (V::is_single) {
    const auto [first, second] = threefry(counter.bits(), high.bits(), 2 * attempt);
    const auto third = threefry(counter.bits(), high.bits(), 2 * attempt + 1).first;
    return {open_uniform<32, V>(first), open_uniform<23, V>(second), open_uniform<23, V>(third)};
  } else {
    const auto [first, second] = threefry(counter.bits(), typename V::Bits(attempt));
    return {open_uniform<52, V>(first), open_uniform<32, V>(second), open_uniform<32, V>(second << 32)};
  }
}

// A Gamma(a, 1) draw is base * exp(log_factor).
template <class V> struct DrawnGamma {
  V base, log_factor;
};

// Marsaglia and Tsang (2000). A shape under 1 is raised by 1, and the draw multiplied by U^(1 / a).
template <class V> GRADOPS_OUTLINE DrawnGamma<V> draw_gamma(V a, V counter, V high) {
  const auto raised = a < 1;
  const V d = select(raised, a + 1, a) - 1.0 / 3, c = (1.0 / 3) / sqrt(d);
  DrawnGamma<V> draw{select(a >= 0, a, kNan), 0};
  auto open = (a > 0) & is_finite(a);
  // An attempt fails less than once in 20, so the bound only rules out an endless loop.
  for (uint32_t attempt = 1; attempt <= 64 && any(open); ++attempt) {
    const Uniforms<V> uniforms = uniforms_of(counter, high, attempt);
    const V normal = sqrt(-2 * log(uniforms.radius)) * cos_pi(uniforms.angle);  // Box-Muller
    const V y = c * normal, root = 1 + y;
    const V log_chance = d * fma(y * y, 1.5 - y, 3 * (log1p_moderate(y) - y));
    // The chance to fail is near 1 / (36 d). Past this d, that is less than the rounding error of log_chance.
    const auto accepted = open & (root > 0) & ((log(uniforms.verdict) < log_chance) | (d > by_type<V>(0x1p13, 0x1p50)));
    // In float32, the rounding of root would skip most numbers near a large shape.
    const V base = V::is_single ? select(y > -0.25, fma(d * y, fma(y, 3 + y, 3), d), d * (root * root * root))
                                : d * (root * root * root);
    draw.base = select(accepted, base, draw.base);
    open = open & ~accepted;
  }
  if (any(raised)) {
    draw.log_factor = select(raised, log(uniforms_of(counter, high, 0).radius) / a, 0);
  }
  return draw;
}

}  // namespace gradops::math
