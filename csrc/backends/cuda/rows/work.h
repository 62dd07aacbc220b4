// How the blocks and threads of a GPU share the rows of a plan.
//
// A block takes some rows, and a team of its threads takes each. The rows pass through shared memory in chunks, so
// that any layout is read in whole sectors. A row that is one chunk is read only once, however often it is folded.
#pragma once

#include "backends/backend.h"
#include "backends/cuda/grid.h"
#include "kernels/rows/folds.h"
#include "kernels/rows/plan.h"

namespace gradops::backends::cuda {

// A lane adds kChain terms in a chain, and the chains of a warp make a segment.
constexpr int kChain = 16, kSegment = kChain * kWarp;
constexpr int kMostRowThreads = 512;

// How a block moves its share of an operand.
enum class Path : uint8_t {
  kNone,      // the place has no rows
  kTogether,  // they follow each other in memory, and are one run
  kRuns,      // each is a run
  kAlong,     // element by element, and neighbouring threads take neighbours in a row
  kAcross,    // the same, but they take neighbouring rows
};

struct RowWork {
  RowPlan plan;
  Path paths[rows::kPlaces];
  unsigned lanes;      // the chains of a segment
  unsigned team_bits;  // a row has 2^team_bits threads
  // A block takes a group of rows, and a chunk of each at a time. The last group and the last chunk may be smaller.
  unsigned groups, rows, last_rows;
  unsigned chunks, width, last_width;
  // In shared memory: from one row to the next, and where each operand starts. The segments' sums come first.
  unsigned pitch, buffers[rows::kMostRows];
  unsigned parts, chunks_of_part;  // the blocks that share a row. If they are several, each has a power of two.
  void* partial_results;           // by row, parity of the fold, value and part
  Grid grid;

  GRADOPS_INLINE unsigned rows_of(unsigned group) const { return group + 1 < groups ? rows : last_rows; }
  GRADOPS_INLINE unsigned length_of(unsigned chunk) const { return chunk + 1 < chunks ? width : last_width; }
};

// One spare element after every 32 spreads the packets and the short rows of a warp over the banks.
GRADOPS_INLINE constexpr unsigned skewed(unsigned index) { return index + index / kWarp; }

// For a block that may have so much shared memory. One block takes all of a row.
RowWork row_work(const RowPlan& plan, int most_shared_bytes);
// Cuts the rows into parts, if they are too few for the blocks that the GPU can hold.
void cut_rows(RowWork& work, int resident_blocks, const Stream& stream);

}  // namespace gradops::backends::cuda
