// How the blocks and threads of a GPU share the rows of a plan.
//
// The length and the type of a row alone fix its lanes, and the elements of each. A lane takes a chain of four packets
// at a time, and a balanced tree joins the lanes. The layout and the number of rows only decide which lanes share a
// block, so they change no bit of a result.
#pragma once

#include "backends/backend.h"
#include "backends/cuda/grid.h"
#include "kernels/rows/folds.h"
#include "kernels/rows/plan.h"

namespace gradops::backends::cuda {

constexpr int kChainPackets = 4, kWarpBits = 5;
// A block that keeps its chains in registers is smaller, so that a thread may have 128 of them.
constexpr int kMostRowThreads = 1024, kMostKeepingThreads = 512;

struct RowWork {
  RowPlan plan;
  unsigned in_packets;           // a bit for each place whose packets are aligned runs of memory
  unsigned team_bits, row_bits;  // a block has a team of 2^team_bits lanes for each of 2^row_bits rows
  // Rows of an odd length cannot all be aligned. There 2^gap_bits neighbouring lanes take neighbouring elements, so
  // that a warp still moves whole sectors, and the elements of a packet are that far apart.
  unsigned gap_bits;
  int offsets[kChainPackets][kPacketBytes / 2];  // of each element of each packet, from the first of its chain
  int chain_gap;                                 // from one chain of a lane to the next
  unsigned chains;                               // of a lane
  int64_t rows;
  bool is_across;          // neighbouring threads take neighbouring rows, and not neighbouring lanes
  unsigned groups, parts;  // of the rows, and of a row. A block takes one part of one group.
  Grid grid;

  // A row of several parts takes a launch for each fold, and one more. Each runs the algorithm from the start, and
  // reads the results of the earlier folds.
  int fold;
  void* partial_results;  // by fold, value, row and part

  // A scan of several parts is a scan of their runs, which may have parts again.
  struct Level {
    int64_t leaves;  // of a row
    void* runs;      // by row and leaf. Null where the leaves are the chains.
    void* above;     // the runs of the next level, if there is one
    bool rises;      // it gives that level its runs. Later it takes from there what comes before each part.
  } level;

  bool fits_registers() const { return chains == 1 && parts == 1 && !is_across && grid.threads <= kMostKeepingThreads; }
};

RowWork row_work(const RowPlan& plan);

// These start the kernel as often as the work needs.
using StartRows = void (*)(const RowWork&, const Stream&);
void start_folds(RowWork work, int folds, bool maps, const Stream& stream, StartRows start);
void start_scan(RowWork work, const Stream& stream, StartRows start);

}  // namespace gradops::backends::cuda
