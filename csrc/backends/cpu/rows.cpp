// The one loop of the row ops. Compiled once for each instruction set.
//
// The order of a row's additions depends on its length alone, so no stride and no count of threads changes a bit. A
// short row is one chain of terms. In a long one, element i joins chain i mod kLanes. Each chain is summed kDepth terms
// at a time into a compensated total; a tree joins the chains of a segment; and the segments' sums are compensated too.
#include <memory>

#include "backends/cpu/row_mover.h"
#include "kernels/rows/launch.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {
namespace {

using rows::Values;

template <class T> class RowLanes {
 public:
  using V = math::Number<T, 1>;
  static constexpr int kLanes = V::lanes;

  RowLanes(const RowPlan& plan, const RowSchedule& schedule, int64_t row, int64_t left)
      : plan_(plan),
        schedule_(schedule),
        mover_(plan, schedule.along, row, left),
        steps_(schedule.along ? (plan.length + kLanes - 1) / kLanes : plan.length),
        segment_steps_(schedule.along ? kSegment / kLanes : kSegment) {
    if (is_tiny()) stage(staged_, 0, static_cast<int>(steps_));
  }

  template <class Op, class F> GRADOPS_INLINE auto fold(typename V::Mask wanted, F f) {
    auto total = filled<rows::ValuesOf<V, F>>(Op::kIdentity);
    if (!any(wanted)) return total;
    if (!is_tiny()) return fold_segments<Op>(f);
    for (int i = 0; i < steps_; ++i) combine<Op>(total, staged_.apply(f, i));
    return total;
  }

  template <class F> GRADOPS_INLINE void map(F f) {
    if (is_tiny()) return map_steps(f, staged_, 0, static_cast<int>(steps_));
    map_segments(f);
  }

  double option(int k) const { return plan_.options[k]; }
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
  static constexpr int kDepth = 16, kMostSteps = RowMover<T>::kMostSteps;
  static_assert(kMostSteps % (kDepth * kLanes) == 0 && kMostSteps >= kShortRow);

  // Some steps of the input rows. A row that fits is moved once for all folds.
  struct Staged {
    int64_t first = -1;
    const T* from[rows::kMostRows];
    alignas(64) T buffers[rows::kMostRows][kMostSteps * kLanes];

    template <class F> GRADOPS_INLINE auto apply(F f, int step) const {
      return rows::apply_to_elements<V>(f, [&](int k) { return V::load(from[k] + step * kLanes); });
    }
  };

  bool is_tiny() const { return plan_.length <= kDepth; }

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

  template <class Result> GRADOPS_INLINE static Result filled(double x) {
    Result result;
#pragma GCC unroll 3
    for (int k = 0; k < Result::kCount; ++k) result.at[k] = x;
    return result;
  }

  template <class Op, int N> GRADOPS_INLINE static void combine(Values<V, N>& total, const Values<V, N>& terms) {
#pragma GCC unroll 3
    for (int k = 0; k < N; ++k) total.at[k] = Op::combine(total.at[k], terms.at[k]);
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
    const int chains = schedule_.along || plan_.length <= kShortRow ? 1 : kLanes;  // along a row, each lane is one
    math::Wide<V> totals[Result::kCount][kLanes];
    for (auto& of_value : totals) {
      for (int chain = 0; chain < chains; ++chain) of_value[chain] = {Op::kIdentity, 0};
    }
    for_each_part(segment, staged, [&](int64_t first, int count) {
      const int ragged = schedule_.along && first + count == steps_ ? count - 1 : -1;
      for (int block = 0; block < count; block += kDepth * chains) {
        const int end = block + kDepth * chains < count ? block + kDepth * chains : count;
        for (int chain = 0; chain < chains; ++chain) {
          Result part = filled<Result>(Op::kIdentity);
          for (int i = block + chain; i < end; i += chains) {
            Result terms = staged.apply(f, i);
            if (i == ragged) [[unlikely]] {
#pragma GCC unroll 3
              for (V& term : terms.at) term = select(real_lanes_of_last_step(), term, Op::kIdentity);
            }
            combine<Op>(part, terms);
          }
#pragma GCC unroll 3
          for (int k = 0; k < Result::kCount; ++k) totals[k][chain] = Op::add(totals[k][chain], part.at[k]);
        }
      }
    });
    Result result;
    for (int k = 0; k < Result::kCount; ++k) result.at[k] = join_chains<Op>(totals[k], chains);
    return result;
  }

  GRADOPS_INLINE typename V::Mask real_lanes_of_last_step() const {
    static constexpr T kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return V::load(kIndices) < static_cast<double>(plan_.length - (steps_ - 1) * kLanes);
  }

  template <class Op> GRADOPS_OUTLINE V join_chains(const math::Wide<V>* totals, int chains) const {
    if (schedule_.along)
      return join_lanes<Op, kLanes / 2>(Op::result(totals[0]), std::make_integer_sequence<int, kLanes>{});
    V sums[kLanes];
    sums[0] = Op::result(totals[0]);
    for (int chain = 1; chain < chains; ++chain) sums[chain] = Op::result(totals[chain]);
    for (int half = chains / 2; half > 0; half /= 2) {
      for (int chain = 0; chain < half; ++chain) sums[chain] = Op::combine(sums[chain], sums[chain + half]);
    }
    return sums[0];
  }

  // The same tree, which leaves its result in every lane.
  template <class Op, int kHalf, int... kLane>
  GRADOPS_INLINE static V join_lanes(V x, std::integer_sequence<int, kLane...> lanes) {
    V other;
    other.r[0] = __builtin_shufflevector(x.r[0], x.r[0], (kLane ^ kHalf)...);
    if constexpr (kHalf == 1) {
      return Op::combine(x, other);
    } else {
      return join_lanes<Op, kHalf / 2>(Op::combine(x, other), lanes);
    }
  }

  template <class F> GRADOPS_OUTLINE void map_segments(F f) {
    const auto map_segment = [&](int64_t segment, Staged& staged) __attribute__((noinline, flatten)) {
      for_each_part(segment, staged, [&](int64_t first, int count) { map_steps(f, staged, first, count); });
    };
    if (schedule_.share) return share_segments(map_segment);
    for (int64_t segment = 0; segment < segments(); ++segment) map_segment(segment, staged_);
  }

  template <class F> GRADOPS_INLINE void map_steps(F f, const Staged& staged, int64_t first, int count) const {
    constexpr int outputs = rows::ValuesOf<V, F>::kCount;
    alignas(64) T buffers[outputs][kMostSteps * kLanes];
    T* to[outputs];
#pragma GCC unroll 2
    for (int k = 0; k < outputs; ++k) {
      if (!(to[k] = mover_.in_place(rows::kFirstOutput + k, first, count))) to[k] = buffers[k];
    }
    const T* const from[] = {staged.from[0], staged.from[1], staged.from[2]};  // the stores cannot alias a copy
    for (int i = 0; i < count * kLanes; i += kLanes) {
      const auto results = rows::apply_to_elements<V>(f, [&](int k) { return V::load(from[k] + i); });
#pragma GCC unroll 2
      for (int k = 0; k < outputs; ++k) results.at[k].store(to[k] + i);
    }
#pragma GCC unroll 2
    for (int k = 0; k < outputs; ++k) {
      if (to[k] == buffers[k] && plan_.operands[rows::kFirstOutput + k].data)
        mover_.store(rows::kFirstOutput + k, first, count, buffers[k]);
    }
  }

  const RowPlan& plan_;
  const RowSchedule& schedule_;
  const RowMover<T> mover_;
  const int64_t steps_, segment_steps_;
  Staged staged_;
};

struct RowLoop {
  template <class Algorithm, class T>
  GRADOPS_OUTLINE __attribute__((flatten)) static void run(const RowPlan& plan, const RowSchedule* schedule,
                                                           int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row += schedule->along ? 1 : RowLanes<T>::kLanes) {
      RowLanes<T> io(plan, *schedule, row, end - row);
      Algorithm::template run<typename RowLanes<T>::V>(io);
    }
  }
};

}  // namespace

void run_rows(const RowPlan& plan, const RowSchedule& schedule, int64_t begin, int64_t end) {
  rows::launch<RowLoop>(plan, &schedule, begin, end);
}

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
