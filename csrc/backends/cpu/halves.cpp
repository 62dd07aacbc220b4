// Conversions between float32 and the 16-bit types, compiled once for each instruction set.
#include <cstring>

#include "backends/cpu/kernels.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {
namespace {

using Floats = math::Register<float>::Raw;
using Words = math::Register<float>::Bits;
constexpr int kLanes = sizeof(Floats) / sizeof(float);
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

#if defined(GRADOPS_TARGET_avx512)
Words extend(Halves x) { return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)x); }
Floats from_float16(Halves x) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)x); }
Halves to_float16(Floats x) { return (Halves)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(GRADOPS_TARGET_avx2)
Words extend(Halves x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
Floats from_float16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
Halves to_float16(Floats x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#else
Words extend(Halves x) { return __builtin_convertvector(x, Words); }

// The exponents' biases differ by 112.
Floats from_float16(Halves x) {
  const Words bits = extend(x), size = (bits & 0x7fff) << 13;
  const Words subnormal = (Words)((Floats)(size + (113 << 23)) - 0x1p-14f);
  const Words wide = size >= (31 << 23) ? size | (255 << 23) : size < (1 << 23) ? subnormal : size + (112 << 23);
  return (Floats)(wide | (bits & 0x8000) << 16);
}

Halves to_float16(Floats x) {
  const Words size = (Words)x & 0x7fffffff;
  const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words subnormal = (Words)((Floats)size + 0.5f) & 0x7ff;  // the last place of 0.5 is float16's smallest number
  const Words beyond = size > (255 << 23) ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words narrow = size >= (143 << 23) ? beyond : size < (113 << 23) ? subnormal : normal;
  return __builtin_convertvector(narrow | ((Words)x >> 16 & 0x8000), Halves);
}
#endif

Floats from_bfloat16(Halves x) { return (Floats)(extend(x) << 16); }

Halves to_bfloat16(Floats x) {
  const Words bits = (Words)x, nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(x == x ? nearest_even : Words{} + 0x7fc0, Halves);
}

template <class FromVector, auto kConvert, class From, class To> void convert(const From* from, To* to, int64_t count) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; i += kLanes) {
    FromVector x;
    std::memcpy(&x, from + i, sizeof x);
    const auto y = kConvert(x);
    std::memcpy(to + i, &y, sizeof y);
  }
}

}  // namespace

constinit const HalfConversions kFloat16{convert<Halves, from_float16>, convert<Floats, to_float16>};
constinit const HalfConversions kBFloat16{convert<Halves, from_bfloat16>, convert<Floats, to_bfloat16>};

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
