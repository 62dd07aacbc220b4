// The core of the normalisation layers: y = r (x - mean), with r = 1 / sqrt(variance + eps). docs/ops.md has the
// derivatives. The options are eps, and whether the mean is subtracted at all.
#pragma once

#include "kernels/rows/algorithm.h"
#include "kernels/rows/squares.h"

namespace gradops::kernels::rows {

// The mean is centre + rest. The second sum finds what the first has rounded off, so a large mean costs no digits.
template <class V> struct Moments {
  V share, of_mean;  // of an element in a mean, and in one that is subtracted
  V centre, rest, inverse;

  V sum = 0, dot = 0;  // of a direction d, and of d y

  template <RowIo Io> GRADOPS_INLINE explicit Moments(Io& io) : Moments(io, [](Entry<V>) {}) {}

  // The sums of a direction share a pass with those of x.
  template <RowIo Io, class Direction> GRADOPS_INLINE Moments(Io& io, Direction direction) {
    const V part = share = 1 / V(static_cast<double>(io.length())), eps = io.option(0);
    const auto centres = V(io.option(1)) != 0;
    of_mean = select(centres, part, 0);
    const V first = centre = io.template fold<Sum>(centres, [=](V x) { return values(x * part); }).at[0];
    const auto sums = fold<Sum>(io, [=](Entry<V> at) {
      const V deviation = at.first - first;
      if constexpr (std::is_void_v<decltype(direction(at))>) {
        return values(deviation * part, deviation * deviation);
      } else {
        return values(deviation * part, deviation * deviation, direction(at), chain(direction(at), deviation));
      }
    });
    const V second = rest = select(centres, sums.at[0], 0);
    const V plain = fma(sums.at[1], part, eps), spread = max(V(eps), plain - second * second);
    const Rescaling<V> again(plain);
    const V scale = again.scale;
    const auto scaled = io.template fold<Sum>(again.is_needed, [=](Entry<V> at) {
      const V deviation = (at.first - first - second) * scale;
      if constexpr (std::is_void_v<decltype(direction(at))>) {
        return values(deviation * deviation);
      } else {
        return values(deviation * deviation, chain(direction(at), deviation));
      }
    });
    const V root = 1 / sqrt(select(again.is_needed, fma(scaled.at[0], part, eps * scale * scale), spread));
    inverse = scale * root;
    if constexpr (decltype(sums)::kCount > 2)
      sum = sums.at[2], dot = chain(select(again.is_needed, scaled.at[1], sums.at[3] - chain(sum, second)), root);
  }

  GRADOPS_INLINE V standard(V x) const { return (x - centre - rest) * inverse; }
};

// The Jacobian times a direction d, which is r (d - mean(d) - y mean(d y)), from the sums of d and d y.
template <class V> struct Projection {
  V mean, along;

  GRADOPS_INLINE Projection(const Moments<V>& moments, V sum, V dot)
      : mean(select(moments.of_mean == 0, 0, sum * moments.of_mean)), along(dot * moments.share) {}
  GRADOPS_INLINE V operator()(V d, V y, V inverse) const { return chain(d - mean - chain(along, y), inverse); }
};

struct InverseDeviation {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const Moments<V> moments(io);
    io.store(moments.inverse, 0);
    io.store(moments.centre + moments.rest, 1);
  }
};

struct Standardize {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const Moments<V> moments(io);
    io.map([=](V x) { return values(moments.standard(x)); });
  }
};

// x, weight, bias
struct StandardizeAffine {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const Moments<V> moments(io);
    io.map([=](V x, V weight, V bias) { return values(fma(moments.standard(x), weight, bias)); });
  }
};

// x, grad, weight -> the gradient of x, and the terms of that of the weight
struct StandardizeAffineBackward {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const Moments<V> moments(io, [](Entry<V> at) { return chain(at.second, at.third); });
    const Projection<V> project(moments, moments.sum, moments.dot);
    io.map([=](V x, V grad, V weight) {
      const V y = moments.standard(x);
      return values(project(chain(grad, weight), y, moments.inverse), chain(grad, y));
    });
  }
};

// x, d -> J d
struct StandardizeChange {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const Moments<V> moments(io, [](Entry<V> at) { return at.second; });
    const Projection<V> project(moments, moments.sum, moments.dot);
    io.map([=](V x, V d) { return values(project(d, moments.standard(x), moments.inverse)); });
  }
};

// x, d, h -> the gradients of h . J d in x and in d
struct StandardizeCurvature {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const Moments<V> moments(io, [](Entry<V> at) { return at.second; });
    const V r = moments.inverse;
    const Projection<V> of_d(moments, moments.sum, moments.dot);
    const auto sums = fold<Sum>(io, [=](V x, V d, V h) {
      const V y = moments.standard(x);
      return values(h, chain(h, y), chain(h, of_d(d, y, r)));
    });
    const Projection<V> of_h(moments, sums.at[0], sums.at[1]);
    const V both = moments.share * sums.at[2];
    io.map([=](V x, V d, V h) {
      const V y = moments.standard(x), change = of_h(h, y, r);
      const V sum = chain(both, y) + chain(of_h.along, of_d(d, y, r)) + chain(of_d.along, change);
      return values(-chain(sum, r), change);
    });
  }
};

using standardize_algorithms = List<InverseDeviation, Standardize, StandardizeAffine, StandardizeAffineBackward,
                                    StandardizeChange, StandardizeCurvature>;

}  // namespace gradops::kernels::rows
