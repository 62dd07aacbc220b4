#include "backends/cuda/rows/work.h"

#include <algorithm>
#include <vector>

namespace gradops::backends::cuda {
namespace {

constexpr int bits_for(int64_t count) { return std::bit_width(static_cast<uint64_t>(std::max<int64_t>(count, 1) - 1)); }
constexpr int kUsualBlockBits = bits_for(kBlockThreads);

// An upper bound on the size of a fold's Values, or of a scan's Run.
int64_t result_bytes(const RowPlan& plan) {
  return (plan.scans ? kMostInRun : rows::kMostValues) * std::max(size_of(plan.type), 4);
}

bool lies_across(const RowPlan& plan) {
  const rows::RowOperand& x = plan.operands[rows::kFirstRow];
  return x.step > 1 && plan.inner > 1 && x.inner_stride < x.step;
}

bool has_packets(const RowPlan& plan, const rows::RowOperand& x) {
  const int64_t strides = plan.length | (plan.inner > 1 ? x.inner_stride : 0) | (plan.outer > 1 ? x.outer_stride : 0);
  return x.step == 1 && (reinterpret_cast<intptr_t>(x.data) | strides * size_of(plan.type)) % kPacketBytes == 0;
}

// log2 of the lanes per row. One block takes a row of up to 16 chains per thread. Beyond that, more blocks are worth
// the extra launches, and 2^18 lanes fill an H100. Up to four chains per thread, half types use half-size blocks, two
// of which share a multiprocessor. On an H100 that makes their forward passes 25% to 50% faster.
int lane_bits_for(int64_t chains, int size) {
  const int for_one_each = bits_for(chains), of_block = bits_for(kMostRowThreads);
  if (size == 2 && for_one_each <= of_block + 1) return std::min(for_one_each, of_block - 1);
  return for_one_each <= of_block + 4 ? std::min(for_one_each, of_block) : std::min(for_one_each - 2, 18);
}

void set_parts(RowWork& work, int64_t lanes) {
  work.parts = static_cast<unsigned>(divide_up(lanes, int64_t{1} << work.team_bits));
  work.grid.blocks = int64_t{work.groups} * work.parts;
}

}  // namespace

RowWork row_work(const RowPlan& plan) {
  RowWork work{plan};
  const int size = size_of(plan.type), packet = kPacketBytes / size;
  const int64_t chains = std::max<int64_t>(divide_up(plan.length, packet * kChainPackets), 1);
  const int lane_bits = plan.scans ? bits_for(chains) : lane_bits_for(chains, size);
  work.rows = plan.rows();
  work.gap_bits = plan.scans || plan.length % packet == 0 ? 0 : std::min(lane_bits, kWarpBits);
  const int packet_gap = plan.scans ? packet : packet << lane_bits;
  for (int p = 0; p < kChainPackets; ++p) {
    for (int e = 0; e < packet; ++e) work.offsets[p][e] = p * packet_gap + (e << work.gap_bits);
  }
  work.chain_gap = kChainPackets * packet_gap;
  work.chains = static_cast<unsigned>(divide_up(chains, int64_t{1} << lane_bits));
  work.is_across = lies_across(plan);
  for (int place = 0; place < rows::kPlaces; ++place)
    work.in_packets |= has_packets(plan, plan.operands[place]) << place;

  // With is_across, a block takes enough rows to read two whole sectors per step. A team combines its row's parts, and
  // so needs a member for each. Where a row spans several blocks, teams are small, so that there are enough blocks.
  const int block_bits = bits_for(plan.scans ? kMostKeepingThreads : kMostRowThreads);
  const int least_row_bits = work.is_across ? bits_for(std::min<int64_t>(plan.inner, 2 * kSectorBytes / size)) : 0;
  int team_bits = lane_bits;
  if (team_bits + least_row_bits > block_bits) {
    team_bits = std::max({kUsualBlockBits - least_row_bits, kWarpBits - 1, plan.scans ? 0 : (lane_bits + 1) / 2});
  }
  work.team_bits = team_bits;
  work.row_bits = std::min(std::max(least_row_bits, kUsualBlockBits - team_bits), block_bits - team_bits);
  work.groups = static_cast<unsigned>(divide_up(work.rows, int64_t{1} << work.row_bits));
  work.grid.threads = 1 << (team_bits + work.row_bits);
  work.level.leaves = chains;
  set_parts(work, plan.scans ? chains : int64_t{1} << lane_bits);

  // A scan has a tree for each row. A fold has a result for each row, and one for each of its warps.
  const int warps = work.is_across ? 1 << std::min<int>(team_bits + work.row_bits - kWarpBits, team_bits)
                                   : 1 << std::max(team_bits - kWarpBits, 0);
  const int results = plan.scans ? 2 * work.grid.threads : warps > 1 ? (warps + 1) << work.row_bits : 0;
  work.grid.shared_bytes = static_cast<int>(results * result_bytes(plan));
  return work;
}

void start_folds(RowWork work, int folds, bool maps, const Stream& stream, StartRows start) {
  if (work.parts > 1) {
    work.partial_results = stream.workspace(folds * work.rows * work.parts * result_bytes(work.plan));
    for (; work.fold < folds; ++work.fold) start(work, stream);
    if (!maps) work.grid.blocks = work.groups;  // the first part writes a row's numbers
  }
  start(work, stream);
}

void start_scan(RowWork work, const Stream& stream, StartRows start) {
  if (work.parts == 1) return start(work, stream);
  std::vector<RowWork> levels{work};
  int64_t runs = 0;
  while (work.parts > 1) {
    runs += work.level.leaves = work.parts;
    set_parts(work, work.level.leaves);
    levels.push_back(work);
  }
  const int64_t bytes = work.rows * result_bytes(work.plan);
  char* room = static_cast<char*>(stream.workspace(runs * bytes));
  for (size_t k = 1; k < levels.size(); room += levels[k++].level.leaves * bytes) {
    levels[k].level.runs = levels[k - 1].level.above = room;
    RowWork rising = levels[k - 1];
    rising.level.rises = true;
    start(rising, stream);
  }
  for (auto level = levels.rbegin(); level != levels.rend(); ++level) start(*level, stream);
}

}  // namespace gradops::backends::cuda
