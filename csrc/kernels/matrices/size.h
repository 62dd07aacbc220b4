// The size of an algorithm's matrices, which also says how they are held. On a GPU a team of threads may share them.
// All its members then run the whole algorithm, and any may read any entry. So an algorithm writes entries only
//   in a loop over share(begin, end)   whose steps the members divide. No step may touch what another writes;
//   with set(place, value)             which one member does for all.
// anywhere(mask) is the or of what the members found in their steps.
// The matrices in the lanes of a register, or in a warp, go together. So it branches only on holds_for_some(mask).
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

// For one SIMD lane or CUDA thread. It is a constant up to 4, where a matrix fits in registers, and only bounded
// beyond.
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

  // For a side of a rectangle. A constant size only ever meets squares.
  GRADOPS_INLINE Size resized(int64_t other) const { return {static_cast<int>(other)}; }

  // From one row of a matrix to the next.
  GRADOPS_INLINE static int pitch(int columns) { return columns; }
  // How many of the columns that are left fit in a matrix.
  GRADOPS_INLINE int columns_of_run(int64_t left) const {
    return left < kCapacity ? static_cast<int>(left) : kCapacity;
  }
  // One copy of a rare path serves all sizes.
  GRADOPS_INLINE Size<kLargestSize> for_rare_path() const { return {*this}; }
};

// As many numbers as a matrix has rows or columns.
template <class V, class S> using Vector = typename S::template Array<V, S::kCapacity>;

}  // namespace gradops::kernels::matrices
