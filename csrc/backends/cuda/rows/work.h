// How the blocks and threads of a GPU share the rows of a plan.
//
// A row's length and type alone determine its lanes, and each lane's elements. A lane takes a chain of four packets at
// a time, and a balanced tree combines the lanes. The layout and the number of rows only decide which lanes share a
// block, so the results are bit-identical for all of them.
#pragma once

#include "backends/backend.h"
#include "backends/cuda/grid.h"
#include "kernels/rows/folds.h"
#include "kernels/rows/plan.h"

namespace gradops::backends::cuda {

constexpr int kChainPackets = 4, kWarpBits = 5;
// A block that keeps its chains in registers is smaller, so that each thread may use 128 registers.
constexpr int kMostRowThreads = 1024, kMostKeepingThreads = 512;
// The numbers in a scan's Run. The tree of a block of doubles then just fits its shared memory.
constexpr int kMostInRun = kPlainSharedBytes / (2 * kMostKeepingThreads * sizeof(double));

struct RowWork {
  RowPlan plan;
  unsigned in_packets;           // a bit for each operand whose packets are contiguous and aligned
  unsigned team_bits, row_bits;  // a block has a team of 2^team_bits lanes for each of 2^row_bits rows
  // If the length is no multiple of a packet, rows are unaligned. Then 2^gap_bits adjacent lanes take adjacent
  // elements, so that a warp still moves whole sectors, and a packet's elements are 2^gap_bits apart.
  unsigned gap_bits;
  int offsets[kChainPackets][kPacketBytes / 2];  // of each element of each packet, from the first of its chain
  int chain_gap;                                 // from one chain of a lane to the next
  unsigned chains;                               // of a lane
  int64_t rows;
  bool is_across;          // adjacent threads take adjacent rows, instead of adjacent lanes of one row
  unsigned groups, parts;  // groups of rows, and parts per row. A block takes one part of one group.
  Grid grid;

  // A row of several parts takes a launch for each fold, and one more. Each runs the algorithm from the start, and
  // reads the results of the earlier folds.
  int fold;
  void* partial_results;  // by fold, value, row and part

  // A row of several parts is scanned by scanning the parts' runs, recursively.
  struct Level {
    int64_t leaves;  // of a row
    void* runs;      // by row and leaf. Null where the leaves are the chains.
    void* above;     // the runs of the next level, if there is one
    bool rises;      // up-sweep: writes its runs to `above`. The down-sweep reads each part's prefix there.
  } level;

  bool fits_registers() const { return chains == 1 && parts == 1 && !is_across && grid.threads <= kMostKeepingThreads; }
};

RowWork row_work(const RowPlan& plan);

// These start the kernel as often as the work needs.
using StartRows = void (*)(const RowWork&, const Stream&);
void start_folds(RowWork work, int folds, bool maps, const Stream& stream, StartRows start);
void start_scan(RowWork work, const Stream& stream, StartRows start);

}  // namespace gradops::backends::cuda
