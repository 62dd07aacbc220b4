// Joins the chains of a fold. They are the leaves of one balanced binary tree, which is filled up with the fold's
// identity. So the result has the same bits however the lanes, warps and blocks share a row.
#pragma once

#include "backends/cuda/elements.h"
#include "backends/cuda/rows/work.h"
#include "kernels/rows/folds.h"

#ifdef __CUDACC__
#include <cooperative_groups.h>
#endif

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

#ifdef __CUDACC__  // here, since only this kernel should pay for compiling the header
GRADOPS_INLINE void sync_grid() { GRADOPS_ON_GPU(void, cooperative_groups::this_grid().sync()); }
#endif

template <class V> GRADOPS_INLINE V from_lane(V x, int lane, int lanes) {
  x.r[0] = shuffle(x.r[0], lane, lanes);
  return x;
}

// The first lane gets the result. The others may differ from it in the sign of a zero.
template <class Op, class V> GRADOPS_INLINE V join_lanes(V x, int lanes) {
  GRADOPS_UNROLL
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance >= lanes) break;
    V other;
    other.r[0] = shuffle_xor(x.r[0], distance);
    x = Op::combine(x, other);
  }
  return x;
}

// A warp's tree over leaves that come one by one. Lane k holds the subtree of 2^k leaves that awaits its sibling.
template <class Op, class V> class GrowingTree {
 public:
  GRADOPS_INLINE void add(V leaf) {
    unsigned level = 0;
    GRADOPS_NO_UNROLL
    for (; leaves_ >> level & 1; ++level) leaf = Op::combine(from_lane(subtrees_, level, kWarp), leaf);
    if (thread_index() % kWarp == level) subtrees_ = leaf;
    ++leaves_;
  }

  GRADOPS_INLINE V root() const {
    V total = Op::kIdentity;
    GRADOPS_NO_UNROLL
    for (int level = 0; leaves_ >> level; ++level) {
      if (leaves_ >> level & 1) total = Op::combine(from_lane(subtrees_, level, kWarp), total);
    }
    return total;
  }

 private:
  V subtrees_ = Op::kIdentity;
  unsigned leaves_ = 0;
};

// Of up to 32 numbers, for every lane of a warp.
template <class Op, class V, class Get> GRADOPS_INLINE V join_numbers(int count, Get get) {
  const int lane = thread_index() % kWarp;
  const typename V::Element number = lane < count ? get(lane) : static_cast<typename V::Element>(Op::kIdentity);
  return from_lane(join_lanes<Op>(V::load(&number), kWarp), 0, kWarp);
}

// Of the results that the blocks of a row have written.
template <class Op, class T> GRADOPS_OUTLINE T join_results_of_parts(const T* results, int parts) {
  using V = math::Number<T>;
  GrowingTree<Op, V> tree;
  for (int first = 0; first < parts; first += kWarp) {
    tree.add(join_numbers<Op, V>(parts - first, [=](int lane) { return read(results + first + lane); }));
  }
  return tree.root().uniform();
}

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
