// Picks the Io for a row op, and runs it. Compiled once for each instruction set.
//
// The order of a row's additions depends only on its length, so results are bit-identical for any strides and threads.
#include "backends/cpu/long_rows.h"
#include "backends/cpu/row_panels.h"
#include "backends/cpu/split_row.h"
#include "kernels/rows/launch.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {
namespace {

struct RowLoop {
  template <class Algorithm, class T>
  static void run(const RowPlan& plan, const RowSchedule* schedule, int64_t begin, int64_t end) {
    if constexpr (std::is_base_of_v<rows::Scanning, Algorithm>) {
      for (; begin < end && is_split(plan.length); ++begin) {
        const SplitRow<T> io(plan, begin);
        Algorithm::template run<typename SplitRow<T>::V>(io);
      }
    }
    if (schedule->along || !RowPanels<T>::suits(plan)) return run_in_place<Algorithm, T>(plan, schedule, begin, end);
    RowPanels<T>::for_each(plan, begin, end, [](const RowPlan& panel, int64_t rows) {
      constexpr RowSchedule across{};
      run_in_place<Algorithm, T>(panel, &across, 0, rows);
    });
  }

  template <class Algorithm, class T>
  static void run_in_place(const RowPlan& plan, const RowSchedule* schedule, int64_t begin, int64_t end) {
    constexpr int lanes = RowMover<T>::kLanes;
    if constexpr (std::is_base_of_v<rows::Scanning, Algorithm>) {
      run_short<Algorithm, T, false>(plan, std::min(plan.length, kLongestShort), begin, end);
    } else if (!schedule->along && is_short(plan.length)) {
      run_short<Algorithm, T, false>(plan, plan.length, begin, end);
    } else if (schedule->along && plan.length % lanes == 0 && plan.length <= kChain * lanes) {
      run_short<Algorithm, T, true>(plan, plan.length / lanes, begin, end);
    } else {
      run_long<Algorithm, T>(plan, *schedule, begin, end);
    }
  }

  // `steps` is how many steps are staged at a time.
  template <class Algorithm, class T, bool kAlong>
  GRADOPS_OUTLINE __attribute__((flatten)) static void run_short(const RowPlan& plan, int steps, int64_t begin,
                                                                 int64_t end) {
    // Four registers per Number would spill with many sums. Doubles would gain little from four, and compile slowly.
    constexpr bool takes_more = std::is_base_of_v<rows::LongFormula, Algorithm> && sizeof(T) == 4;
    // With kAlong each register stages few steps, so the buffers have room for more registers.
    constexpr int most = std::max(kAlong ? math::kMostRegistersPerNumber : 0, RowBatch<T>::kMostTogether);
    constexpr int together = takes_more ? most : 2;
    using Io = ShortRows<T, together, kAlong>;
    const bool is_whole = kAlong || steps == plan.length;
    RowBatch<T> batch(plan, kAlong, steps, together);
    for (int64_t row = begin; row < end;) {
      row += batch.start(row, end - row);
      if (is_whole) batch.load(0, steps);
      for (int first = 0; first < batch.registers; first += together) {
        Io io(batch, first);
        Algorithm::template run<typename Io::V>(io);
      }
      if (is_whole) batch.store();
    }
  }

  template <class Algorithm, class T>
  GRADOPS_OUTLINE __attribute__((flatten)) static void run_long(const RowPlan& plan, const RowSchedule& schedule,
                                                                int64_t begin, int64_t end) {
    std::unique_ptr<T[]> scratch;
    for (int64_t row = begin; row < end; row += schedule.along ? 1 : LongRows<T>::kLanes) {
      LongRows<T> io(plan, schedule, row, end - row, scratch);
      Algorithm::template run<typename LongRows<T>::V>(io);
    }
  }
};

}  // namespace

void run_rows(const RowPlan& plan, const RowSchedule& schedule, int64_t begin, int64_t end) {
  rows::launch<RowLoop>(plan, &schedule, begin, end);
}

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
