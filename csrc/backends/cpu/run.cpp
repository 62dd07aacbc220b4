// Shares the work of a plan among torch's threads.
#include "backends/cpu/run.h"

#include "backends/cpu/parallel.h"
#include "backends/cpu/row_lengths.h"
#include "backends/cpu/summing.h"
#include "kernels/matrices/plan.h"
#include "kernels/pairs/plan.h"
#include "kernels/rows/plan.h"

namespace gradops::backends::cpu {
namespace {

constexpr int64_t kGrain = 16384;   // some microseconds of work: what waking a thread costs
constexpr int64_t kMostLanes = 16;  // of a register

template <class T> void run_in(const PointwisePlan& plan, const Target& target) {
  const Tiling tiling(plan, Worker<T>::capacity_for(plan));
  const int64_t grain = kGrain / (tiling.size * kernels_worth(plan)) + 1;
  if constexpr (!std::is_integral_v<T>) {
    if (plan.summed_outputs) {
      Summing<T> summing(plan, tiling, target);
      parallel_for(summing.tasks(), grain / summing.tiles_per_task(),
                   [&](int64_t begin, int64_t end) { summing.run(begin, end); });
      return summing.finish();
    }
  }
  parallel_for(tiling.count, grain, [&](int64_t begin, int64_t end) {
    Worker<T> worker(plan, tiling, target);
    for (int64_t index = begin; index < end; ++index) worker.run(tiling.tile(index));
  });
}

void run_by_columns(const MatrixPlan& plan, const Target& target) {
  constexpr int64_t kColumns = 64 * kMostLanes;  // enough to outweigh that each part factors the matrix again
  const int64_t width = plan.width(), parts = (width + kColumns - 1) / kColumns;
  const int64_t grain = kGrain / (plan.size() * std::min(width, kColumns) + 1) + 1;
  parallel_for(plan.count * parts, grain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t matrix = task / parts, first = task % parts * kColumns, count = std::min(kColumns, width - first);
      const int64_t rest = count % kMostLanes;
      if (count > rest) target.run_matrices(plan.part(matrix, first, kMostLanes, count / kMostLanes), 0, kMostLanes);
      if (rest > 0) target.run_matrices(plan.part(matrix, first + count - rest, rest, 1), 0, rest);
    }
  });
}

}  // namespace

void run(const PointwisePlan& plan) {
  const Target& chosen = current_target();
  const bool suits_gpu = !plan.summed_outputs || (!plan.program && plan.dims <= pointwise::kMostGpuDims);
  if (chosen.substitute && suits_gpu) return chosen.substitute->run_pointwise(plan);
  const Target& target = chosen.substitute ? available_targets()[0] : chosen;
  if (plan.precision == kernels::kInteger) return run_in<int64_t>(plan, target);
  plan.precision == kernels::kDouble ? run_in<double>(plan, target) : run_in<float>(plan, target);
}

int64_t list_magnitudes(const MagnitudeRange& range, const void* elements, int64_t begin, int64_t end,
                        int64_t* places) {
  return available_targets()[0].list_magnitudes(range, elements, begin, end, places);
}

bool has_magnitude(const MagnitudeRange& range, const void* elements, int64_t count) {
  FindMagnitude* search = available_targets()[0].has_magnitude;
  std::atomic<bool> found = false;
  parallel_for(count, 8 * kGrain, [&](int64_t begin, int64_t end) {
    if (search(range, static_cast<const char*>(elements) + begin * range.size, end - begin)) found = true;
  });
  return found;
}

void run(const MatrixPlan& plan) {
  if (plan.runs_singly)
    return (is_simulating() ? available_targets()[0] : current_target()).run_matrices(plan, 0, plan.count);
  const Target& target = current_target();
  if (target.substitute) return target.substitute->run_matrices(plan);
  // A lane for each matrix would leave lanes idle, or fetch each entry of a wide one by itself.
  if (plan.width() >= (plan.count < kMostLanes / 2 ? 2 : 6) * kMostLanes) return run_by_columns(plan, target);
  const int64_t entries = plan.size() * (plan.size() + plan.width() - 1) + 1;
  parallel_for(plan.count, kGrain / entries + kGroup,
               [&](int64_t begin, int64_t end) { target.run_matrices(plan, begin, end); });
}

void run(const PairPlan& plan) {
  const Target& target = current_target();
  if (target.substitute) return target.substitute->run_pairs(plan);
  const int64_t groups = (plan.columns + kGroup - 1) / kGroup, grain = 4 * kGrain / (kGroup * plan.steps_of_task) + 1;
  parallel_for(plan.batch * plan.rows * groups, grain,
               [&](int64_t begin, int64_t end) { target.run_pairs(plan, begin, end); });
}

bool is_simulating() { return current_target().substitute; }
void run(const RepeatPlan& plan) { current_target().substitute->run_repeats(plan); }

void run(const RowPlan& plan) {
  const Target& target = current_target();
  if (target.substitute) return target.substitute->run_rows(plan);
  const bool along = !plan.scans && !is_short(plan.length) &&
                     (plan.operands[rows::kFirstRow].step == 1 || plan.rows() < kMostLanes / 2);
  const int64_t together = along ? 1 : kMostLanes, groups = (plan.rows() + together - 1) / together;
  RowSchedule schedule{along, nullptr};
  // With under four groups a thread, some threads would stand idle for long.
  if (!plan.scans && plan.length >= 4 * kSegment && groups < 4 * at::get_num_threads()) {
    schedule.share = [](int64_t count, void* context, void (*task)(void*, int64_t)) {
      parallel_for(count, 1, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) task(context, i);
      });
    };
    return target.run_rows(plan, schedule, 0, plan.rows());
  }
  parallel_for(groups, kGrain / (together * plan.length + 1) + 1, [&](int64_t begin, int64_t end) {
    target.run_rows(plan, schedule, begin * together, std::min(end * together, plan.rows()));
  });
}

}  // namespace gradops::backends::cpu
