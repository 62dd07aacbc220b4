// Rounding to integers and to narrower types, for graphs.
#pragma once

#include "../math/basic.h"
#include "rule.h"

namespace gradops::rules {

constexpr Info staircase(const char* name) {
  return Info{.name = name, .reads = {kNeither}, .selects = true, .has_half_kernels = false};
}

struct Staircase : OnlyInGraphs {
  GRADOPS_FORMULA V slope(V) { return 0; }
};

struct Floor : Staircase {
  static constexpr Info info = staircase("_floor");
  GRADOPS_FORMULA V value(V x) { return copysign(floor(x), x); }
};

struct Ceil : Staircase {
  static constexpr Info info = staircase("_ceil");
  GRADOPS_FORMULA V value(V x) { return -Floor::value(-x); }
};

// Also the cast to an integer type.
struct Trunc : Staircase {
  static constexpr Info info = staircase("_trunc");
  GRADOPS_FORMULA V value(V x) { return copysign(floor(abs(x)), x); }
};

// A tie goes to the even neighbour.
struct Round : Staircase {
  static constexpr Info info = staircase("_round");
  GRADOPS_FORMULA V value(V x) { return copysign(round(x), x); }
};

// 0 at NaN, as in torch.
struct Sign : Staircase {
  static constexpr Info info = staircase("_sign");
  GRADOPS_FORMULA V value(V x) { return select(x > 0, 1, select(x < 0, -1, 0)); }
};

// The nearest number of a binary format whose numbers are `eps` apart at 1, and normal from `tiny` to `huge`.
template <class V> GRADOPS_INLINE V round_to_format(V x, double eps, double tiny, double huge) {
  const V binade = V::from_bits(x.bits() & V(math::kInfinity).bits()), unit = max(V(tiny), binade) * eps;
  const V rounded = Round::value(x / unit) * unit;
  return select(math::is_finite(x), select(abs(rounded) > huge, x * math::kInfinity, rounded), x);
}

// A cast within a graph only rounds. The gradient passes with all its digits.
struct Cast : OnlyInGraphs {
  GRADOPS_FORMULA V slope(V) { return 1; }
};

struct ToFloat32 : Cast {
  static constexpr Info info{.name = "_to_float32", .reads = {kNeither}, .has_half_kernels = false};
  GRADOPS_FORMULA V value(V x) { return V::is_single ? x : round_to_format(x, 0x1p-23, 0x1p-126, 0x1.fffffep127); }
};

// These two round a double twice, as torch does.
struct ToFloat16 : Cast {
  static constexpr Info info{.name = "_to_float16", .reads = {kNeither}, .has_half_kernels = false};
  GRADOPS_FORMULA V value(V x) { return round_to_format(ToFloat32::value(x), 0x1p-10, 0x1p-14, 0x1.ffcp15); }
};

struct ToBFloat16 : Cast {
  static constexpr Info info{.name = "_to_bfloat16", .reads = {kNeither}, .has_half_kernels = false};
  GRADOPS_FORMULA V value(V x) { return round_to_format(ToFloat32::value(x), 0x1p-7, 0x1p-126, 0x1.fep127); }
};

using rounding = Family<Floor, Ceil, Trunc, Round, Sign, ToFloat32, ToFloat16, ToBFloat16>;
template <> inline constexpr bool kIsLight<rounding> = true;

}  // namespace gradops::rules
