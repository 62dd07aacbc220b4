// Slopes taken from the rounded output, as torch takes them. patch() uses these: where later code divides by 1 - y,
// only a slope from the same rounded y cancels that rounding. They also save no input, which a model may go on to
// overwrite.
#pragma once

#include "rule.h"

namespace gradops::rules {

struct FromOutput {
  static constexpr bool slope_only = true;
};

struct SigmoidFromOutput : FromOutput {
  static constexpr Info info{.name = "_sigmoid_from_output", .output_of = "sigmoid"};
  GRADOPS_FORMULA V slope(V y) { return (1 - y) * y; }
  GRADOPS_SYMBOLIC E curvature(E y) { return 1 - 2 * y; }
};

struct TanhFromOutput : FromOutput {
  static constexpr Info info{.name = "_tanh_from_output", .output_of = "tanh"};
  GRADOPS_FORMULA V slope(V y) { return fma(-y, y, 1); }
  GRADOPS_SYMBOLIC E curvature(E y) { return -2 * y; }
};

struct TanFromOutput : FromOutput {
  static constexpr Info info{.name = "_tan_from_output", .output_of = "tan"};
  GRADOPS_FORMULA V slope(V y) { return fma(y, y, 1); }
  GRADOPS_SYMBOLIC E curvature(E y) { return 2 * y; }
};

struct Expm1FromOutput : FromOutput {
  static constexpr Info info{.name = "_expm1_from_output", .output_of = "expm1"};
  GRADOPS_FORMULA V slope(V y) { return y + 1; }
  GRADOPS_SYMBOLIC E curvature(E) { return 1; }
};

struct ReciprocalFromOutput : FromOutput {
  static constexpr Info info{.name = "_reciprocal_from_output", .output_of = "reciprocal", .algebraic = true};
  GRADOPS_FORMULA V slope(V y) { return -y * y; }
  GRADOPS_SYMBOLIC E curvature(E y) { return -2 * y; }
};

struct RsqrtFromOutput : FromOutput {
  static constexpr Info info{.name = "_rsqrt_from_output", .output_of = "rsqrt", .algebraic = true};
  GRADOPS_FORMULA V slope(V y) { return -0.5 * y * y * y; }
  GRADOPS_SYMBOLIC E curvature(E y) { return -1.5 * y * y; }
};

using from_output =
    Family<SigmoidFromOutput, TanhFromOutput, TanFromOutput, Expm1FromOutput, ReciprocalFromOutput, RsqrtFromOutput>;
template <> inline constexpr bool kIsLight<from_output> = true;

}  // namespace gradops::rules
