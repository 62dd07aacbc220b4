// Runs the kernels on pairs of points, with one column a thread. The lanes of a warp share a row.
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
  GRADOPS_INLINE T* at(int k, int64_t row, int64_t of_column) const {
    const auto& x = whole.operands[k];
    return static_cast<T*>(x.data) + batch * x.batch_stride + row * x.row_stride + of_column * x.column_stride;
  }
  GRADOPS_INLINE V number(int k, int64_t row, int64_t of_column) const {
    const T x = read(at(k, row, of_column));
    return V::load(&x);
  }
  GRADOPS_INLINE T* padded(int k, int64_t row) const { return at(k, row, 0) + column; }
  GRADOPS_INLINE V load(int k, int64_t row) const { return number(k, row, column); }
  GRADOPS_INLINE void store(int k, int64_t row, V y) const { write(at(k, row, column), y.uniform()); }
};

template <class Algorithm, class T> struct PairThread {
  static constexpr int kMostThreads = 128;

  GRADOPS_INLINE static void run(const PairPlan& plan) {
    const int64_t warp = int64_t{block_index()} * (kMostThreads / kWarp) + thread_index() / kWarp;
    const int64_t warps = (plan.columns + kWarp - 1) / kWarp, line = warp / warps,
                  column = warp % warps * kWarp + thread_index() % kWarp;
    if (line >= plan.batch * plan.rows || column >= plan.columns) return;
    Algorithm::template run<math::Number<T>>(Column<T>{plan, line / plan.rows, line % plan.rows, column});
  }
};

struct PairLaunch {
  template <class Algorithm, class T> static void run(const PairPlan& plan, const Stream& stream) {
    using Thread = PairThread<Algorithm, T>;
    const int64_t threads = plan.batch * plan.rows * divide_up(plan.columns, kWarp) * kWarp;
    start<Thread>(plan, {divide_up(threads, Thread::kMostThreads), Thread::kMostThreads}, stream);
  }
};

void launch(const PairPlan& plan, const Stream& stream) { kernels::pairs::launch<PairLaunch>(plan, stream); }

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
