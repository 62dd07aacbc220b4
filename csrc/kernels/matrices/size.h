// The size of an algorithm's matrices. Its type also selects their storage: on a GPU a team of threads may share them.
// Every member then runs the whole algorithm, and may read any entry. So an algorithm writes entries only
//   in a loop over share(begin, end)   whose iterations are split among the members, and must be independent;
//   with set(place, value)             which one member executes for the team.
// anywhere(mask) is the OR of the members' masks.
// The matrices in a register's lanes, or in a warp, run in lockstep. So branch only on holds_for_some(mask).
#pragma once

#include "kernels/matrices/plan.h"

namespace gradops::kernels::matrices {

struct Range {
  struct Position {
    int at, step;
    GRADOPS_INLINE int operator*() const { return at; }
    GRADOPS_INLINE void operator++() { at += step; }
    GRADOPS_INLINE bool operator!=(int end) const { return at < end; }
  };
  GRADOPS_INLINE Position begin() const { return {first, step}; }
  GRADOPS_INLINE int end() const { return stop; }

  int first, stop, step;
};

// The size for one SIMD lane or CUDA thread. Up to 4, where a matrix fits in registers, it is a compile-time constant.
// Beyond, kCapacity is only an upper bound.
template <int kCapacity_> struct Size {
  static constexpr bool kIsShared = false;
  static constexpr int kCapacity = kCapacity_;
  int n;
  GRADOPS_INLINE operator int() const { return kCapacity <= 4 ? kCapacity : n; }

  // Holds `count` numbers, of at most kMost.
  template <class V, int kMost> struct Array {
    GRADOPS_INLINE Array(Size, int /*count*/) {}
    GRADOPS_INLINE operator V*() { return entries; }
    GRADOPS_INLINE operator const V*() const { return entries; }
    V entries[kMost];
  };

  GRADOPS_INLINE Range share(int begin, int end) const { return {begin, end, 1}; }
  template <class V> GRADOPS_INLINE void set(V& place, V value) const { place = value; }
  template <class Mask> GRADOPS_INLINE Mask anywhere(Mask mask) const { return mask; }
  template <class Mask> GRADOPS_INLINE bool holds_for_some(Mask mask) const { return any(mask); }

  // The size of another side of a rectangular matrix. Constant sizes are used only for square ones.
  GRADOPS_INLINE Size resized(int64_t other) const { return {static_cast<int>(other)}; }

  // The row stride.
  GRADOPS_INLINE static int pitch(int columns) { return columns; }
  // How many of the columns that are left fit in a matrix.
  GRADOPS_INLINE int columns_of_run(int64_t left) const {
    return left < kCapacity ? static_cast<int>(left) : kCapacity;
  }
  // Converts to the largest Size, so that a rare path is instantiated only once.
  GRADOPS_INLINE Size<kLargestSize> for_rare_path() const { return {*this}; }
};

// As many numbers as a matrix has rows or columns.
template <class V, class S> using Vector = typename S::template Array<V, S::kCapacity>;

}  // namespace gradops::kernels::matrices
