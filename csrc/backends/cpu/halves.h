// Conversions between float32 and the 16-bit types, in registers.
#pragma once

#include "backends/cpu/kernels.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {

using Floats = math::Register<float>::Raw;
using Words = math::Register<float>::Bits;
constexpr int kFloatLanes = sizeof(Floats) / sizeof(float);
typedef uint16_t Halves __attribute__((vector_size(2 * kFloatLanes)));

#if defined(GRADOPS_TARGET_avx512)
GRADOPS_INLINE Words extend(Halves x) { return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)x); }
GRADOPS_INLINE Floats from_float16(Halves x) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)x); }
GRADOPS_INLINE Halves to_float16(Floats x) {
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
}
#elif defined(GRADOPS_TARGET_avx2)
GRADOPS_INLINE Words extend(Halves x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
GRADOPS_INLINE Floats from_float16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
GRADOPS_INLINE Halves to_float16(Floats x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__aarch64__)
GRADOPS_INLINE Words extend(Halves x) { return vmovl_u16(x); }
GRADOPS_INLINE Floats from_float16(Halves x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
GRADOPS_INLINE Halves to_float16(Floats x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }
#else
GRADOPS_INLINE Words extend(Halves x) { return __builtin_convertvector(x, Words); }

// The exponents' biases differ by 112.
GRADOPS_INLINE Floats from_float16(Halves x) {
  const Words bits = extend(x), size = (bits & 0x7fff) << 13;
  const Words subnormal = (Words)((Floats)(size + (113 << 23)) - 0x1p-14f);
  const Words wide = size >= (31 << 23) ? size | (255 << 23) : size < (1 << 23) ? subnormal : size + (112 << 23);
  return (Floats)(wide | (bits & 0x8000) << 16);
}

GRADOPS_INLINE Halves to_float16(Floats x) {
  const Words size = (Words)x & 0x7fffffff;
  const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words subnormal = (Words)((Floats)size + 0.5f) & 0x7ff;  // the last place of 0.5 is float16's smallest number
  const Words beyond = size > (255 << 23) ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words narrow = size >= (143 << 23) ? beyond : size < (113 << 23) ? subnormal : normal;
  return __builtin_convertvector(narrow | ((Words)x >> 16 & 0x8000), Halves);
}
#endif

GRADOPS_INLINE Floats from_bfloat16(Halves x) { return (Floats)(extend(x) << 16); }

// Rounds to the nearest, or to even, in the upper 16 bits. Arithmetic leaves a NaN with a bit set there.
GRADOPS_INLINE Words rounded_bits(Floats x) {
  const Words bits = (Words)x;
#if defined(GRADOPS_TARGET_avx512)
  const __mmask16 is_odd = _mm512_test_epi32_mask((__m512i)bits, _mm512_set1_epi32(0x10000));
  const __m512i half = _mm512_mask_blend_epi32(is_odd, _mm512_set1_epi32(0x7fff), _mm512_set1_epi32(0x8000));
  return (Words)_mm512_mask_add_epi32((__m512i)bits, _mm512_cmp_ps_mask(x, x, _CMP_ORD_Q), (__m512i)bits, half);
#else
  return bits + ((0x7fff + (bits >> 16 & 1)) & (Words)(x == x));
#endif
}

GRADOPS_INLINE Halves to_bfloat16(Floats x) { return __builtin_convertvector(rounded_bits(x) >> 16, Halves); }

// The bfloat16s of two registers, taking turns.
GRADOPS_INLINE Words to_bfloat16_pairs(Floats even, Floats odd) {
#if defined(GRADOPS_TARGET_avx2)  // rounds both at once, in two thirds of the instructions
  const __m256i one = _mm256_set1_epi16(1), kept = _mm256_blend_epi16((__m256i)((Words)even >> 16), (__m256i)odd, 0xaa),
                cut = _mm256_blend_epi16((__m256i)even, (__m256i)((Words)odd << 16), 0xaa);
  const __m256i carry = _mm256_min_epu16(_mm256_subs_epu16(cut | (kept & one), _mm256_set1_epi16(-0x8000)), one);
  return (Words)_mm256_max_epi16(_mm256_adds_epu16(kept, carry), kept);  // no carry leaves a NaN, of either sign
#else
  return rounded_bits(even) >> 16 | (rounded_bits(odd) & 0xffff0000);
#endif
}

template <class Vector> GRADOPS_INLINE Vector load_vector(const char* from) {
  Vector x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

template <class Vector> GRADOPS_INLINE void store_vector(Vector x, char* to) { __builtin_memcpy(to, &x, sizeof x); }

// The order of the lanes is that of store_halves, and no other: one register of a pair takes the even bfloat16s and one
// the odd, which needs no shuffle.
GRADOPS_INLINE math::HalfNumber load_halves(const char* from, bool is_bfloat16) {
  math::HalfNumber x;
  constexpr int registers = math::kRegistersPerNumber;
  if (!is_bfloat16) {
    GRADOPS_ALWAYS_UNROLL
    for (int k = 0; k < registers; ++k) x.r[k] = from_float16(load_vector<Halves>(from + k * sizeof(Halves)));
  } else if constexpr (registers == 1) {
    x.r[0] = from_bfloat16(load_vector<Halves>(from));
  } else {
    GRADOPS_ALWAYS_UNROLL
    for (int k = 0; k + 1 < registers; k += 2) {
      const Words pairs = load_vector<Words>(from + k * sizeof(Halves));
      x.r[k] = (Floats)(pairs << 16);
      x.r[k + 1] = (Floats)(pairs & 0xffff0000);
    }
  }
  return x;
}

GRADOPS_INLINE void store_halves(math::HalfNumber x, char* to, bool is_bfloat16) {
  constexpr int registers = math::kRegistersPerNumber;
  if (!is_bfloat16) {
    GRADOPS_ALWAYS_UNROLL
    for (int k = 0; k < registers; ++k) store_vector(to_float16(x.r[k]), to + k * sizeof(Halves));
  } else if constexpr (registers == 1) {
    store_vector(to_bfloat16(x.r[0]), to);
  } else {
    GRADOPS_ALWAYS_UNROLL
    for (int k = 0; k + 1 < registers; k += 2) {
      store_vector(to_bfloat16_pairs(x.r[k], x.r[k + 1]), to + k * sizeof(Halves));
    }
  }
}

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
