// The Io of the algorithms that scan.
#pragma once

#include "backends/cuda/rows/lane.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

// Each lane's chain is consecutive elements, and is a leaf of a binary tree of runs. A leaf's exclusive prefix is
// joined from the root down (Blelloch 1990), so it does not depend on how many levels of the tree one block holds.
template <class Stored, class Number> class ScanningLane : public Lane<Stored, Number> {
  using Base = Lane<Stored, Number>;
  using Base::kElements, Base::work_, Base::seat_, Base::member_, Base::part_, Base::row_, Base::is_real_;

 public:
  using V = Number;
  using Base::Base;

  template <bool kBackwards, class Leaf, class Finish> GRADOPS_INLINE void scan(Leaf leaf, Finish finish) const {
    using Run = std::invoke_result_t<Leaf, rows::Entry<V>>;
    static_assert(sizeof(Run) <= kMostInRun * sizeof(V));
    const RowWork::Level& level = work_.level;
    const int64_t lane = this->lane();
    const bool exists = is_real_ && lane < level.leaves;
    const int64_t first = exists ? (kBackwards ? level.leaves - 1 - lane : lane) * work_.chain_gap : 0;
    const Chain chain = Chain::from(work_, first, exists && !level.runs ? this->length() : 0);
    const auto inputs = this->load(chain);
    const auto go_through_chain = [&](Run run, auto writes) {
      GRADOPS_UNROLL
      for (int packets = 0; packets < kChainPackets; ++packets) {
        const int p = kBackwards ? kChainPackets - 1 - packets : packets;
        if (!chain.has(p)) continue;
        const auto entries = this->entries_of(inputs, chain, p);
        [[maybe_unused]] std::invoke_result_t<Finish, Run, rows::Entry<V>> results[kElements] = {};
        GRADOPS_UNROLL
        for (int elements = 0; elements < kElements; ++elements) {
          const int e = kBackwards ? kElements - 1 - elements : elements;
          if (chain.has(p, e)) run = join(run, leaf(entries.at[e]));
          if constexpr (decltype(writes)::value) results[e] = finish(run, entries.at[e]);
        }
        if constexpr (decltype(writes)::value) this->store(results, chain, p);
      }
      return run;
    };

    Run* const own = static_cast<Run*>(level.runs) + (level.runs ? row_ * level.leaves + lane : 0);
    Run* const of_part = static_cast<Run*>(level.above) + (level.above ? row_ * work_.parts + part_ : 0);
    if (work_.team_bits > 0)
      grow_tree(level.runs && exists ? read(own) : go_through_chain(Run::empty(), std::false_type{}));
    if (level.rises) {
      if (is_real_ && member_ == 0) write(of_part, node<Run>(1));
      return;
    }
    Run before = level.above && is_real_ ? read(of_part) : Run::empty();
    GRADOPS_NO_UNROLL
    for (int height = work_.team_bits - 1; height >= 0; --height) {
      const unsigned number = (member_ + (1 << work_.team_bits)) >> height;
      if (number & 1) before = join(before, node<Run>(number - 1));
    }
    if (level.runs && exists) write(own, before);
    go_through_chain(before, std::true_type{});
  }

 private:
  // The root is 1, and the children of k are 2 k and 2 k + 1.
  template <class Run> GRADOPS_INLINE Run& node(unsigned k) const {
    return shared_memory<Run>()[work_.is_across ? k << work_.row_bits | seat_ : seat_ << (work_.team_bits + 1) | k];
  }

  template <class Run> GRADOPS_INLINE void grow_tree(Run leaf) const {
    node<Run>(member_ + (1 << work_.team_bits)) = leaf;
    GRADOPS_NO_UNROLL
    for (unsigned width = 1 << (work_.team_bits - 1); width > 0; width /= 2) {
      sync_block();
      const unsigned k = width + member_;
      if (member_ < width) node<Run>(k) = join(node<Run>(2 * k), node<Run>(2 * k + 1));
    }
  }
};

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
