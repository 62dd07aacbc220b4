// The sums over a broadcast operand's gradient. Compiled once for each instruction set.
#include <cstring>

#include "backends/cpu/kernels.h"
#include "math/wide.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {
namespace {

using V = math::Number<double, 1>;
using Raw = V::R::Raw;
typedef float Narrow __attribute__((vector_size(sizeof(Raw) / 2), aligned(1), may_alias));

GRADOPS_INLINE Raw widen(const float* from) {
#if defined(GRADOPS_TARGET_avx512)  // GCC 12 would convert each half by itself
  return _mm512_maskz_cvtps_pd(0xff, _mm256_loadu_ps(from));
#elif defined(GRADOPS_TARGET_avx2)
  return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
  return __builtin_convertvector(*reinterpret_cast<const Narrow*>(from), Raw);
#endif
}

void add_floats(const float* terms, double* sums, int64_t count, bool is_first) {
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + V::lanes <= count; i += V::lanes) {
    V::R::store(sums + i, is_first ? widen(terms + i) : V::R::load(sums + i) + widen(terms + i));
  }
  for (; i < count; ++i) sums[i] = is_first ? terms[i] : sums[i] + terms[i];
}

void add_doubles(const double* terms, double* sums, double* errors, int64_t count) {
  const auto add = [](const double* term, double* sum, double* error) {
    const math::Wide<V> total = math::exact_sum(V::load(sum), V::load(term));
    total.high.store(sum);
    (V::load(error) + select(math::is_finite(total.low), total.low, 0)).store(error);
  };
  int64_t i = 0;
  for (; i + V::lanes <= count; i += V::lanes) add(terms + i, sums + i, errors + i);
  if (i == count) return;
  double rest[V::lanes] = {};  // the other two arrays are whole registers long
  std::memcpy(rest, terms + i, (count - i) * sizeof(double));
  add(rest, sums + i, errors + i);
}

GRADOPS_INLINE Raw widen(const double* from) { return V::R::load(from); }

// Eight running sums, and then their halves, in registers of any width.
template <class T> GRADOPS_INLINE double sum_of_long_row(const T* row, int64_t length) {
  constexpr int registers = 8 / V::lanes;
  Raw sums[registers];
  GRADOPS_ALWAYS_UNROLL
  for (int k = 0; k < registers; ++k) sums[k] = widen(row + k * V::lanes);
  int64_t i = 8;
  for (; i + 8 <= length; i += 8) {
    GRADOPS_ALWAYS_UNROLL
    for (int k = 0; k < registers; ++k) sums[k] += widen(row + i + k * V::lanes);
  }
#if defined(GRADOPS_TARGET_avx512)
  const auto four =
      __builtin_shufflevector(sums[0], sums[0], 0, 1, 2, 3) + __builtin_shufflevector(sums[0], sums[0], 4, 5, 6, 7);
#elif defined(GRADOPS_TARGET_avx2)
  const auto four = sums[0] + sums[1];
#else
  const auto four = __builtin_shufflevector(sums[0] + sums[2], sums[1] + sums[3], 0, 1, 2, 3);
#endif
  const auto two = __builtin_shufflevector(four, four, 0, 1) + __builtin_shufflevector(four, four, 2, 3);
  double total = two[0] + two[1];
  for (; i < length; ++i) total += row[i];
  return total;
}

// kLength is the length, or 0 for any.
template <int64_t kLength, class T> void sum_short_rows(const T* terms, double* sums, int64_t rows, int64_t given) {
  const int64_t length = kLength ? kLength : given;
#pragma GCC unroll 4
  for (int64_t r = 0; r < rows; ++r) {
    double total = terms[r * length];
    GRADOPS_ALWAYS_UNROLL
    for (int64_t i = 1; i < length; ++i) total += terms[r * length + i];
    sums[r] = total;
  }
}

template <class T> void sum_rows(const T* terms, double* sums, int64_t rows, int64_t length) {
  if (length == 2) return sum_short_rows<2>(terms, sums, rows, length);
  if (length == 3) return sum_short_rows<3>(terms, sums, rows, length);
  if (length < 8) return sum_short_rows<0>(terms, sums, rows, length);
  for (int64_t r = 0; r < rows; ++r) sums[r] = sum_of_long_row(terms + r * length, length);
}

GRADOPS_INLINE void add_to(double* sums, const double* terms, int64_t count) {
  int64_t i = 0;
  for (; i + V::lanes <= count; i += V::lanes) (V::load(sums + i) + V::load(terms + i)).store(sums + i);
  for (; i < count; ++i) sums[i] += terms[i];
}

void fold(double* array, int64_t outer, int64_t length, int64_t inner) {
  if (inner == 1) return sum_rows(array, array, outer, length);
  for (int64_t r = 0; r < outer; ++r) {
    double* block = array + r * length * inner;
    if (length * inner < 32) {  // too few for a register
      for (int64_t i = 0; i < inner; ++i) {
        double total = block[i];
        for (int64_t k = 1; k < length; ++k) total += block[k * inner + i];
        array[r * inner + i] = total;
      }
      continue;
    }
    for (int64_t left = length; left > 1; left -= left / 2) {
      add_to(block, block + (left - left / 2) * inner, left / 2 * inner);
    }
    std::memmove(array + r * inner, block, inner * sizeof(double));
  }
}

}  // namespace

constinit const Sums kSums{add_floats, add_doubles, fold, sum_rows<float>};

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
