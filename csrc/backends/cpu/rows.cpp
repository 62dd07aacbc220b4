// The loop of the row ops, beside that of tiny_rows.h. Compiled once for each instruction set.
//
// The order of a row's additions depends on its length alone, so no stride and no count of threads changes a bit. A
// short row is tiny_rows.h's. In a long one, element i joins chain i mod kLanes. Each chain is summed kChain terms
// at a time into a compensated total; a tree joins the chains of a segment; and the segments' sums are compensated too.
#include <memory>
#include <utility>

#include "backends/cpu/row_lengths.h"
#include "backends/cpu/row_panels.h"
#include "backends/cpu/tiny_rows.h"
#include "kernels/rows/launch.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {
namespace {

template <class T> class RowLanes {
 public:
  using V = math::Number<T, 1>;
  static constexpr int kLanes = V::lanes;

  RowLanes(const RowPlan& plan, const RowSchedule& schedule, int64_t row, int64_t left, std::unique_ptr<T[]>& scratch)
      : scratch_(scratch),
        plan_(plan),
        schedule_(schedule),
        mover_(plan, schedule.along, row, left),
        steps_(schedule.along ? (plan.length + kLanes - 1) / kLanes : plan.length),
        segment_steps_(schedule.along ? kSegment / kLanes : kSegment) {}

  template <class Op, class F> GRADOPS_INLINE auto fold(typename V::Mask wanted, F f) {
    return any(wanted) ? fold_segments<Op>(f) : rows::filled<rows::ValuesOf<V, F>>(Op::kIdentity);
  }

  template <class F> GRADOPS_INLINE void map(F f) {
    for_all_parts([&](const Staged& staged, int64_t first, int count)
                      __attribute__((always_inline)) { map_steps(f, staged, first, count); });
  }

  template <class F> GRADOPS_INLINE auto keep(F f) {
    if (!scratch_) scratch_.reset(new T[steps_ * kLanes]);
    const auto keep_steps = [&](const Staged& staged, int64_t first, int count) __attribute__((always_inline)) {
      const Steps steps = steps_of(staged);
      const F own = f;
      T* const to = scratch_.get() + first * kLanes;
      // While it computes, the next row of x arrives, and this row of the second input and of the output.
      const T *next = steps.from[0] + plan_.operands[rows::kFirstRow].inner_stride * schedule_.along,
              *output = mover_.in_place(rows::kFirstOutput, first, count);
      for (int i = 0; i < count; ++i) {
        __builtin_prefetch(next + i * kLanes, 0, 2);
        __builtin_prefetch(steps.from[1] + i * kLanes, 0, 2);
        __builtin_prefetch((output ? output : to) + i * kLanes, 1, 2);
        steps.apply(own, i).store(to + i * kLanes);
      }
    };
    for_all_parts(keep_steps);
    kept_ = scratch_.get();
    return [](rows::Entry<V> entry) { return entry.kept; };
  }

  // Each lane goes through a row of its own.
  template <bool kBackwards, class Leaf, class Finish> GRADOPS_INLINE void scan(Leaf leaf, Finish finish) {
    using Run = std::invoke_result_t<Leaf, rows::Entry<V>>;
    rows::Prefix<Run, 5> before;
    Run chain = Run::empty();
    int length = 0;
    const auto next = [&](rows::Entry<V> entry) __attribute__((always_inline)) {
      if (length++ == rows::kScanChain) before.add(std::exchange(chain, Run::empty())), length = 1;
      chain = join(chain, leaf(entry));
      return finish(join(before.total, chain), entry);
    };
    for (int64_t done = 0; done < steps_; done += kMostSteps) {
      const int count = static_cast<int>(std::min<int64_t>(steps_ - done, kMostSteps));
      const int64_t first = kBackwards ? steps_ - done - count : done;
      stage(staged_, first, count);
      map_steps<kBackwards>(next, staged_, first, count);
    }
  }

  double option(int k) const { return plan_.options[k]; }
  int64_t length() const { return plan_.length; }
  Type type() const { return plan_.type; }

  GRADOPS_INLINE V number(int k) const {
    T lanes[kLanes];
    mover_.load_numbers(rows::kFirstNumber + k, lanes);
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

  // Some steps of the input rows. A row that fits is moved once for all folds.
  struct Staged {
    int64_t first = -1;
    const T* from[rows::kMostRows];
    alignas(64) T buffers[rows::kMostRows][kMostSteps * kLanes];
  };

  // Those of the elements of each step.
  struct Indices {
    V first;
    T step;
    GRADOPS_INLINE V at(int i) const { return fma(V(static_cast<T>(i)), step, first); }
  };
  GRADOPS_INLINE Indices indices_from(int64_t first) const {
    const V start = static_cast<T>(first);
    return schedule_.along ? Indices{fma(start, kLanes, V::load(kLaneNumbers<T>)), kLanes} : Indices{start, 1};
  }

  // Where the operands of some steps are. The stores cannot alias a copy of this.
  struct Steps {
    const T* from[rows::kMostRows];
    const T* kept;
    Indices indices;

    template <class F> GRADOPS_INLINE auto apply(F f, int step) const {
      return rows::apply_to_elements<V>(f, [&](int k) {
        return k == rows::kIndex ? indices.at(step) : V::load((k == rows::kKept ? kept : from[k]) + step * kLanes);
      });
    }
  };
  // Until something is kept, any memory will do for what nobody reads.
  GRADOPS_INLINE Steps steps_of(const Staged& staged) const {
    return {{staged.from[0], staged.from[1], staged.from[2]},
            kept_ ? kept_ + staged.first * kLanes : staged.from[0],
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

  template <class Op, class F> GRADOPS_OUTLINE auto fold_segments(F f) {
    using Result = rows::ValuesOf<V, F>;
    if (segments() == 1) return fold_segment<Op>(f, 0, staged_);
    std::unique_ptr<Result[]> shared(schedule_.share ? new Result[segments()] : nullptr);
    if (shared)
      share_segments([&](int64_t segment, Staged& staged) { shared[segment] = fold_segment<Op>(f, segment, staged); });
    math::Wide<V> totals[Result::kCount];
    for (auto& total : totals) total = {Op::kIdentity, 0};
    for (int64_t segment = 0; segment < segments(); ++segment) {
      const Result part = shared ? shared[segment] : fold_segment<Op>(f, segment, staged_);
      for (int k = 0; k < Result::kCount; ++k) totals[k] = Op::add(totals[k], part.at[k]);
    }
    Result result;
    for (int k = 0; k < Result::kCount; ++k) result.at[k] = Op::result(totals[k]);
    return result;
  }

  template <class Op, class F>
  GRADOPS_OUTLINE __attribute__((flatten)) auto fold_segment(F f, int64_t segment, Staged& staged) const {
    using Result = rows::ValuesOf<V, F>;
    const int chains = schedule_.along ? 1 : kLanes;  // along a row, each lane is one
    math::Wide<V> totals[Result::kCount][kLanes];
    for (auto& of_value : totals) {
      for (int chain = 0; chain < chains; ++chain) of_value[chain] = {Op::kIdentity, 0};
    }
    for_each_part(segment, staged, [&](int64_t first, int count) {
      const Steps steps = steps_of(staged);
      const int ragged = schedule_.along && first + count == steps_ ? count - 1 : -1;
      for (int block = 0; block < count; block += kChain * chains) {
        const int end = block + kChain * chains < count ? block + kChain * chains : count;
        for (int chain = 0; chain < chains; ++chain) {
          Result part = rows::filled<Result>(Op::kIdentity);
          for (int i = block + chain; i < end; i += chains) {
            Result terms = steps.apply(f, i);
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

  template <class Visit> GRADOPS_INLINE void for_all_parts(Visit visit) {
    const auto visit_segment = [&](int64_t segment, Staged& staged) __attribute__((noinline, flatten)) {
      for_each_part(segment, staged, [&](int64_t first, int count) { visit(staged, first, count); });
    };
    if (schedule_.share) return share_segments(visit_segment);
    for (int64_t segment = 0; segment < segments(); ++segment) visit_segment(segment, staged_);
  }

  template <bool kBackwards = false, class F>
  GRADOPS_INLINE void map_steps(F f, const Staged& staged, int64_t first, int count) const {
    constexpr int outputs = rows::ValuesOf<V, F>::kCount;
    alignas(64) T buffers[outputs][kMostSteps * kLanes];
    T* to[outputs];
#pragma GCC unroll 2
    for (int k = 0; k < outputs; ++k) {
      if (!(to[k] = mover_.in_place(rows::kFirstOutput + k, first, count))) to[k] = buffers[k];
    }
    const Steps steps = steps_of(staged);
    for (int n = 0; n < count; ++n) {
      const int i = kBackwards ? count - 1 - n : n;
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

  std::unique_ptr<T[]>& scratch_;  // outlives the rows
  const T* kept_ = nullptr;
  const RowPlan& plan_;
  const RowSchedule& schedule_;
  const RowMover<T> mover_;
  const int64_t steps_, segment_steps_;
  Staged staged_;
};

struct RowLoop {
  template <class Algorithm, class T>
  static void run(const RowPlan& plan, const RowSchedule* schedule, int64_t begin, int64_t end) {
    if (schedule->along || !RowPanels<T>::suits(plan)) return run_in_place<Algorithm, T>(plan, schedule, begin, end);
    RowPanels<T>::for_each(plan, begin, end, [](const RowPlan& panel, int64_t rows) {
      constexpr RowSchedule across{};
      run_in_place<Algorithm, T>(panel, &across, 0, rows);
    });
  }

  template <class Algorithm, class T>
  static void run_in_place(const RowPlan& plan, const RowSchedule* schedule, int64_t begin, int64_t end) {
    if (!schedule->along && TinyRows<T, false>::suits(plan))
      return run_tiny<Algorithm, TinyRows<T, false>>(plan, begin, end);
    if constexpr (!std::is_base_of_v<rows::Scanning, Algorithm>) {
      if (schedule->along && TinyRows<T, true>::suits(plan))
        return run_tiny<Algorithm, TinyRows<T, true>>(plan, begin, end);
    }
    run_others<Algorithm, RowLanes<T>>(plan, *schedule, begin, end);
  }

  template <class Algorithm, class Io>
  GRADOPS_OUTLINE __attribute__((flatten)) static void run_tiny(const RowPlan& plan, int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row += Io::kRows) {
      Io io(plan, row, end - row);
      Algorithm::template run<typename Io::V>(io);
    }
  }

  template <class Algorithm, class Io>
  GRADOPS_OUTLINE __attribute__((flatten)) static void run_others(const RowPlan& plan, const RowSchedule& schedule,
                                                                  int64_t begin, int64_t end) {
    std::unique_ptr<typename Io::V::Element[]> scratch;
    for (int64_t row = begin; row < end; row += schedule.along ? 1 : Io::kLanes) {
      Io io(plan, schedule, row, end - row, scratch);
      Algorithm::template run<typename Io::V>(io);
    }
  }
};

}  // namespace

void run_rows(const RowPlan& plan, const RowSchedule& schedule, int64_t begin, int64_t end) {
  rows::launch<RowLoop>(plan, &schedule, begin, end);
}

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
