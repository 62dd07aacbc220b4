// Seeded inputs and parameters for a probe.
#pragma once

#include <bit>
#include <cmath>
#include <initializer_list>
#include <limits>
#include <random>

#include "probes.h"

namespace gradops::ptx_check {

template <class T> class Inputs {
 public:
  void draw(const Probe& probe, T* inputs, double* parameters) {
    const int first = probe.grad_mask != rules::kForward;
    for (int k = first; k < probe.input_count; ++k) {
      inputs[k] = k > first && below(8) == 0 ? near(inputs[k - 1]) : operand();  // for ties and cancellation
    }
    if constexpr (std::is_floating_point_v<T>) {
      if (first) inputs[0] = gradient();
      for (int k = 0; k < probe.info->parameter_count(); ++k) parameters[k] = parameter(probe.info->parameters[k].kind);
    }
  }

 private:
  using Limits = std::numeric_limits<T>;
  using Word = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  static constexpr int kLeastExponent = Limits::min_exponent - Limits::digits, kMostExponent = Limits::max_exponent - 1;

  // The standard fixes the engine's numbers, but not those of its distributions.
  int below(int count) { return static_cast<int>(random_() % count); }
  int between(int least, int most) { return least + below(most - least + 1); }
  double unit() { return static_cast<double>(random_() >> 11) * 0x1p-53; }
  T one_of(std::initializer_list<T> choices) { return choices.begin()[below(choices.size())]; }
  T with_exponent(int least, int most) {
    const int exponent = between(least, most);
    return std::ldexp(1 + unit(), exponent);
  }
  T either_sign(T x) { return below(2) ? x : -x; }
  // The number itself, or one of its closest neighbours.
  T near(T x) { return std::bit_cast<T>(static_cast<Word>(std::bit_cast<Word>(x) + between(-2, 2))); }

  T special() {
    const T gpu_nan = std::bit_cast<T>(~Word{0} >> 1);
    return one_of({0, 0.5, 1, 2, Limits::denorm_min(), Limits::min(), Limits::epsilon(), Limits::max(),
                   Limits::infinity(), Limits::quiet_NaN(), gpu_nan});
  }

  T magnitude() {
    switch (below(10)) {
      case 0:
        return special();
      case 1:  // poles, zeros and the ends of pieces
        return near(between(1, 64) / T{2});
      case 2:
        return 1 + either_sign(with_exponent(-Limits::digits, -2));
      case 3:
      case 4:
        return unit();
      case 5:
      case 6:
        return with_exponent(kLeastExponent, kMostExponent);
      case 7:  // where a reciprocal or a square leaves the range
        return extreme();
      default:  // up to where an exponential is out of range by the whole range
        return with_exponent(-4, 11);
    }
  }

  T extreme() {
    return below(2) ? with_exponent(kLeastExponent, Limits::min_exponent + 8)
                    : with_exponent(kMostExponent - 8, kMostExponent);
  }

  T operand() {
    if constexpr (std::is_integral_v<T>) {
      if (below(4) == 0) return one_of({0, 1, -1, 63, 64, INT32_MIN, UINT32_MAX, Limits::min(), Limits::max()});
      const int shift = below(64);
      return static_cast<T>(random_()) >> shift;
    } else {
      const T x = magnitude();
      return below(4) ? x : -x;  // many rules take only positive numbers
    }
  }

  // An extreme one pulls a slope that overflows or underflows back into range.
  T gradient() { return either_sign(below(2) ? extreme() : magnitude()); }

  // What ops/pointwise/parameters.cpp lets through. It is a double, whatever T is.
  double parameter(rules::Parameter::Kind kind) {
    using rules::Parameter;
    for (;;) {
      const double x = below(2) ? either_sign(magnitude()) : 4 * unit();
      switch (kind) {
        case Parameter::kChoice:
          return below(2);
        case Parameter::kOrder:  // a high one is slow
          return between(0, below(32) ? 4 : rules::kHighestOrder);
        case Parameter::kFactor:
        case Parameter::kLowerBound:
        case Parameter::kUpperBound:
          return x;
        case Parameter::kFinite:
          if (std::isfinite(x)) return x;
          break;
        case Parameter::kPositive:
          if (std::isfinite(x) && x > 0) return x;
          break;
        case Parameter::kNonNegative:
          if (std::isfinite(x) && x >= 0) return x;
          break;
        case Parameter::kNonZero:
          if (std::isfinite(x) && x != 0) return x;
          break;
      }
    }
  }

  std::mt19937_64 random_{1};
};

}  // namespace gradops::ptx_check
