// The cosine of the angle between two vectors, and its slopes. docs/ops.md has the formulas.
#pragma once

#include "kernels/rows/algorithms/angle.h"

namespace gradops::kernels::rows {

// A vector is divided by its length, or by the option if that is larger, as in torch.
template <class V> struct Divisor {
  typename V::Mask is_short;
  V shrinkage;       // the length over the divisor
  V inverse_length;  // of the scaled vector, or 0

  // `length` is that of the vector times `scale`.
  GRADOPS_INLINE Divisor(V length, V scale, V least)
      : is_short(length / scale < least),
        shrinkage(select(is_short, length / scale / least, 1)),
        inverse_length(select(length == 0, 0, 1 / length)) {}
};

struct Cosine {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const auto largest = fold<Max>(io, [](V u, V v) { return values(abs(u), abs(v)); });
    const V u_scale = Rejection<V>::scale_for(largest.at[0]), v_scale = Rejection<V>::scale_for(largest.at[1]);
    const auto sums = fold<Sum>(io, [=](V u, V v) {
      const V a = u * u_scale, b = v * v_scale;
      return values(a * a, b * b, a * b);
    });
    const Divisor<V> of_u(sqrt(sums.at[0]), u_scale, io.option(0)), of_v(sqrt(sums.at[1]), v_scale, io.option(0));
    const V both = sums.at[0] * sums.at[1], cosine = math::clamp(sums.at[2] / sqrt(select(both == 0, 1, both)), -1, 1);
    io.store(cosine * of_u.shrinkage * of_v.shrinkage, 0);
  }
};

// For unit vectors, the slope in u is the part r of v at right angles to u, and that in v is |r|^2 u - cos r.
template <class V, class Io> GRADOPS_INLINE void write_cosine_gradients(Io& io, V grad) {
  const Rejection<V> rejection(io);
  const V over_pivot = select(rejection.u_pivot == 0, 0, 1 / rejection.u_pivot), least = io.option(0);
  const auto sums = fold<Sum>(io, [=](V u, V v) {
    const V b = v * rejection.v_scale, across = rejection(u, v) * over_pivot;
    return values(b * b, across * across);
  });
  const Divisor<V> of_u(select(over_pivot == 0, 0, rejection.u_length), rejection.u_scale, least),
      of_v(sqrt(sums.at[0]), rejection.v_scale, least);
  const V to_r = over_pivot * of_v.inverse_length, cosine = rejection.run * of_v.inverse_length;
  const V sine_squared = sums.at[1] * of_v.inverse_length * of_v.inverse_length;
  const V u_factor = of_v.shrinkage * select(of_u.is_short, 1 / least, of_u.inverse_length);
  const V v_factor = of_u.shrinkage * select(of_v.is_short, 1 / least, of_v.inverse_length);
  const V u_back = select(of_u.is_short, 1, rejection.u_scale), v_back = select(of_v.is_short, 1, rejection.v_scale);
  // Each slope is a combination of the rejection and the other vector.
  const V r_in_u = select(of_u.is_short, 0, to_r * u_factor),
          r_in_v = select(of_v.is_short, 0, -cosine * to_r * v_factor);
  const V v_in_u = select(of_u.is_short, of_v.inverse_length * u_factor, 0),
          u_in_v = select(of_v.is_short, 1, sine_squared) * of_u.inverse_length * v_factor;
  io.map([=](V u, V v) {
    const V r = rejection(u, v);
    return values(chain(grad, fma(r, r_in_u, v * rejection.v_scale * v_in_u)) * u_back,
                  chain(grad, fma(r, r_in_v, u * rejection.u_scale * u_in_v)) * v_back);
  });
}

struct CosineBackward {
  GRADOPS_ROW_ALGORITHM run(Io& io) { write_cosine_gradients(io, io.number(0)); }
};

struct CosineSlope {
  GRADOPS_ROW_ALGORITHM run(Io& io) { write_cosine_gradients(io, V(1)); }
};

using cosine_algorithms = List<Cosine, CosineBackward, CosineSlope>;

}  // namespace gradops::kernels::rows
