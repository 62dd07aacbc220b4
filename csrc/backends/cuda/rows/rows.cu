// The kernels of the row ops on a GPU. A pass is always one launch: the blocks of a huge row wait for each other.
#include "backends/cuda/kernels.h"
#include "backends/cuda/rows/team.h"
#include "kernels/rows/launch.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

template <class Algorithm, class T, bool kIsWhole> struct RowThread {
  static constexpr int kMostThreads = kMostRowThreads, kLeastBlocks = 2;

  GRADOPS_INLINE static void run(const RowWork& work) {
    RowTeam<T, kIsWhole> io(work);
    Algorithm::template run<math::Number<T>>(io);
  }
};

struct RowLaunch {
  template <class Algorithm, class T> static void run(const RowPlan& plan, const Stream* stream) {
    RowWork work = row_work(plan, most_shared_bytes());
    if (work.chunks == 1) return start<RowThread<Algorithm, T, true>>(work, work.grid, *stream);
    if (!plan.scans) cut_rows(work, resident_blocks<RowThread<Algorithm, T, false>, RowWork>(work.grid), *stream);
    start<RowThread<Algorithm, T, false>>(work, work.grid, *stream);
  }
};

void launch(const RowPlan& plan, const Stream& stream) { rows::launch<RowLaunch>(plan, &stream); }

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
