// The constants of the two IEEE formats that kernels compute in.
#pragma once

#include <cstdint>

namespace gradops::math {

template <class T> struct Format;

template <> struct Format<float> {
  using Word = uint32_t;
  static constexpr int width = 32, fraction_bits = 23, bias = 127;
  static constexpr double epsilon = 0x1p-23, tiny = 0x1p-126, huge = 0x1.fffffep127;
};

template <> struct Format<double> {
  using Word = uint64_t;
  static constexpr int width = 64, fraction_bits = 52, bias = 1023;
  static constexpr double epsilon = 0x1p-52, tiny = 0x1p-1022, huge = 0x1.fffffffffffffp1023;
};

constexpr double kInfinity = __builtin_huge_val();
constexpr double kNan = __builtin_nan("");

}  // namespace gradops::math
