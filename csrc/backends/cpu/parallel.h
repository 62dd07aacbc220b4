// at::parallel_for, on torch's own OpenMP threads whichever compiler builds it.
#pragma once

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>
#include <exception>

// What GCC makes of `#pragma omp parallel`. Clang would call libomp, a second runtime beside torch's libgomp.
// The runtimes of GCC, LLVM and Intel all have these, and the loader finds them in the one that torch links.
extern "C" {
void GOMP_parallel(void (*body)(void*), void* context, unsigned threads, unsigned flags);
int omp_get_num_threads() noexcept;
int omp_get_thread_num() noexcept;
}

namespace gradops::backends::cpu {

// Calls f(begin, end) for parts of [0, count), which it cuts as at::parallel_for does.
template <class F> void parallel_for(int64_t count, int64_t grain, const F& f) {
#if AT_PARALLEL_OPENMP
  if (count <= 0) return;
  grain = std::max<int64_t>(grain, 1);
  if (count <= grain || at::in_parallel_region() || at::get_num_threads() == 1) return f(0, count);
  std::atomic_flag has_failed;
  std::exception_ptr error;
  auto run_share = [&] {
    const int64_t share = at::divup(count, std::min<int64_t>(omp_get_num_threads(), at::divup(count, grain)));
    const int64_t begin = omp_get_thread_num() * share;
    try {
      if (begin < count) f(begin, std::min(count, begin + share));
    } catch (...) {
      if (!has_failed.test_and_set()) error = std::current_exception();
    }
  };
  // 0 asks for all threads, as torch does: libgomp would end those that a smaller team leaves out.
  GOMP_parallel([](void* context) { (*static_cast<decltype(run_share)*>(context))(); }, &run_share, 0, 0);
  if (error) std::rethrow_exception(error);
#else
  at::parallel_for(0, count, grain, f);  // this torch has a pool of its own
#endif
}

}  // namespace gradops::backends::cpu
