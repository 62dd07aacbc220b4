// Shares matrix products among torch's threads. Their number does not change the order of any sum.
#include "backends/cpu/parallel.h"
#include "backends/cpu/run.h"
#include "backends/cpu/targets.h"

namespace gradops::backends::cpu {
namespace {

constexpr int64_t kGrain = 1 << 19;  // multiplications: some microseconds, which waking a thread costs
constexpr int64_t kMostLanes = 16, kRows = 24, kColumns = 64;  // whole tiles on any instruction set
constexpr int64_t kLeastTerms = 512, kMostParts = 32, kMostSums = 1 << 14;

template <class T> void multiply(const Product<T>& x) {
  const Products& all = (is_simulating() ? available_targets()[0] : current_target()).products;
  std::get<void (*)(const Product<T>&)>(std::tuple(all.of_floats, all.of_doubles))(x);
}

template <class T> int64_t work_of(const Product<T>& x) { return x.m * x.k * std::max(x.n, kMostLanes); }

// For a small c. With few columns most lanes would idle, so it then computes the transpose.
template <class T> void share_terms(const Product<T>& x) {
  const bool turns = x.a.row_step == 1 && x.n < kMostLanes && 2 * x.n <= x.m && !x.addend.data;
  const int64_t terms = std::max(kLeastTerms, at::divup(x.k, kMostParts)), parts = at::divup(x.k, terms),
                size = x.m * x.n;
  const auto sums = std::make_unique_for_overwrite<T[]>(parts * size);
  parallel_for(parts, kGrain * parts / work_of(x) + 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const int64_t first = part * terms, count = std::min(terms, x.k - first);
      const auto a = x.a.from(0, first), b = x.b.from(first, 0), addend = part == 0 ? x.addend : decltype(a){};
      multiply(turns ? Product<T>{b.transposed(), a.transposed(), {}, &sums[part * size], x.m, x.n, count, x.m}
                     : Product<T>{a, b, addend, &sums[part * size], x.n, x.m, count, x.n});
    }
  });
  T* total = sums.get();
  for (int64_t part = 1; part < parts; ++part) {
#pragma omp simd
    for (int64_t i = 0; i < size; ++i) total[i] += total[part * size + i];
  }
  if (!turns) return void(std::copy_n(total, size, x.c));
  for (int64_t i = 0; i < x.m; ++i) {
    for (int64_t j = 0; j < x.n; ++j) x.c[i * x.n + j] = total[j * x.m + i];
  }
}

template <class T> void share(const Product<T>& x) {
  if (x.m * x.n <= kMostSums && x.k >= 2 * kLeastTerms && x.k > x.m) return share_terms(x);
  if (work_of(x) <= kGrain) return multiply(x);
  const bool by_rows = x.m >= x.n;
  const int64_t unit = by_rows ? kRows : kColumns, size = by_rows ? x.m : x.n, units = at::divup(size, unit);
  parallel_for(units, kGrain * units / work_of(x) + 1, [&](int64_t begin, int64_t end) {
    // Each panel of b passes over the rows of a, so those are taken as many at a time as stay in the L2 cache.
    const int64_t last = std::min(end * unit, size), together = by_rows ? ((1 << 16) / x.k / unit + 8) * unit : size;
    for (int64_t first = begin * unit; first < last; first += together) {
      const int64_t count = std::min(together, last - first);
      multiply(by_rows ? x.part(first, 0, count, x.n) : x.part(0, first, x.m, count));
    }
  });
}

}  // namespace

template <class T> void run(const Product<T>& first, int64_t batch, int64_t a_step, int64_t b_step) {
  const int64_t grain = batch < at::get_num_threads() ? batch : kGrain / work_of(first) + 1;
  parallel_for(batch, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      Product<T> x = first;
      x.a.data += i * a_step, x.b.data += i * b_step, x.c += i * x.m * x.n;
      share(x);
    }
  });
}
template void run(const Product<float>&, int64_t, int64_t, int64_t);
template void run(const Product<double>&, int64_t, int64_t, int64_t);

}  // namespace gradops::backends::cpu
