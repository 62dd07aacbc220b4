// Cuts an elementwise plan into tiles that fit in the L1 cache. The cuts depend on the plan alone.
#pragma once

#include <algorithm>
#include <numeric>

#include "backends/cpu/kernels.h"

namespace gradops::backends::cpu {

// A box in a plan's dimensions. A buffer holds its elements one after another, dimension 0 fastest.
struct Tile {
  int64_t starts[pointwise::kMostDims];
  int64_t length, layers;  // its extent in dimension 0 and in Tiling::last
  int64_t rows, size;      // how many rows of that length it has, and elements
};

struct Tiling {
  // A tile takes whole dimensions while they fit, and a part of the next.
  Tiling(const PointwisePlan& plan, int64_t capacity) : plan(plan) {
    const bool is_square = has_transposed_input(capacity);
    for (int d = 0; d < plan.dims; ++d) {
      extents[d] = 1;
      if (d == 0 ||
          (d == last + 1 && (is_square ? d == 1 : extents[last] == plan.sizes[last]) && 2 * size <= capacity)) {
        extents[d] = is_square && d == 0 ? capacity / kTransposedRows : extent(plan.sizes[d], capacity);
        size *= extents[last = d];
      }
      counts[d] = extents[d] == plan.sizes[d] ? 1 : (plan.sizes[d] + extents[d] - 1) / extents[d];
      count *= counts[d];
    }
  }

  Tile tile(int64_t index) const { return tile(index, 0, 0); }

  // `second` counts through the dimensions that have a bit in `dims_of_second`, and `first` through the others.
  Tile tile(int64_t first, int64_t second, uint64_t dims_of_second) const {
    Tile tile;
    for (int d = 0; d < plan.dims; ++d) {
      int64_t& index = dims_of_second >> d & 1 ? second : first;
      const int64_t outer = index < counts[d] ? 0 : counts[d] == 1 ? index : index / counts[d];
      tile.starts[d] = (index - outer * counts[d]) * extents[d];
      index = outer;
    }
    tile.length = std::min(extents[0], plan.sizes[0] - tile.starts[0]);
    tile.layers = std::min(extents[last], plan.sizes[last] - tile.starts[last]);
    tile.rows = 1;
    for (int d = 1; d <= last; ++d) tile.rows *= d == last ? tile.layers : extents[d];
    tile.size = tile.rows * tile.length;
    return tile;
  }

  const PointwisePlan& plan;
  int64_t extents[pointwise::kMostDims], counts[pointwise::kMostDims];
  int last = 0;                 // a tile has the extent 1 in the dimensions after this
  int64_t size = 1, count = 1;  // the elements of a whole tile, and the tiles

 private:
  static constexpr int64_t kTransposedRows = 16;  // a cache line of floats

  // Row by row, such an input would use few elements of each cache line that it fetches.
  bool has_transposed_input(int64_t capacity) const {
    if (plan.dims < 2 || plan.sizes[0] * kTransposedRows <= 2 * capacity || plan.summed_outputs) return false;
    return std::any_of(plan.inputs, plan.inputs + plan.input_count, [](const Input& input) {
      return input.strides[1] == size_of(input.type) && input.strides[0] >= kTransposedRows * input.strides[1];
    });
  }

  // If it can be, such that the tile is whole groups.
  int64_t extent(int64_t whole, int64_t capacity) const {
    if (whole * size <= capacity) return whole;
    const int64_t most = capacity / size, unit = kGroup / std::gcd(size, kGroup);
    return most < unit ? most : most - most % unit;
  }
};

}  // namespace gradops::backends::cpu
