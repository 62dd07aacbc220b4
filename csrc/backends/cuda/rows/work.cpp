#include "backends/cuda/rows/work.h"

#include <algorithm>
#include <utility>

namespace gradops::backends::cuda {
namespace {

int computed_size(const RowPlan& plan) { return plan.type == Type::kFloat64 ? 8 : 4; }

bool has_rows(const RowPlan& plan, int place) { return plan.operands[place].data && plan.row_places >> place & 1; }

bool lies_across(const RowPlan& plan, int place) {
  const rows::RowOperand& x = plan.operands[place];
  return x.step > 1 && plan.inner > 1 && x.inner_stride < x.step;
}

// The outputs take the buffers of the inputs.
int count_buffers(const RowPlan& plan) {
  int buffers = 1;
  for (int k = 0; k < rows::kMostRows; ++k) {
    if (has_rows(plan, rows::kFirstRow + k) ||
        (k < rows::kMostResults && plan.row_places >> (rows::kFirstOutput + k) & 1))
      buffers = k + 1;
  }
  return buffers;
}

Path path_of(const RowWork& work, int place) {
  const RowPlan& plan = work.plan;
  const rows::RowOperand& x = plan.operands[place];
  if (!has_rows(plan, place)) return Path::kNone;
  if (x.step != 1 && plan.length > 1) return lies_across(plan, place) ? Path::kAcross : Path::kAlong;
  const bool is_dense =
      x.inner_stride == plan.length && (plan.outer == 1 || x.outer_stride == plan.inner * plan.length);
  return is_dense && work.chunks == 1 && work.pitch == plan.length ? Path::kTogether : Path::kRuns;
}

}  // namespace

RowWork row_work(const RowPlan& plan, int most_shared_bytes) {
  const int budget = std::min(most_shared_bytes, 72 << 10);  // three blocks on one of an H100's multiprocessors
  const bool is_across = lies_across(plan, rows::kFirstRow);
  const int64_t segments = divide_up(plan.length, kSegment);
  const int64_t most_width = plan.scans ? kSegment : kWarp * kSegment;  // a fold has a lane for each segment's sum
  RowWork work{plan};
  work.lanes = power_of_two_for(divide_up(plan.length, kChain), kWarp);
  const auto lay_out = [&](int team, int rows, int64_t width) {
    work.team_bits = std::countr_zero<unsigned>(team);
    work.rows = rows;
    work.width = static_cast<unsigned>(std::min(width, most_width));
    work.pitch = work.width | is_across;
    unsigned end = segments > 1 ? rows::kMostValues * rows * kWarp : 0;
    for (int k = 0; k < count_buffers(plan); ++k) work.buffers[k] = std::exchange(end, end + skewed(rows * work.pitch));
    work.grid = {divide_up(plan.rows(), rows), team * rows, static_cast<int>(end) * computed_size(plan)};
    return work.grid.shared_bytes;
  };

  // Along the rows, a warp takes up to two segments. Across them, it takes 16 rows to fill a sector with halves.
  int team = work.lanes * power_of_two_for(plan.scans ? 1 : segments / 2, kBlockThreads / kWarp),
      rows = kBlockThreads / team;
  if (is_across && work.lanes == kWarp) {
    rows = std::max(rows, power_of_two_for(plan.rows(), kMostRowThreads / kWarp));
    team = plan.scans ? kWarp : std::max(kWarp, kBlockThreads / rows);
  }
  while (lay_out(team, rows, is_across ? std::min<int64_t>(plan.length, kSegment) : plan.length) > budget && rows > 1)
    rows /= 2;
  if (lay_out(team, rows, plan.length) > budget || work.width < plan.length) {
    // The row is read again for each fold, so a large chunk gains nothing, and a small one lets more blocks overlap.
    int width = kWarp * kSegment;
    while (lay_out(team, rows, width) > budget / 2 && width > kSegment) width /= 2;
  }
  work.groups = static_cast<unsigned>(work.grid.blocks);
  work.last_rows = static_cast<unsigned>(plan.rows() - (work.grid.blocks - 1) * rows);
  work.chunks = work.chunks_of_part = plan.length == 0 ? 1 : static_cast<unsigned>(divide_up(plan.length, work.width));
  work.last_width = static_cast<unsigned>(plan.length - int64_t{work.chunks - 1} * work.width);
  work.parts = 1;
  for (int place = 0; place < rows::kPlaces; ++place) work.paths[place] = path_of(work, place);
  return work;
}

void cut_rows(RowWork& work, int resident_blocks, const Stream& stream) {
  const unsigned most = resident_blocks / work.groups;
  if (most < 2) return;
  work.chunks_of_part = std::bit_ceil(static_cast<unsigned>(divide_up(work.chunks, most)));
  work.parts = static_cast<unsigned>(divide_up(work.chunks, work.chunks_of_part));
  work.grid.blocks *= work.parts;
  work.grid.is_cooperative = true;
  work.partial_results =
      stream.workspace(2 * rows::kMostValues * work.grid.blocks * work.rows * computed_size(work.plan));
}

}  // namespace gradops::backends::cuda
