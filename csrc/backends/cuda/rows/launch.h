// Picks the kernel of a row op. Each type in memory has a .cu file of its own, so that they compile side by side.
#pragma once

#include "all_rows.h"
#include "backends/cuda/rows/folding.h"
#include "backends/cuda/rows/scanning.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

template <class Algorithm, class Io, int kThreads> struct RowThread {
  static constexpr int kMostThreads = kThreads;

  GRADOPS_INLINE static void run(const RowWork& work) {
    Io io(work);
    Algorithm::template run<typename Io::V>(io);
  }
  static void start_once(const RowWork& work, const Stream& stream) { start<RowThread>(work, work.grid, stream); }
};

// An Io with no rows, with which the host counts an algorithm's folds and maps. Those never depend on the data.
struct PassCounter {
  using V = math::Number<float>;

  template <class Op, bool kKeeps = false, class Mask, class F> GRADOPS_INLINE auto fold(Mask, F) {
    return ++folds, rows::filled<rows::ValuesOf<V, F>>(1);
  }
  template <class F> GRADOPS_INLINE static F kept(F f) { return f; }
  template <class F> GRADOPS_INLINE void map(F) { maps = true; }
  GRADOPS_INLINE static V number(int) { return 0; }
  GRADOPS_INLINE static V element(V) { return 0; }
  GRADOPS_INLINE static void store(V, int) {}
  GRADOPS_INLINE static double option(int) { return 0; }
  GRADOPS_INLINE static int64_t length() { return 0; }
  GRADOPS_INLINE static Type type() { return Type::kFloat32; }

  int folds = 0;
  bool maps = false;
};

template <class Stored> struct RowLaunch {
  using Full = math::Number<std::conditional_t<std::is_same_v<Stored, double>, double, float>>;

  template <class Algorithm> static void run(const RowPlan& plan, const Stream& stream) {
    const RowWork work = row_work(plan);
    if constexpr (std::is_base_of_v<rows::Scanning, Algorithm>) {  // no HalfNumber: its errors would accumulate
      start_scan(work, stream, RowThread<Algorithm, ScanningLane<Stored, Full>, kMostKeepingThreads>::start_once);
    } else {
      using V = std::conditional_t<std::is_same_v<Stored, AnyHalf>, math::HalfNumber, Full>;
      if constexpr (!std::is_same_v<Stored, double>) {  // doubles rely on the cache, for a fifth fewer kernels
        using Thread = RowThread<Algorithm, FoldingLane<Stored, V, true>, kMostKeepingThreads>;
        if (work.fits_registers()) return Thread::start_once(work, stream);
      }
      PassCounter counter;
      Algorithm::template run<PassCounter::V>(counter);
      start_folds(work, counter.folds, counter.maps, stream,
                  RowThread<Algorithm, FoldingLane<Stored, V, false>, kMostRowThreads>::start_once);
    }
  }
};

void launch_on_doubles(const RowPlan& plan, const Stream& stream);
void launch_on_halves(const RowPlan& plan, const Stream& stream);

template <class Stored> void launch_rows(const RowPlan& plan, const Stream& stream) {
  rows::AllAlgorithms::launch<RowLaunch<Stored>>(plan.algorithm, plan, stream);
}

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
