// The types of elements that kernels know, and the C++ types that store them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "math/config.h"

namespace gradops::kernels {

// Of a row op or a matrix op.
constexpr int kMostOptions = 4;

enum class Type : uint8_t {
  kBool,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64
};

// Calls visit with a null pointer to the type's storage. Each back end brings its own 16-bit types.
template <class Float16, class BFloat16, class Visit> GRADOPS_INLINE auto with_element(Type type, Visit visit) {
#define GRADOPS_CASE(name, Element) \
  case Type::name:                  \
    return visit(static_cast<Element*>(nullptr))
  switch (type) {
    GRADOPS_CASE(kBool, bool);
    GRADOPS_CASE(kUInt8, uint8_t);
    GRADOPS_CASE(kUInt16, uint16_t);
    GRADOPS_CASE(kUInt32, uint32_t);
    GRADOPS_CASE(kUInt64, uint64_t);
    GRADOPS_CASE(kInt8, int8_t);
    GRADOPS_CASE(kInt16, int16_t);
    GRADOPS_CASE(kInt32, int32_t);
    GRADOPS_CASE(kInt64, int64_t);
    GRADOPS_CASE(kFloat16, Float16);
    GRADOPS_CASE(kBFloat16, BFloat16);
    GRADOPS_CASE(kFloat32, float);
    default:
      return visit(static_cast<double*>(nullptr));
  }
#undef GRADOPS_CASE
}

template <class T>
constexpr Type kTypeOf = std::is_same_v<T, float>    ? Type::kFloat32
                         : std::is_same_v<T, double> ? Type::kFloat64
                                                     : Type::kInt64;

GRADOPS_INLINE constexpr int size_of(Type type) {
  if (type == Type::kFloat64 || type == Type::kInt64 || type == Type::kUInt64) return 8;
  if (type == Type::kFloat32 || type == Type::kInt32 || type == Type::kUInt32) return 4;
  return type == Type::kBool || type == Type::kInt8 || type == Type::kUInt8 ? 1 : 2;
}

// The type that a kernel computes in. kHalf is float32 with shorter polynomials, for results that are rounded to 16
// bits.
enum Precision : int { kSingle, kDouble, kInteger, kHalf, kPrecisions };

constexpr bool is_half(Type type) { return type == Type::kFloat16 || type == Type::kBFloat16; }

constexpr Precision precision_of(Type output) {
  return output == Type::kFloat64 ? kDouble : output >= Type::kFloat16 ? kSingle : kInteger;
}

}  // namespace gradops::kernels
