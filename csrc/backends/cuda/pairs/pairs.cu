// Runs the kernels on pairs of points, with one column a thread. The lanes of a warp share a row.
#include <algorithm>

#include "backends/cuda/kernels.h"
#include "backends/cuda/platform.h"
#include "kernels/pairs/algorithms.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

template <class T> struct Column {
  using V = math::Number<T>;
  const PairPlan& whole;
  int64_t batch, own_row, column;

  GRADOPS_INLINE int64_t row() const { return own_row; }
  GRADOPS_INLINE const PairPlan& plan() const { return whole; }
  GRADOPS_INLINE T* address(int k, int64_t row, int64_t of_column) const {
    const auto& x = whole.operands[k];
    return static_cast<T*>(x.data) + batch * x.batch_stride + row * x.row_stride + of_column * x.column_stride;
  }
  GRADOPS_INLINE V number(int k, int64_t row, int64_t of_column) const {
    const T x = read(address(k, row, of_column));
    return V::load(&x);
  }
  GRADOPS_INLINE T* padded(int k, int64_t row) const { return address(k, row, 0) + column; }
  GRADOPS_INLINE V load(int k, int64_t row) const { return number(k, row, column); }
  GRADOPS_INLINE void store(int k, int64_t row, V y) const { write(address(k, row, column), y.uniform()); }
};

struct PairWork {
  PairPlan plan;
  unsigned across, down;  // the warps per matrix, along its columns and its rows
  int rows_of_warp;
};

template <class Algorithm, class T> struct PairThread {
  static constexpr int kMostThreads = 128;

  GRADOPS_INLINE static void run(const PairWork& work) {
    const PairPlan& plan = work.plan;
    const uint64_t warp = uint64_t{block_index()} * (kMostThreads / kWarp) + thread_index() / kWarp;
    const uint64_t line = warp / work.across;
    const int64_t batch = line / work.down, first = line % work.down * work.rows_of_warp,
                  column = warp % work.across * kWarp + thread_index() % kWarp;
    if (batch >= plan.batch || column >= plan.columns) return;
    GRADOPS_NO_UNROLL
    for (int64_t row = first; row < first + work.rows_of_warp && row < plan.rows; ++row)
      Algorithm::template run<math::Number<T>>(Column<T>{plan, batch, row, column});
  }
};

struct PairLaunch {
  template <class Algorithm, class T> static void run(const PairPlan& plan, const Stream& stream) {
    using Thread = PairThread<Algorithm, T>;
    // The index arithmetic costs more than a short task, so a thread takes several rows if that still fills the GPU.
    const int64_t across = divide_up(plan.columns, kWarp), tasks = plan.batch * plan.rows * across * kWarp;
    const int rows = static_cast<int>(std::clamp<int64_t>(tasks / (8 * stream.filling_threads), 1, 8));
    const PairWork work{plan, static_cast<unsigned>(across), static_cast<unsigned>(divide_up(plan.rows, rows)), rows};
    const int64_t threads = plan.batch * work.down * across * kWarp;
    start<Thread>(work, {divide_up(threads, Thread::kMostThreads), Thread::kMostThreads}, stream);
  }
};

void launch(const PairPlan& plan, const Stream& stream) { kernels::pairs::launch<PairLaunch>(plan, stream); }

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
