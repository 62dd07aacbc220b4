// The sums over a broadcast operand's gradient. Compiled once for each instruction set.
#include <algorithm>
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

template <int kLayers> void add_layers(const float* terms, double* sums, int64_t count) {
  const auto add = [&](int64_t i, auto sum, auto load) GRADOPS_LAMBDA {
    auto total = load(terms + i);
    GRADOPS_ALWAYS_UNROLL
    for (int layer = 1; layer < kLayers; ++layer) total += load(terms + layer * count + i);
    return sum + total;
  };
  const auto load = [](const float* from) GRADOPS_LAMBDA { return widen(from); };
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + V::lanes <= count; i += V::lanes) V::R::store(sums + i, add(i, V::R::load(sums + i), load));
  for (; i < count; ++i) sums[i] = add(i, sums[i], [](const float* from) -> double { return *from; });
}

// Loading and storing a sum costs more than an addition, so add kLayersTogether periods of terms per store.
void add_floats(const float* terms, int64_t count, double* sums, int64_t period) {
  if (count == kLayersTogether * period) return add_layers<kLayersTogether>(terms, sums, period);
  for (int64_t start = 0; start < count; start += period) {
    add_layers<1>(terms + start, sums, std::min(period, count - start));
  }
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
  double rest[V::lanes] = {};  // the other two arrays are padded to whole registers
  std::memcpy(rest, terms + i, (count - i) * sizeof(double));
  add(rest, sums + i, errors + i);
}

GRADOPS_INLINE Raw widen(const double* from) { return V::R::load(from); }

typedef double Four __attribute__((vector_size(32)));

// The first half of eight running sums, plus the second, from registers of any width.
GRADOPS_INLINE Four halved(const Raw* sums) {
#if defined(GRADOPS_TARGET_avx512)
  return __builtin_shufflevector(sums[0], sums[0], 0, 1, 2, 3) + __builtin_shufflevector(sums[0], sums[0], 4, 5, 6, 7);
#elif defined(GRADOPS_TARGET_avx2)
  return sums[0] + sums[1];
#else
  return __builtin_shufflevector(sums[0] + sums[2], sums[1] + sums[3], 0, 1, 2, 3);
#endif
}

// Each row has eight running sums, which a three-level tree adds up. Four rows share the shuffles of that tree.
template <int kRows, class T> GRADOPS_INLINE void sum_long_rows(const T* terms, double* sums, int64_t length) {
  constexpr int registers = 8 / V::lanes;
  const auto load = [&](int k, int64_t i)
                        GRADOPS_LAMBDA { return widen(terms + k / registers * length + k % registers * V::lanes + i); };
  Raw running[kRows * registers];
  GRADOPS_ALWAYS_UNROLL
  for (int k = 0; k < kRows * registers; ++k) running[k] = load(k, 0);
  int64_t i = 8;
  for (; i + 8 <= length; i += 8) {
    GRADOPS_ALWAYS_UNROLL
    for (int k = 0; k < kRows * registers; ++k) running[k] += load(k, i);
  }
  const auto pair = [&](int first, int second) GRADOPS_LAMBDA {
    const Four a = halved(running + first % kRows * registers), b = halved(running + second % kRows * registers);
    return __builtin_shufflevector(a, b, 0, 1, 4, 5) + __builtin_shufflevector(a, b, 2, 3, 6, 7);
  };
  const Four even = pair(0, 2), odd = pair(1, 3);
  Four totals = __builtin_shufflevector(even, odd, 0, 4, 2, 6) + __builtin_shufflevector(even, odd, 1, 5, 3, 7);
  const int64_t step = kRows > 1 ? length : 0;
  for (; i < length; ++i) totals += Four{terms[i], terms[step + i], terms[2 * step + i], terms[3 * step + i]};
  totals += 0.0;  // turns -0 into +0, as in sum_short_rows
  std::memcpy(sums, &totals, kRows * sizeof(double));
}

// kLength is the length, or 0 for any.
template <int64_t kLength, class T> void sum_short_rows(const T* terms, double* sums, int64_t rows, int64_t given) {
  const int64_t length = kLength ? kLength : given;
#pragma GCC unroll 4
  for (int64_t r = 0; r < rows; ++r) {
    double total = terms[r * length] + 0.0;  // as if the sum started from +0, so it is never -0
    GRADOPS_ALWAYS_UNROLL
    for (int64_t i = 1; i < length; ++i) total += terms[r * length + i];
    sums[r] = total;
  }
}

template <class T> void sum_rows(const T* terms, double* sums, int64_t rows, int64_t length) {
  if (length == 2) return sum_short_rows<2>(terms, sums, rows, length);
  if (length == 3) return sum_short_rows<3>(terms, sums, rows, length);
  if (length < 8) return sum_short_rows<0>(terms, sums, rows, length);
  int64_t r = 0;
  for (; r + 4 <= rows; r += 4) sum_long_rows<4>(terms + r * length, sums + r, length);
  for (; r < rows; ++r) sum_long_rows<1>(terms + r * length, sums + r, length);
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

constinit const Sums kSums{add_floats, add_doubles, fold, {sum_rows<float>, sum_rows<double>}};

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
