// The Euclidean length, and the unit vector. docs/ops.md has the formulas.
#pragma once

#include "kernels/rows/algorithm.h"
#include "kernels/rows/squares.h"

namespace gradops::kernels::rows {

// The Euclidean length root / scale of the row whose elements `get` gives from those of the input rows.
template <class V> struct Length {
  V root, divisor, scale, inverse_scale;

  template <class Io, class Get> GRADOPS_INLINE Length(Io& io, Get get) {
    const V plain = fold<Sum>(io, Squares<Get, false>{get, 1}).at[0];
    const Rescaling<V> again(plain);
    scale = again.scale, inverse_scale = again.inverse_scale;
    const V scaled = io.template fold<Sum>(again.is_needed, Squares<Get, true>{get, scale}).at[0];
    root = sqrt(select(again.is_needed, scaled, plain));
    divisor = select(root == 0, 1, root);
  }
  template <RowIo Io> GRADOPS_INLINE explicit Length(Io& io) : Length(io, [](V x) { return x; }) {}

  GRADOPS_INLINE V value() const { return root * inverse_scale; }
  // An element of the unit vector, or of the zero vector.
  GRADOPS_INLINE V unit(V x) const { return math::moderate_quotient(x * scale, divisor); }

  // Makes unit() divide by at least `floor`. Returns the lanes in which that matters.
  GRADOPS_INLINE typename V::Mask raise_to(V floor) {
    const auto is_short = value() < floor;
    const V for_floor = Rescaling<V>(floor * floor).scale;  // keeps the divisor far from overflow and underflow
    divisor = select(is_short, floor * for_floor, divisor);
    scale = select(is_short, for_floor, scale);
    return is_short;
  }

 private:
  template <class Get, bool kScales> struct Squares {
    Get get;
    V factor;
    template <class... Elements>
      requires std::is_invocable_v<Get, Elements...>
    GRADOPS_INLINE Values<V, 1> operator()(Elements... elements) const {
      const V x = kScales ? get(elements...) * factor : get(elements...);
      return {{x * x}};
    }
  };
};

struct Norm {
  GRADOPS_ROW_ALGORITHM run(Io& io) { io.store(Length<V>(io).value(), 0); }
};

// The option says whether a zero vector drops its gradient, even an infinite one.
struct NormBackward {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const Length<V> length(io);
    const V grad = io.option(0) != 0 ? select(length.root == 0, 0, io.number(0)) : io.number(0);
    io.map([=](V x) { return values(chain(grad, length.unit(x))); });
  }
};

// The option is a lower bound for the divisor.
struct Normalize {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    Length<V> length(io);
    length.raise_to(io.option(0));
    io.map([=](V x) { return values(length.unit(x)); });
  }
};

// Takes x and grad. For a dominant element y of the unit vector, 1 - y^2 is computed as the sum of the other squares,
// to avoid cancellation.
struct NormalizeBackward {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const Length<V> length(io);
    const auto sums = fold<Sum>(io, [=](V x, V grad) {
      const V y = length.unit(x), minor = select(abs(y) > kDominant, 0, y);
      return values(chain(grad, y), chain(grad, minor), minor * minor);
    });
    const V factor = select(length.root == 0, 0, 1 / length.divisor);
    io.map([=](V x, V grad) {
      const V y = length.unit(x);
      const auto dominant = abs(y) > kDominant;
      const V across = select(dominant, grad * sums.at[2], grad) - chain(select(dominant, sums.at[1], sums.at[0]), y);
      return values(chain(across, factor) * length.scale);
    });
  }
};

// The same, using the unit vector rounded to the output's type. The option is the lower bound for the divisor.
struct NormalizeFromOutputBackward {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    Length<V> length(io);
    const auto is_short = length.raise_to(io.option(0));
    // Veltkamp's splitting rounds off the 13 or 16 bits that a half type lacks.
    const V splitter = io.type() == Type::kFloat16 ? 0x1p13 + 1 : io.type() == Type::kBFloat16 ? 0x1p16 + 1 : 2;
    const auto output = [=](V x) {
      const V y = length.unit(x), spread = y * splitter;
      return spread - (spread - y);
    };
    const V sum = fold<Sum>(io, [=](V x, V grad) { return values(chain(grad, output(x))); }).at[0];
    const V along = select(is_short, 0, sum), factor = select((length.root == 0) & ~is_short, 0, 1 / length.divisor);
    io.map([=](V x, V grad) { return values(chain(grad - chain(along, output(x)), factor) * length.scale); });
  }
};

using norm_algorithms = List<Norm, NormBackward, Normalize, NormalizeBackward, NormalizeFromOutputBackward>;

}  // namespace gradops::kernels::rows
