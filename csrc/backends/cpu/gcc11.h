// The __builtin_shufflevector that GCC 11 lacks. CMake puts this before each kernel's source, for that compiler alone.
#pragma once

#include <type_traits>

namespace gradops::backends::cpu {

// Static, so that the linker never takes the copy of another instruction set.
template <int... kIndex, class Vector> [[gnu::always_inline]] static inline auto shuffle(Vector a, Vector b) {
  using Element = std::remove_cvref_t<decltype(a[0])>;
  constexpr int kLanes = sizeof(Vector) / sizeof(Element);
  if constexpr (sizeof...(kIndex) == kLanes) {
    return __builtin_shuffle(a, b, decltype(a < b){kIndex...});
  } else {
    typedef Element Result __attribute__((vector_size(sizeof...(kIndex) * sizeof(Element))));
    return Result{(kIndex < kLanes ? a : b)[kIndex % kLanes]...};
  }
}

}  // namespace gradops::backends::cpu

#define __builtin_shufflevector(a, b, ...) ::gradops::backends::cpu::shuffle<__VA_ARGS__>(a, b)
