// What the back ends' scans share. A Run is what an algorithm knows of some neighbouring elements. It has
//   Run::empty()   that of no element;
//   join(a, b)     that of the elements of a, and then those of b;
//   each(f)        a copy with f applied to each of its numbers.
#pragma once

#include "math/config.h"

namespace gradops::kernels::rows {

constexpr int kScanChain = 16;

// The join of all runs so far. They are joined in chains of chains, so that a rounding error grows with the logarithm
// of their count. The last level is one long chain.
template <class Run, int kLevels> class Prefix {
 public:
  GRADOPS_INLINE Prefix() {
    for (Run& chain : chains_) chain = Run::empty();
  }

  GRADOPS_INLINE void add(Run run) {
    ++count_;
    bool carries = true;
    GRADOPS_UNROLL
    for (unsigned level = 0, span = kScanChain; level < kLevels; ++level, span *= kScanChain) {
      if (carries) run = join(chains_[level], run);
      const bool is_full = level + 1 < kLevels && count_ % span == 0;
      if (carries) chains_[level] = is_full ? Run::empty() : run;
      carries = is_full;
    }
    total = chains_[0];
    GRADOPS_UNROLL
    for (unsigned level = 1, span = kScanChain; level < kLevels; ++level, span *= kScanChain) {
      if (count_ >= span) total = join(chains_[level], total);
    }
  }

  Run total = Run::empty();

 private:
  Run chains_[kLevels];
  unsigned long count_ = 0;
};

}  // namespace gradops::kernels::rows
