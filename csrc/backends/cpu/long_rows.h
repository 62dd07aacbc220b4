// The Io of long rows.
//
// Element i goes to chain i mod kLanes. Each chain is summed in blocks of kChain terms into a compensated total. A tree
// adds up the chains of a segment, and the sum over the segments is compensated too.
#pragma once

#include <memory>

#include "backends/cpu/row_lanes.h"
#include "backends/cpu/row_lengths.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {

template <class T> class LongRows {
 public:
  using V = math::Number<T, 1>;
  static constexpr int kLanes = V::lanes;

  LongRows(const RowPlan& plan, const RowSchedule& schedule, int64_t row, int64_t left, std::unique_ptr<T[]>& scratch)
      : scratch_(scratch),
        plan_(plan),
        schedule_(schedule),
        mover_(plan, schedule.along, row, left),
        steps_(schedule.along ? (plan.length + kLanes - 1) / kLanes : plan.length),
        segment_steps_(schedule.along ? kSegment / kLanes : kSegment) {}

  template <class Op, bool kKeeps = false, class Mask, class F> GRADOPS_INLINE auto fold(Mask wanted, F f) {
    if (kKeeps && !scratch_) scratch_.reset(new T[steps_ * kLanes]);
    return any(wanted) ? fold_segments<Op, kKeeps>(f) : rows::filled<rows::ValuesOf<V, F>>(Op::kIdentity);
  }

  template <class F> GRADOPS_INLINE static auto kept(F) {
    return [](rows::Entry<V> entry) { return entry.kept; };
  }

  template <class F> GRADOPS_INLINE void map(F f) {
    const auto map_segment = [&](int64_t segment, Staged& staged) __attribute__((noinline, flatten)) {
      for_each_part(segment, staged, [&](int64_t first, int count) { map_steps(f, staged, first, count); });
    };
    if (schedule_.share) return share_segments(map_segment);
    for (int64_t segment = 0; segment < segments(); ++segment) map_segment(segment, staged_);
  }

  double option(int k) const { return plan_.options[k]; }
  int64_t length() const { return plan_.length; }
  Type type() const { return plan_.type; }

  GRADOPS_INLINE V number(int k) const {
    T lanes[kLanes];
    mover_.load_numbers(rows::kFirstNumber + k, lanes);
    return V::load(lanes);
  }

  GRADOPS_INLINE V element(V index) const {
    T lanes[kLanes];
    index.store(lanes);
    mover_.load_elements(lanes);
    return V::load(lanes);
  }

  GRADOPS_INLINE void store(V y, int k) const {
    if (!plan_.operands[rows::kFirstOutput + k].data) return;
    T lanes[kLanes];
    y.store(lanes);
    mover_.store(rows::kFirstOutput + k, 0, 1, lanes);
  }

 private:
  static constexpr int kMostSteps = RowMover<T>::kMostSteps;
  static_assert(kMostSteps % (kChain * kLanes) == 0);

  // A staged part of the input rows. A row that fits in one part is copied only once for all folds.
  struct Staged {
    int64_t first = -1;
    const T* from[rows::kMostRows];
    alignas(64) T buffers[rows::kMostRows][kMostSteps * kLanes];
  };

  // The index in the row of each step's elements.
  struct Indices {
    V first;
    T step;
    GRADOPS_INLINE V at(int i) const { return fma(V(static_cast<T>(i)), step, first); }
  };
  GRADOPS_INLINE Indices indices_from(int64_t first) const {
    const V start = static_cast<T>(first);
    return schedule_.along ? Indices{fma(start, kLanes, V::load(kLaneNumbers<T>)), kLanes} : Indices{start, 1};
  }

  // Pointers to the operands of some steps. Used as a local copy, which the stores cannot alias.
  struct Steps {
    const T* from[rows::kMostRows];
    T* kept;
    Indices indices;

    template <class F> GRADOPS_INLINE auto apply(F f, int step) const {
      return rows::apply_to_elements<V>(f, [&](int k) {
        return k == rows::kIndex ? indices.at(step) : V::load((k == rows::kKept ? kept : from[k]) + step * kLanes);
      });
    }
  };
  // Before any fold with kKeeps, `kept` is never used, so it points to an arbitrary valid address.
  GRADOPS_INLINE Steps steps_of(const Staged& staged) const {
    return {{staged.from[0], staged.from[1], staged.from[2]},
            scratch_ ? scratch_.get() + staged.first * kLanes : const_cast<T*>(staged.from[0]),
            indices_from(staged.first)};
  }

  GRADOPS_INLINE void stage(Staged& staged, int64_t first, int count) const {
    if (staged.first == first) return;
    staged.first = first;
    for (int k = 0; k < rows::kMostRows; ++k) {
      if (!plan_.operands[k].data) {
        staged.from[k] = staged.from[0];
      } else if (!(staged.from[k] = mover_.in_place(k, first, count))) {
        mover_.load(k, first, count, staged.buffers[k]);
        staged.from[k] = staged.buffers[k];
      }
    }
  }

  // Calls visit(first, count) for each part of a segment, once that is staged.
  template <class Visit> GRADOPS_INLINE void for_each_part(int64_t segment, Staged& staged, Visit visit) const {
    for (int64_t first = segment * segment_steps_; first < (segment + 1) * segment_steps_ && first < steps_;
         first += kMostSteps) {
      const int count = steps_ - first < kMostSteps ? static_cast<int>(steps_ - first) : kMostSteps;
      stage(staged, first, count);
      visit(first, count);
    }
  }

  int64_t segments() const { return (plan_.length + kSegment - 1) / kSegment; }

  template <class Visit> void share_segments(Visit visit) const {
    schedule_.share(segments(), &visit, [](void* context, int64_t segment) {
      Staged staged;
      (*static_cast<Visit*>(context))(segment, staged);
    });
  }

  template <class Op, bool kKeeps, class F> GRADOPS_OUTLINE auto fold_segments(F f) {
    using Result = rows::ValuesOf<V, F>;
    if (segments() == 1) return fold_segment<Op, kKeeps>(f, 0, staged_);
    std::unique_ptr<Result[]> shared(schedule_.share ? new Result[segments()] : nullptr);
    if (shared)
      share_segments(
          [&](int64_t segment, Staged& staged) { shared[segment] = fold_segment<Op, kKeeps>(f, segment, staged); });
    math::Wide<V> totals[Result::kCount];
    for (auto& total : totals) total = {Op::kIdentity, 0};
    for (int64_t segment = 0; segment < segments(); ++segment) {
      const Result part = shared ? shared[segment] : fold_segment<Op, kKeeps>(f, segment, staged_);
      for (int k = 0; k < Result::kCount; ++k) totals[k] = Op::add(totals[k], part.at[k]);
    }
    Result result;
    for (int k = 0; k < Result::kCount; ++k) result.at[k] = Op::result(totals[k]);
    return result;
  }

  template <class Op, bool kKeeps, class F>
  GRADOPS_OUTLINE __attribute__((flatten)) auto fold_segment(F f, int64_t segment, Staged& staged) const {
    using Result = rows::ValuesOf<V, F>;
    const int chains = schedule_.along ? 1 : kLanes;  // along a row, the lanes are the chains
    math::Wide<V> totals[Result::kCount][kLanes];
    for (auto& of_value : totals) {
      for (int chain = 0; chain < chains; ++chain) of_value[chain] = {Op::kIdentity, 0};
    }
    for_each_part(segment, staged, [&](int64_t first, int count) {
      const Steps steps = steps_of(staged);
      const bool is_ragged = schedule_.along && first + count == steps_ && plan_.length % kLanes != 0;
      const int ragged = is_ragged ? count - 1 : -1;
      // During a sum, prefetch the next row of the first two inputs, and this row of the output.
      const bool fits_twice = schedule_.along && segments() == 1;  // in the L2 cache
      const auto next = [&](int k) { return steps.from[k] + plan_.operands[k].inner_stride * fits_twice; };
      const T* const output = mover_.in_place(rows::kFirstOutput, first, count);
      const T* const upcoming[] = {next(0), next(1), output ? output : steps.kept};
      for (int block = 0; block < count; block += kChain * chains) {
        const int end = block + kChain * chains < count ? block + kChain * chains : count;
        for (int chain = 0; chain < chains; ++chain) {
          Result part = rows::filled<Result>(Op::kIdentity);
          for (int i = block + chain; i < end; i += chains) {
#pragma GCC unroll 3
            for (const T* row : upcoming) {
              if constexpr (std::is_same_v<Op, rows::Sum>) __builtin_prefetch(row + i * kLanes, 0, 2);
            }
            Result terms = steps.apply(f, i);
            if constexpr (kKeeps) terms.at[0].store(steps.kept + i * kLanes);
            if (i == ragged) [[unlikely]] {
#pragma GCC unroll 4
              for (V& term : terms.at) term = select(real_lanes_of_last_step(), term, Op::kIdentity);
            }
            combine<Op>(part, terms);
          }
#pragma GCC unroll 4
          for (int k = 0; k < Result::kCount; ++k) totals[k][chain] = Op::add(totals[k][chain], part.at[k]);
        }
      }
    });
    Result result;
    for (int k = 0; k < Result::kCount; ++k) result.at[k] = join_chains<Op>(totals[k], chains);
    return result;
  }

  GRADOPS_INLINE typename V::Mask real_lanes_of_last_step() const {
    return V::load(kLaneNumbers<T>) < static_cast<double>(plan_.length - (steps_ - 1) * kLanes);
  }

  template <class Op> GRADOPS_OUTLINE V join_chains(const math::Wide<V>* totals, int chains) const {
    if (schedule_.along) return join_lanes<Op>(Op::result(totals[0]));
    V sums[kLanes];
    sums[0] = Op::result(totals[0]);
    for (int chain = 1; chain < chains; ++chain) sums[chain] = Op::result(totals[chain]);
    for (int half = chains / 2; half > 0; half /= 2) {
      for (int chain = 0; chain < half; ++chain) sums[chain] = Op::combine(sums[chain], sums[chain + half]);
    }
    return sums[0];
  }

  template <class F> GRADOPS_INLINE void map_steps(F f, const Staged& staged, int64_t first, int count) const {
    constexpr int outputs = rows::ValuesOf<V, F>::kCount;
    alignas(64) T buffers[outputs][kMostSteps * kLanes];
    T* to[outputs];
#pragma GCC unroll 2
    for (int k = 0; k < outputs; ++k) {
      if (!(to[k] = mover_.in_place(rows::kFirstOutput + k, first, count))) to[k] = buffers[k];
    }
    const Steps steps = steps_of(staged);
    for (int i = 0; i < count; ++i) {
      const auto results = steps.apply(f, i);
#pragma GCC unroll 2
      for (int k = 0; k < outputs; ++k) results.at[k].store(to[k] + i * kLanes);
    }
#pragma GCC unroll 2
    for (int k = 0; k < outputs; ++k) {
      if (to[k] == buffers[k] && plan_.operands[rows::kFirstOutput + k].data)
        mover_.store(rows::kFirstOutput + k, first, count, buffers[k]);
    }
  }

  std::unique_ptr<T[]>& scratch_;  // owned by the caller, and reused for all its rows
  const RowPlan& plan_;
  const RowSchedule& schedule_;
  const RowMover<T> mover_;
  const int64_t steps_, segment_steps_;
  Staged staged_;
};

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
