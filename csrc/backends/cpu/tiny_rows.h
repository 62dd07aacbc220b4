// The Io of short rows, and of those that are one chain of whole steps. Little of their time is in the loops, and much
// in waiting for the results of the folds. So two registers go together, each with rows of its own.
#pragma once

#include "backends/cpu/row_lanes.h"
#include "backends/cpu/row_lengths.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {

template <class T, bool kAlong> class TinyRows {
 public:
  using V = math::Number<T, 2>;
  static constexpr int kLanes = RowMover<T>::kLanes, kRowsOfRegister = kAlong ? 1 : kLanes, kRows = 2 * kRowsOfRegister;

  static constexpr int kMostSteps = kAlong ? kChain : kLongestShort;

  static bool suits(const RowPlan& plan) {
    if (plan.scans) return plan.length <= rows::kScanChain;
    return kAlong ? plan.length % kLanes == 0 && plan.length <= kChain * kLanes : is_short(plan.length);
  }

  // `left` rows from `row` on belong to this thread. With too few for both registers, the second repeats the first.
  GRADOPS_INLINE TinyRows(const RowPlan& plan, int64_t row, int64_t left)
      : plan_(plan),
        has_both_(left > kRowsOfRegister),
        movers_{{plan, kAlong, row, left},
                {plan, kAlong, row + has_both_ * kRowsOfRegister, left - has_both_ * kRowsOfRegister}},
        steps_(static_cast<int>(kAlong ? plan.length / kLanes : plan.length)) {
    for_both([&](int r) {
#pragma GCC unroll 3
      for (int k = 0; k < rows::kMostRows; ++k) {
        if (!plan.operands[k].data) {
          from_[k][r] = from_[0][r];
        } else if (!(from_[k][r] = movers_[r].in_place(k, 0, steps_))) {
          movers_[r].load(k, 0, steps_, buffers_[k][r]);
          from_[k][r] = buffers_[k][r];
        }
      }
    });
  }

  template <class Op, class F> GRADOPS_INLINE auto fold(typename V::Mask wanted, F f) const {
    auto total = rows::filled<rows::ValuesOf<V, F>>(Op::kIdentity);
    if (!any(wanted)) return total;
    for (int first = 0; first < steps_; first += kChain) {  // too few chains for their sum to need care
      auto chain = rows::filled<rows::ValuesOf<V, F>>(Op::kIdentity);
      for_steps<false>(first, std::min(first + kChain, steps_), f, [&](int, const auto& x) { combine<Op>(chain, x); });
      first == 0 ? void(total = chain) : combine<Op>(total, chain);
    }
#pragma GCC unroll 4
    for (V& x : total.at) x = kAlong ? join_lanes<Op>(x) : x;
    return total;
  }

  template <class F> GRADOPS_INLINE auto keep(F f) {
    for_steps<false>(0, steps_, f, [&](int i, V y) { kept_[i] = y; });
    return [](rows::Entry<V> entry) { return entry.kept; };
  }

  template <bool kBackwards = false, class F> GRADOPS_INLINE void map(F f) {
    constexpr int outputs = rows::ValuesOf<V, F>::kCount;
    alignas(64) T buffers[outputs][2][kBuffer];
    T* to[outputs][2];
    const auto for_each_output = [](auto visit) __attribute__((always_inline)) {
#pragma GCC unroll 2
      for (int k = 0; k < outputs; ++k) visit(k, 0), visit(k, 1);
    };
    for_each_output([&](int k, int r) {
      if (!(to[k][r] = movers_[r].in_place(rows::kFirstOutput + k, 0, steps_))) to[k][r] = buffers[k][r];
    });
    for_steps<kBackwards>(0, steps_, f, [&](int i, const auto& results) {
      for_each_output([&](int k, int r) { V::R::store(to[k][r] + i * kLanes, results.at[k].r[r]); });
    });
    for_each_output([&](int k, int r) {
      if (to[k][r] == buffers[k][r]) store_buffer(k, r, steps_, buffers[k][r]);
    });
  }

  template <bool kBackwards, class Leaf, class Finish> GRADOPS_INLINE void scan(Leaf leaf, Finish finish) {
    auto run = std::invoke_result_t<Leaf, rows::Entry<V>>::empty();
    map<kBackwards>([&](rows::Entry<V> entry) { return finish(run = join(run, leaf(entry)), entry); });
  }

  double option(int k) const { return plan_.options[k]; }
  int64_t length() const { return plan_.length; }
  Type type() const { return plan_.type; }

  GRADOPS_INLINE V number(int k) const {
    T lanes[V::lanes];
    for_both([&](int r) { movers_[r].load_numbers(rows::kFirstNumber + k, lanes + r * kLanes); });
    return V::load(lanes);
  }

  GRADOPS_INLINE void store(V y, int k) const {
    T lanes[V::lanes];
    y.store(lanes);
    for_both([&](int r) { store_buffer(k, r, 1, lanes + r * kLanes); });
  }

 private:
  static constexpr int kBuffer = (kMostSteps + 10) * kLanes;  // the spare steps part the cache sets of the buffers

  template <class Visit> GRADOPS_INLINE static void for_both(Visit visit) { visit(0), visit(1); }

  GRADOPS_INLINE void store_buffer(int output, int r, int steps, T* buffer) const {
    const int place = rows::kFirstOutput + output;
    if (plan_.operands[place].data && (r == 0 || has_both_)) movers_[r].store(place, 0, steps, buffer);
  }

  template <bool kBackwards, class F, class Use> GRADOPS_INLINE void for_steps(int begin, int end, F f, Use use) const {
    const T* const from[][2] = {{from_[0][0], from_[0][1]}, {from_[1][0], from_[1][1]}, {from_[2][0], from_[2][1]}};
    V index = static_cast<T>(kBackwards ? end - 1 : begin);
    if constexpr (kAlong) index.r[0] = index.r[1] = V::R::load(kLaneNumbers<T>);
    for (int n = begin; n < end; ++n, index = index + (kAlong ? kLanes : kBackwards ? -1 : 1)) {
      const int i = kBackwards ? begin + end - 1 - n : n;
      use(i, rows::apply_to_elements<V>(f, [&](int k) {
            if (k >= rows::kIndex) return k == rows::kIndex ? index : kept_[i];
            V x;
            for_both([&](int r) { x.r[r] = V::R::load(from[k][r] + i * kLanes); });
            return x;
          }));
    }
  }

  const RowPlan& plan_;
  const bool has_both_;
  const RowMover<T> movers_[2];
  const int steps_;
  const T* from_[rows::kMostRows][2];
  alignas(64) T buffers_[rows::kMostRows][2][kBuffer];
  V kept_[kMostSteps];
};

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
