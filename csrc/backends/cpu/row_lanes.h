// What the loops over rows do with the lanes of a register.
#pragma once

#include <utility>

#include "backends/cpu/row_mover.h"
#include "kernels/rows/algorithm.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {

constexpr int kChain = 16;  // how many terms are summed without compensation

template <class T> constexpr T kLaneNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

template <class Op, class V, int N>
GRADOPS_INLINE void combine(rows::Values<V, N>& total, const rows::Values<V, N>& terms) {
#pragma GCC unroll 4
  for (int k = 0; k < N; ++k) total.at[k] = Op::combine(total.at[k], terms.at[k]);
}

// A butterfly reduction over the lanes of each register, which leaves the result in every lane.
template <class Op, int kHalf, class V, int... kLane>
GRADOPS_INLINE V join_lanes(V x, std::integer_sequence<int, kLane...> lanes) {
  V other;
#pragma GCC unroll 4
  for (size_t r = 0; r < sizeof x.r / sizeof x.r[0]; ++r)
    other.r[r] = __builtin_shufflevector(x.r[r], x.r[r], (kLane ^ kHalf)...);
  if constexpr (kHalf == 1) {
    return Op::combine(x, other);
  } else {
    return join_lanes<Op, kHalf / 2>(Op::combine(x, other), lanes);
  }
}

template <class Op, class V> GRADOPS_INLINE V join_lanes(V x) {
  constexpr int lanes = RowMover<typename V::Element>::kLanes;
  return join_lanes<Op, lanes / 2>(x, std::make_integer_sequence<int, lanes>{});
}

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
