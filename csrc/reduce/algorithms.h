// The reductions, each written for one row. A back end's Io has
//   fold<Op>(wanted, f)   the Sum or the Max of the Values f(a, b) over the elements a and b of the two input rows.
//                         It may be skipped in the lanes where the mask `wanted` does not hold;
//   map(f)                which writes the Values f(a, b) to the output rows;
//   number(), store(y)    the input and the output that have one number a row.
// An algorithm always asks for the same folds, which `kFolds` lists by their letter and their count of values: a GPU
// needs a launch for each. docs/reductions.md has the formulas.
#pragma once

#include "math/exp.h"
#include "math/inverse_trig.h"
#include "math/log.h"
#include "math/plane.h"
#include "reduce/folds.h"
#include "reduce/row_plan.h"

#define GRADOPS_REDUCTION template <class V, class Io> GRADOPS_INLINE static void

namespace gradops::reduce {

template <class Io>
concept RowIo = requires { typename Io::V; };

template <class Op, class Io, class F> GRADOPS_INLINE auto fold(Io& io, F f) {
  return io.template fold<Op>(typename Io::V(0) == 0, f);
}

// The zero rule.
template <class V> GRADOPS_INLINE V times(V grad, V slope) { return select(grad != 0, grad * slope, 0); }

// The Euclidean length root / scale of the row that get(a, b) gives. It takes the folds "s1s1".
template <class V> struct Length {
  V root, divisor, scale, inverse_scale;

  // Each square loses at most half a subnormal, which 2^36 of them cannot make felt in a sum over `small`. Scaling up
  // makes the smallest subnormal's square normal, and scaling down leaves room for 2^31 squares of the largest number.
  template <class Io, class Get> GRADOPS_INLINE Length(Io& io, Get get) {
    constexpr double small = math::by_type<V>(0x1p-90, 0x1p-900), up = math::by_type<V>(0x1p100, 0x1p600),
                     down = math::by_type<V>(0x1p-80, 0x1p-600);
    const auto square = [](V x) { return values(x * x); };
    const V plain = fold<Sum>(io, [=](V a, V b) { return square(get(a, b)); }).at[0];
    const auto is_small = plain<small, is_large = plain> V::huge;
    const V factor = scale = select(is_small, up, select(is_large, down, 1));
    inverse_scale = select(is_small, 1 / up, select(is_large, 1 / down, 1));
    const V scaled =
        io.template fold<Sum>(is_small | is_large, [=](V a, V b) { return square(get(a, b) * factor); }).at[0];
    root = sqrt(select(is_small | is_large, scaled, plain));
    divisor = select(root == 0, 1, root);
  }
  template <RowIo Io> GRADOPS_INLINE explicit Length(Io& io) : Length(io, [](V x, V) { return x; }) {}

  GRADOPS_INLINE V value() const { return root * inverse_scale; }
  // An element of the unit vector, or of the zero vector.
  GRADOPS_INLINE V unit(V x) const { return x * scale / divisor; }
};

struct Norm {
  static constexpr const char* kFolds = "s1s1";
  GRADOPS_REDUCTION run(Io& io) { io.store(Length<V>(io).value()); }
};

struct NormBackward : Norm {
  GRADOPS_REDUCTION run(Io& io) {
    const Length<V> length(io);
    const V grad = io.number();
    io.map([=](V x, V) { return values(times(grad, length.unit(x))); });
  }
};

struct Normalize : Norm {
  GRADOPS_REDUCTION run(Io& io) {
    const Length<V> length(io);
    io.map([=](V x, V) { return values(length.unit(x)); });
  }
};

// The rows are x and grad. In a dominant element y of the unit vector, 1 - y^2 is the sum of the other squares.
struct NormalizeBackward {
  static constexpr const char* kFolds = "s1s1s3";
  GRADOPS_REDUCTION run(Io& io) {
    const Length<V> length(io);
    const auto sums = fold<Sum>(io, [=](V x, V grad) {
      const V y = length.unit(x), minor = select(abs(y) > kDominant, 0, y);
      return values(times(grad, y), times(grad, minor), minor * minor);
    });
    const V factor = select(length.root == 0, 0, 1 / length.divisor);
    io.map([=](V x, V grad) {
      const V y = length.unit(x);
      const auto dominant = abs(y) > kDominant;
      const V across = select(dominant, grad * sums.at[2], grad) - times(select(dominant, sums.at[1], sums.at[0]), y);
      return values(times(across, factor) * length.scale);
    });
  }
};

// The sum of exp(x - top) is 1 + excess. Counting the largest terms apart keeps a small excess exact, and gives equal
// infinities equal shares.
template <class V> struct Exponentials {
  V top, excess;

  template <RowIo Io> GRADOPS_INLINE explicit Exponentials(Io& io) {
    const V largest = top = fold<Max>(io, [](V x, V) { return values(x); }).at[0];
    const auto sums = fold<Sum>(io, [=](V x, V) {
      return values(select(x == largest, 0, math::decay(largest - x).value()), select(x == largest, 1, 0));
    });
    excess = sums.at[0] + (sums.at[1] - 1);
  }

  template <class Io> GRADOPS_INLINE void write_softmax_times(Io& io, V grad) const {
    const V largest = top, share = 1 / (1 + excess);
    io.map([=](V x, V) {
      return values(times(grad, select(x == largest, share, math::decay(math::exact_sum(x, -largest)).times(share))));
    });
  }
};

struct Logsumexp {
  static constexpr const char* kFolds = "m1s2";
  GRADOPS_REDUCTION run(Io& io) {
    const Exponentials<V> sum(io);
    io.store(sum.top + math::log1p(sum.excess));
  }
};

struct LogsumexpBackward : Logsumexp {
  GRADOPS_REDUCTION run(Io& io) { Exponentials<V>(io).write_softmax_times(io, io.number()); }
};

struct Softmax : Logsumexp {
  GRADOPS_REDUCTION run(Io& io) { Exponentials<V>(io).write_softmax_times(io, V(1)); }
};

// The part of v at right angles to u, times u's largest element, for both scaled to a size near 1. Normalising first
// would round the vectors apart. One step of elimination with exact products gives 0 if they are parallel, and leaves
// a vector at an angle of at least 1 / sqrt(length) to u, from which a plain projection loses little.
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
  // The scaled v is `run` along u, and this far beside it.
  GRADOPS_INLINE V rise(const Length<V>& length) const { return length.value() / select(u_pivot == 0, 1, u_pivot); }
};

struct Angle {
  static constexpr const char* kFolds = "m2m1s3s1s1";
  GRADOPS_REDUCTION run(Io& io) {
    const Rejection<V> rejection(io);
    io.store(math::atan2(rejection.rise(Length<V>(io, rejection)), rejection.run));
  }
};

// Turning u towards v closes the angle.
template <class V> GRADOPS_INLINE V slope_in_u(const Rejection<V>& rejection, V across) {
  return -across / rejection.u_length * rejection.u_scale;
}

struct AngleSlope : Angle {
  GRADOPS_REDUCTION run(Io& io) {
    const Rejection<V> rejection(io);
    const Length<V> length(io, rejection);
    io.map([=](V u, V v) { return values(slope_in_u(rejection, length.unit(rejection(u, v)))); });
  }
};

struct AngleBackward : Angle {
  GRADOPS_REDUCTION run(Io& io) {
    const Rejection<V> rejection(io);
    const Length<V> length(io, rejection);
    const math::Point<V> turn = math::over_length<2, V>({rejection.run, rejection.rise(length)});  // (cos, sin) / |v|
    const V grad = io.number(), back = turn.y / rejection.u_length;
    io.map([=](V u, V v) {
      const V across = length.unit(rejection(u, v));
      return values(times(grad, slope_in_u(rejection, across)),
                    times(grad, fma(turn.x, across, -back * (u * rejection.u_scale)) * rejection.v_scale));
    });
  }
};

// Calls Launch::run<Algorithm, T>(arguments...) for a plan's algorithm, and the type that it computes in.
template <class Launch, class... Arguments> void launch(const Plan& plan, Arguments... arguments) {
#define GRADOPS_CASE(name)                                                                      \
  case Algorithm::k##name:                                                                      \
    return plan.type == Type::kFloat64 ? Launch::template run<name, double>(plan, arguments...) \
                                       : Launch::template run<name, float>(plan, arguments...);
  switch (plan.algorithm) { GRADOPS_FOR_EACH_REDUCTION(GRADOPS_CASE) }
#undef GRADOPS_CASE
}

}  // namespace gradops::reduce
