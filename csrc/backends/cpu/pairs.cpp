// Runs the kernels on pairs of points, with one column a SIMD lane. Compiled once for each instruction set.
#include <algorithm>

#include "backends/cpu/kernels.h"
#include "kernels/pairs/algorithms.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {
namespace {

static_assert(kGroup == kernels::pairs::kPadding);

template <class T> class Columns {
 public:
  using V = math::Number<T, 2>;

  Columns(const PairPlan& plan, int64_t batch, int64_t row, int64_t first)
      : plan_(plan),
        batch_(batch),
        row_(row),
        first_(first),
        count_(std::min<int64_t>(plan.columns - first, V::lanes)) {}

  int64_t row() const { return row_; }
  const PairPlan& plan() const { return plan_; }
  GRADOPS_INLINE T* address(int k, int64_t row, int64_t column) const {
    const auto& x = plan_.operands[k];
    return static_cast<T*>(x.data) + batch_ * x.batch_stride + row * x.row_stride + column * x.column_stride;
  }
  GRADOPS_INLINE V number(int k, int64_t row, int64_t column) const { return *address(k, row, column); }
  GRADOPS_INLINE T* padded(int k, int64_t row) const { return address(k, row, 0) + first_; }

  // Spare lanes repeat the first column.
  GRADOPS_INLINE V load(int k, int64_t row) const {
    const T* from = address(k, row, first_);
    const int64_t step = plan_.operands[k].column_stride;
    if (step == 1 && count_ == V::lanes) return V::load(from);
    if (step == 0) return *from;
    T lanes[V::lanes];
    for (int lane = 0; lane < V::lanes; ++lane) lanes[lane] = from[lane < count_ ? lane * step : 0];
    return V::load(lanes);
  }

  GRADOPS_INLINE void store(int k, int64_t row, V y) const {
    T* to = address(k, row, first_);
    const int64_t step = plan_.operands[k].column_stride;
    if (step == 1 && count_ == V::lanes) return y.store(to);
    T lanes[V::lanes];
    y.store(lanes);
    for (int lane = 0; lane < count_; ++lane) to[lane * step] = lanes[lane];
  }

 private:
  const PairPlan& plan_;
  const int64_t batch_, row_, first_, count_;
};

// A task is a group of columns of one row.
struct PairLoop {
  template <class Algorithm, class T>
  __attribute__((flatten)) static void run(const PairPlan& given, int64_t begin, int64_t end) {
    using V = typename Columns<T>::V;
    const PairPlan plan = given;  // a local copy, which the stores cannot alias
    const int64_t groups = (plan.columns + kGroup - 1) / kGroup;
    for (int64_t line = begin / groups; line * groups < end; ++line) {
      const int64_t batch = line / plan.rows, row = line % plan.rows,
                    last = std::min((end - line * groups) * kGroup, plan.columns);
      for (int64_t first = std::max<int64_t>(begin - line * groups, 0) * kGroup; first < last; first += V::lanes) {
        Algorithm::template run<V>(Columns<T>(plan, batch, row, first));
      }
    }
  }
};

}  // namespace

void run_pairs(const PairPlan& plan, int64_t begin, int64_t end) { kernels::pairs::launch<PairLoop>(plan, begin, end); }

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
