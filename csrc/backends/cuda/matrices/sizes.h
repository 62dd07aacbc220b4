// The two ways in which a GPU holds a matrix: in one thread's registers, or in shared memory for a team of threads.
// The matrices of a warp never branch apart. kernels/matrices/size.h says what a size offers.
#pragma once

#include "backends/cuda/platform.h"
#include "kernels/matrices/size.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

// Register arrays need constant indices, so this supports only operands with 1 or n columns.
template <int kSize> struct ThreadSize : matrices::Size<kSize> {
  GRADOPS_INLINE ThreadSize columns_of_run(int64_t) const { return *this; }
  template <class Mask> GRADOPS_INLINE bool holds_for_some(Mask mask) const { return any_in_warp(any(mask)); }
  GRADOPS_INLINE ThreadSize resized(int64_t) const { return *this; }
  GRADOPS_INLINE ThreadSize for_rare_path() const { return *this; }
};

// The part of shared memory that holds a team's arrays, as a stack. It counts in elements.
struct Arena {
  int first, top, end;
};

class TeamSize {
 public:
  static constexpr bool kIsShared = true;
  static constexpr int kCapacity = matrices::kLargestSize;

  GRADOPS_INLINE TeamSize(int n, int team, Arena* arena) : n_(n), team_(team), arena_(arena) {}
  GRADOPS_INLINE operator int() const { return n_; }
  GRADOPS_INLINE TeamSize resized(int64_t other) const { return {static_cast<int>(other), team_, arena_}; }
  GRADOPS_INLINE int team() const { return team_; }
  GRADOPS_INLINE int member() const { return thread_index() & (team_ - 1); }

  template <class V, int> struct Array {
    GRADOPS_INLINE Array(TeamSize n, int count) : arena(n.arena_), first(arena->top) {
      require((arena->top += count) <= arena->end, "the algorithm holds more matrices than its kMatrices");
      sync_warp();  // a slower member may still read the array that was here
    }
    GRADOPS_INLINE ~Array() { arena->top = first; }
    Array(const Array&) = delete;
    GRADOPS_INLINE operator V*() const { return shared_memory<V>() + first; }

    Arena* const arena;
    const int first;
  };

  // Synchronises the warp before and after the loop.
  struct Share : matrices::Range {
    GRADOPS_INLINE explicit Share(Range range) : Range(range) { sync_warp(); }
    GRADOPS_INLINE ~Share() { sync_warp(); }
  };
  GRADOPS_INLINE Share share(int begin, int end) const { return Share({begin + member(), end, team_}); }

  template <class V> GRADOPS_INLINE void set(V& place, V value) const {
    for ([[maybe_unused]] const int once : share(0, 1)) place = value;
  }
  template <class Mask> GRADOPS_INLINE Mask anywhere(Mask mask) const {
    return {{lanes_where(any(mask)) >> (thread_index() & (kWarp - team_)) << (kWarp - team_) != 0}};
  }
  template <class Mask> GRADOPS_INLINE bool holds_for_some(Mask mask) const { return any_in_warp(any(mask)); }

  // With an odd pitch, the entries of a column lie in different banks.
  GRADOPS_INLINE static int pitch(int columns) { return columns | 1; }
  GRADOPS_INLINE int columns_of_run(int64_t left) const { return left < team_ ? static_cast<int>(left) : team_; }

  // The main path has finished by then, so the rare path reuses its shared memory.
  GRADOPS_INLINE TeamSize for_rare_path() const {
    arena_->top = arena_->first;
    return *this;
  }

 private:
  int n_, team_;
  Arena* arena_;
};

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
