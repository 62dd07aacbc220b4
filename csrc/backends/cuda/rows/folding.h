// The Io of the algorithms that fold and map.
#pragma once

#include "backends/cuda/rows/lane.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

// With kInRegisters a lane has one chain, and loads it once. Otherwise each pass reads the row again, mostly from a
// cache.
template <class Stored, class Number, bool kInRegisters> class FoldingLane : public Lane<Stored, Number, kInRegisters> {
  using Base = Lane<Stored, Number, kInRegisters>;
  using Base::is_cut;
  using Base::kElements, Base::work_, Base::seat_, Base::member_, Base::part_, Base::row_, Base::is_real_;
  using typename Base::Inputs;

 public:
  using V = Number;
  using T = typename V::Element;

  GRADOPS_INLINE explicit FoldingLane(const RowWork& work) : Base(work) {
    if constexpr (kInRegisters) held_ = this->load(chain_at(0));
  }

  template <class Op, bool kKeeps = false, class Mask, class F> GRADOPS_INLINE auto fold(Mask mask, F f) {
    using Result = rows::ValuesOf<V, F>;
    Result result = rows::filled<Result>(Op::kIdentity);
    const int number = folds_++;
    if (is_cut() && number > work_.fold) return result;
    if constexpr (!std::is_same_v<Mask, rows::Everywhere>) {
      const bool is_wanted = any(mask) && is_real_;
      if (!(work_.grid.shared_bytes > 0 ? any_in_block(is_wanted) : any_in_warp(is_wanted))) return result;
    }
    if (!is_cut() || number == work_.fold) {
      result = fold_own_chains<Op, kKeeps>(f);
    } else if (is_real_ && member_ < work_.parts) {
      for_each(result, [&](V& x, int k) { x.r[0] = read(partial_result(number, k, member_)); });
    }
    result = join_team<Op>(result);
    if (is_cut() && number == work_.fold && is_real_ && member_ == 0)
      for_each(result, [&](V& x, int k) { write(partial_result(number, k, part_), x.uniform()); });
    return result;
  }

  template <class F> GRADOPS_INLINE static auto kept([[maybe_unused]] F f) {
    if constexpr (kHasRoomToKeep) {
      return [](rows::Entry<V> at) { return at.kept; };
    } else {
      return f;
    }
  }

  template <class F> GRADOPS_INLINE void map(F f) {
    if (!is_last_launch()) return;
    for_each_chain(/*is_backwards=*/true, [&](const Inputs& inputs, const Chain& chain) {
      GRADOPS_UNROLL
      for (int p = 0; p < kChainPackets; ++p) {
        if (!chain.has(p)) break;
        auto entries = this->entries_of(inputs, chain, p);
        rows::ValuesOf<V, F> results[kElements];
        GRADOPS_UNROLL
        for (int e = 0; e < kElements; ++e) {
          if constexpr (kHasRoomToKeep) entries.at[e].kept = kept_[p][e];
          results[e] = this->apply(f, entries.at[e]);
        }
        Base::store(results, chain, p);
      }
    });
  }

  GRADOPS_INLINE void store(V y, int k) const {
    if (is_last_launch()) Base::store(y, k);
  }

 private:
  // Half types recompute instead of caching: a chain has twice the elements, and their formulas are cheap.
  static constexpr bool kHasRoomToKeep = kInRegisters && !V::is_for_halves;

  GRADOPS_INLINE bool is_last_launch() const { return !is_cut() || folds_ == work_.fold; }

  GRADOPS_INLINE T* partial_result(int fold, int value, unsigned part) const {
    const int64_t array = fold * rows::kMostValues + value;
    return static_cast<T*>(work_.partial_results) + (array * work_.rows + row_) * work_.parts + part;
  }

  template <class Result, class Visit> GRADOPS_INLINE static void for_each(Result& result, Visit visit) {
    GRADOPS_UNROLL
    for (int k = 0; k < Result::kCount; ++k) visit(result.at[k], k);
  }

  GRADOPS_INLINE Chain chain_at(unsigned number) const {
    const int lane = static_cast<int>(this->lane()), neighbour = lane & ((1 << work_.gap_bits) - 1);
    const int first = (lane - neighbour) * kElements + neighbour;
    if constexpr (kInRegisters) return {work_, first, static_cast<int>(this->own_length()) - first};
    return Chain::from(work_, int64_t{number} * work_.chain_gap + first, this->own_length());
  }

  // A pass that runs opposite to the previous one starts with the data that is still in the cache.
  template <class Visit> GRADOPS_INLINE void for_each_chain([[maybe_unused]] bool is_backwards, Visit visit) {
    if constexpr (kInRegisters) {
      visit(held_, chain_at(0));
    } else {
      GRADOPS_NO_UNROLL
      for (unsigned done = 0; done < work_.chains; ++done) {
        const Chain chain = chain_at(is_backwards ? work_.chains - 1 - done : done);
        if (chain.has(0)) visit(this->load(chain), chain);
      }
    }
  }

  template <class Op, bool kKeeps, class F> GRADOPS_INLINE auto fold_own_chains(F f) {
    using Result = rows::ValuesOf<V, F>;
    constexpr bool is_max = std::is_same_v<Op, rows::Max>;  // exact in any order, so it can run backwards
    Result total = rows::filled<Result>(Op::kIdentity);
    math::Wide<V> totals[Result::kCount];
    for_each(total, [&](V& x, int k) { totals[k] = {x, 0}; });
    for_each_chain(is_max, [&](const Inputs& inputs, const Chain& chain) {
      total = rows::filled<Result>(Op::kIdentity);
      GRADOPS_UNROLL
      for (int p = 0; p < kChainPackets; ++p) {
        if (!chain.has(p)) break;
        auto entries = this->entries_of(inputs, chain, p);
        GRADOPS_UNROLL
        for (int e = 0; e < kElements; ++e) {
          if constexpr (kHasRoomToKeep && !kKeeps) entries.at[e].kept = kept_[p][e];
          const Result terms = this->apply(f, entries.at[e]);
          if constexpr (kHasRoomToKeep && kKeeps) kept_[p][e] = terms.at[0];
          if (chain.has(p, e)) for_each(total, [&](V& x, int k) { x = combine<Op>(x, terms.at[k]); });
        }
      }
      if constexpr (!kInRegisters) for_each(total, [&](V& x, int k) { totals[k] = Op::add(totals[k], x); });
    });
    if constexpr (!kInRegisters) for_each(total, [&](V& x, int k) { x = Op::result(totals[k]); });
    if constexpr (is_max) for_each(total, [](V& x, int) { x = x + 0; });  // or the order would pick 0 or -0
    return total;
  }

  // fmax skips NaN too, and is one instruction.
  template <class Op> GRADOPS_INLINE static V combine(V total, V term) {
    if constexpr (!std::is_same_v<Op, rows::Max>) return Op::combine(total, term);
    total.r[0] = ::fmax(total.r[0], term.r[0]);
    return total;
  }

  // A butterfly reduction within a warp, over the bits of the thread index from `first` up to but excluding `end`.
  template <class Op, class Result> GRADOPS_INLINE static void join_threads(Result& result, int first, int end) {
    GRADOPS_NO_UNROLL
    for (int bit = first; bit < end; bit *= 2) {
      for_each(result, [&](V& x, int) {
        V other;
        other.r[0] = shuffle_xor(x.r[0], bit);
        x = combine<Op>(x, other);
      });
    }
  }

  // Reduces over a team, and gives every member the result. The block's first warps combine the per-warp results.
  template <class Op, class Result> GRADOPS_INLINE Result join_team(Result result) const {
    const int gap_bits = this->is_across() ? work_.row_bits : 0, end = 1 << (gap_bits + work_.team_bits);
    join_threads<Op>(result, 1 << gap_bits, end < kWarp ? end : kWarp);
    if (work_.grid.shared_bytes == 0) return result;
    const int joined_bits = gap_bits < kWarpBits ? kWarpBits - gap_bits : 0, warp_bits = work_.team_bits - joined_bits;
    const unsigned count = 1 << (work_.row_bits + warp_bits), thread = thread_index();
    Result *const of_warps = shared_memory<Result>(), *const of_rows = reinterpret_cast<Result*>(
                                                          shared_memory<T>() + count * rows::kMostValues);
    if ((member_ & ((1 << joined_bits) - 1)) == 0) of_warps[seat_ << warp_bits | member_ >> joined_bits] = result;
    sync_block();
    if (thread / kWarp * kWarp < count) {
      result = thread < count ? of_warps[thread] : rows::filled<Result>(Op::kIdentity);
      join_threads<Op>(result, 1, 1 << warp_bits);
      if (thread < count && (thread & ((1 << warp_bits) - 1)) == 0) of_rows[thread >> warp_bits] = result;
    }
    sync_block();
    return of_rows[seat_];
  }

  Inputs held_;
  V kept_[kChainPackets][kElements] = {};
  int folds_ = 0;
};

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
