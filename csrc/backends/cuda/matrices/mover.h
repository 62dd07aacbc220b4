// Moves blocks of matrices between global and shared memory. Adjacent lanes take adjacent global addresses.
#pragma once

#include "backends/cuda/elements.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

// In elements: from one matrix, row and column to the next.
template <class Integer> struct Strides {
  Integer matrix, row, column;
};

struct Blocks {
  int matrices, rows, columns;
  Strides<int64_t> in_global;
  int first;  // the offset in shared memory, which is row-major
  int between_matrices, pitch;
};

// Exact while the dividend times the divisor is under 2^20, and the dividend is under 2^12.
struct SmallDivisor {
  GRADOPS_INLINE explicit SmallDivisor(unsigned divisor) : divisor(divisor), multiplier((1u << 20) / divisor + 1) {}
  // Returns the quotient, and leaves the remainder in x.
  GRADOPS_INLINE unsigned take_from(unsigned& x) const {
    const unsigned quotient = x * multiplier >> 20;
    x -= quotient * divisor;
    return quotient;
  }
  unsigned divisor, multiplier;
};

template <bool kLoads, class T, class Element> GRADOPS_OUTLINE void move_blocks(Element* data, Blocks blocks) {
  constexpr int kInFlight = 4;
  const unsigned entries = blocks.rows * blocks.columns, count = blocks.matrices * entries;
  if (count == 0) return;
  const bool by_rows = blocks.columns > 1 && blocks.in_global.column <= blocks.in_global.row;
  const SmallDivisor of_matrix(entries), of_line(by_rows ? blocks.columns : blocks.rows);
  const int64_t to_line = by_rows ? blocks.in_global.row : blocks.in_global.column,
                to_entry = by_rows ? blocks.in_global.column : blocks.in_global.row;
  const int to_shared_line = by_rows ? blocks.pitch : 1, to_shared_entry = by_rows ? 1 : blocks.pitch;
  sync_warp();
  GRADOPS_NO_UNROLL
  for (unsigned first = thread_index() % kWarp; first < count; first += kInFlight * kWarp) {
    [[maybe_unused]] Element loaded[kInFlight];
    T* shared[kInFlight] = {};
    GRADOPS_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      unsigned entry = first + k * kWarp;
      if (entry >= count) break;
      const unsigned matrix = of_matrix.take_from(entry), line = of_line.take_from(entry);
      Element* global = data + (matrix * blocks.in_global.matrix + line * to_line + entry * to_entry);
      shared[k] = shared_memory<T>() +
                  (blocks.first + matrix * blocks.between_matrices + line * to_shared_line + entry * to_shared_entry);
      kLoads ? void(loaded[k] = read(global)) : write(global, static_cast<Element>(*shared[k]));
    }
    GRADOPS_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      if (kLoads && first + k * kWarp < count) *shared[k] = static_cast<T>(loaded[k]);
    }
  }
  sync_warp();
}

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
