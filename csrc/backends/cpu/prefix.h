// The running total of a scan. kernels/rows/algorithm.h describes a Run.
#pragma once

#include "math/config.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {

constexpr int kScanChain = 16;

// The join of all runs so far. Each level joins kScanChain runs of the level below, so that the rounding error grows
// with the logarithm of their count. The top level has no such limit.
template <class Run, int kLevels> class Prefix {
 public:
  GRADOPS_INLINE Prefix() {
    for (Run& chain : chains_) chain = Run::empty();
  }

  GRADOPS_INLINE void add(Run run) {
    ++count_;
    bool carries = true;
    for (unsigned level = 0, span = kScanChain; level < kLevels; ++level, span *= kScanChain) {
      if (carries) run = join(chains_[level], run);
      const bool is_full = level + 1 < kLevels && count_ % span == 0;
      if (carries) chains_[level] = is_full ? Run::empty() : run;
      carries = is_full;
    }
    total = chains_[0];
    for (unsigned level = 1, span = kScanChain; level < kLevels; ++level, span *= kScanChain) {
      if (count_ >= span) total = join(chains_[level], total);
    }
  }

  Run total = Run::empty();

 private:
  Run chains_[kLevels];
  unsigned long count_ = 0;
};

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
