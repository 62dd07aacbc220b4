// The angle between two vectors, and its slopes. docs/ops.md has the formulas.
#pragma once

#include "kernels/rows/algorithms/norm.h"
#include "math/inverse_trig.h"
#include "math/plane.h"

namespace gradops::kernels::rows {

// The component of v orthogonal to u, times u's largest element, with both scaled to a size near 1. Normalising first
// would round parallel vectors to different directions. One elimination step with exact products gives 0 for those.
// Otherwise it leaves a vector at an angle >= 1 / sqrt(length) to u, for which a plain projection is accurate.
template <class V> struct Rejection {
  V u_scale, v_scale, u_pivot, v_pivot, along, u_length, run;

  template <RowIo Io> GRADOPS_INLINE explicit Rejection(Io& io) {
    const auto largest = fold<Max>(io, [](V u, V v) { return values(abs(u), abs(v)); });
    const V top = max(V(0), largest.at[0]);
    u_scale = scale_for(top);
    v_scale = scale_for(largest.at[1]);
    u_pivot = top * u_scale;
    v_pivot = v_scale * fold<Max>(io, [=](V u, V v) {
                          return values(select(abs(u) == top, flip_sign(v, u), -math::kInfinity));
                        }).at[0];
    along = u_length = run = 0;
    const auto sums = fold<Sum>(io, [*this](V u, V v) {
      const V scaled = u * u_scale;
      return values(scaled * scaled, scaled * (v * v_scale), scaled * eliminated(u, v));
    });
    const V squares = select(sums.at[0] == 0, 1, sums.at[0]);
    u_length = sqrt(squares);
    run = sums.at[1] / u_length;
    along = sums.at[2] / squares;
  }

  GRADOPS_INLINE static V scale_for(V largest) { return math::power_of_two(-math::moderate_exponent(largest)); }
  GRADOPS_INLINE V eliminated(V u, V v) const {
    const math::Wide<V> taken = math::exact_product(u * u_scale, v_pivot);
    return fma(v * v_scale, u_pivot, -taken.high) - taken.low;
  }
  GRADOPS_INLINE V operator()(V u, V v) const { return fma(-along, u * u_scale, eliminated(u, v)); }
  // The scaled v has the component `run` along u, and this one orthogonal to u.
  GRADOPS_INLINE V rise(const Length<V>& length) const { return length.value() / select(u_pivot == 0, 1, u_pivot); }
};

struct Angle {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const Rejection<V> rejection(io);
    io.store(math::atan2(rejection.rise(Length<V>(io, rejection)), rejection.run), 0);
  }
};

// Turning u towards v closes the angle.
template <class V> GRADOPS_INLINE V slope_in_u(const Rejection<V>& rejection, V across) {
  return -across / rejection.u_length * rejection.u_scale;
}

struct AngleSlope {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const Rejection<V> rejection(io);
    const Length<V> length(io, rejection);
    io.map([=](V u, V v) { return values(slope_in_u(rejection, length.unit(rejection(u, v)))); });
  }
};

struct AngleBackward {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const Rejection<V> rejection(io);
    const Length<V> length(io, rejection);
    const math::Point<V> turn = math::over_length<2, V>({rejection.run, rejection.rise(length)});  // (cos, sin) / |v|
    const V grad = io.number(0), back = turn.y / rejection.u_length;
    io.map([=](V u, V v) {
      const V across = length.unit(rejection(u, v));
      return values(chain(grad, slope_in_u(rejection, across)),
                    chain(grad, fma(turn.x, across, -back * (u * rejection.u_scale)) * rejection.v_scale));
    });
  }
};

using angle_algorithms = List<Angle, AngleSlope, AngleBackward>;

}  // namespace gradops::kernels::rows
