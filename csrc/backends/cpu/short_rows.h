// The Io of scans, of short rows, and of rows that fill at most kChain whole registers. These are bound by latency, so
// each register of a Number works on different rows, and their instructions overlap.
#pragma once

#include <memory>
#include <utility>

#include "backends/cpu/prefix.h"
#include "backends/cpu/row_batch.h"
#include "backends/cpu/row_lanes.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {

template <class T, int kRegisters, bool kAlong> class ShortRows {
 public:
  static constexpr int kLanes = RowMover<T>::kLanes;
  using V = math::Number<T, kRegisters>;

  // Works on the batch's registers from `first` on.
  GRADOPS_INLINE ShortRows(RowBatch<T>& batch, int first) : batch_(batch), first_(first) {}

  template <class Op, bool kKeeps = false, class Mask, class F> GRADOPS_INLINE auto fold(Mask wanted, F f) {
    auto total = rows::filled<rows::ValuesOf<V, F>>(Op::kIdentity);
    if (!any(wanted)) return total;
    const int steps = batch_.steps;
    const Upcoming<0, 1, rows::kFirstOutput> upcoming(*this);
    for (int first = 0; first < (kAlong ? 1 : steps); first += kChain) {  // too few chains to need a compensated sum
      auto chain = rows::filled<rows::ValuesOf<V, F>>(Op::kIdentity);
      for_steps<false>(first, std::min(first + kChain, steps), f, [&](int i, const auto& terms) GRADOPS_LAMBDA {
        if constexpr (std::is_same_v<Op, rows::Sum>) upcoming.fetch(i);
        if constexpr (kKeeps) kept_[i] = terms.at[0];
        combine<Op>(chain, terms);
      });
      first == 0 ? void(total = chain) : combine<Op>(total, chain);
    }
#pragma GCC unroll 4
    for (V& x : total.at) x = kAlong ? join_lanes<Op>(x) : x;
    return total;
  }

  template <class F> GRADOPS_INLINE static auto kept(F) {
    return [](rows::Entry<V> entry) { return entry.kept; };
  }

  template <bool kBackwards = false, class F> GRADOPS_INLINE void map(F f) const {
    constexpr int outputs = rows::ValuesOf<V, F>::kCount;
    const Place to[] = {place(rows::kFirstOutput), place(rows::kFirstOutput + 1)};
    for_steps<kBackwards>(0, batch_.steps, f, [&](int i, const auto& results) GRADOPS_LAMBDA {
#pragma GCC unroll 2
      for (int k = 0; k < outputs; ++k) write(results.at[k], to[k], i);
    });
  }

  // Rows that the batch cannot hold whole pass through it in parts. Returns the last run. `start` precedes the row.
  template <bool kBackwards, class Leaf, class Finish, class Run = std::invoke_result_t<Leaf, rows::Entry<V>>>
  GRADOPS_INLINE Run scan(Leaf leaf, Finish finish, const Run* start = nullptr) {
    std::unique_ptr<Prefix<Run, 5>> before;
    Run chain = start ? *start : Run::empty();
    const bool is_whole = length() <= kLongestShort;
    const Upcoming<0, 1, 2, rows::kFirstOutput, rows::kFirstOutput + 1> upcoming(*this);
    int64_t step = 0;
    const auto next = [&](rows::Entry<V> entry) GRADOPS_LAMBDA {
      if (is_whole) upcoming.fetch(step);
      if constexpr (requires { Run::kIsCompensated; }) return ++step, finish(chain = join(chain, leaf(entry)), entry);
      if (step++ % kScanChain == 0 && step > 1) [[unlikely]]
        add(before, std::exchange(chain, Run::empty()));
      chain = join(chain, leaf(entry));
      return finish(before ? join(before->total, chain) : chain, entry);
    };
    for (int64_t done = 0; done < length(); done += kLongestShort) {
      const int count = static_cast<int>(std::min<int64_t>(length() - done, kLongestShort));
      if (!is_whole) batch_.load(kBackwards ? length() - done - count : done, count);
      map<kBackwards>(next);
      if (!is_whole) batch_.store();
    }
    return before ? join(before->total, chain) : chain;
  }

  double option(int k) const { return batch_.plan.options[k]; }
  int64_t length() const { return batch_.plan.length; }
  Type type() const { return batch_.plan.type; }
  GRADOPS_INLINE V number(int k) const { return read(place(rows::kFirstNumber + k), 0); }
  GRADOPS_INLINE void store(V y, int k) const { write(y, place(rows::kFirstOutput + k), 0); }

 private:
  using Place = typename RowBatch<T>::Place;

  // Each step prefetches the same step of the next batch. Prefetching more at once would stall.
  template <int... kPlace> struct Upcoming {
    const T* first[sizeof...(kPlace)];

    GRADOPS_INLINE explicit Upcoming(const ShortRows& io) : first{io.batch_.upcoming(kPlace, io.first_)...} {}
    GRADOPS_INLINE void fetch(int step) const {
      constexpr int line = 64 / sizeof(T), lines = (V::lanes + line - 1) / line;
#pragma GCC unroll 16
      for (size_t n = 0; n < sizeof...(kPlace) * lines; ++n)
        __builtin_prefetch(first[n / lines] + step * V::lanes + n % lines * line, 0, 2);
    }
  };

  GRADOPS_INLINE Place place(int k) const {
    return {batch_.places[k].at(first_, 0), batch_.places[k].pitch, kAlong ? kLanes : batch_.places[k].stride};
  }

  GRADOPS_INLINE static V read(Place from, int step) {
    V x;
#pragma GCC unroll 4
    for (int r = 0; r < kRegisters; ++r) x.r[r] = V::R::load(from.at(r, step));
    return x;
  }

  GRADOPS_INLINE static void write(V y, Place to, int step) {
#pragma GCC unroll 4
    for (int r = 0; r < kRegisters; ++r) V::R::store(to.at(r, step), y.r[r]);
  }

  template <bool kBackwards, class F, class Use> GRADOPS_INLINE void for_steps(int begin, int end, F f, Use use) const {
    const Place from[] = {place(0), place(1), place(2)};  // a local copy, which the stores cannot alias
    V index = static_cast<T>(batch_.first_step + (kBackwards ? end - 1 : begin));
    if constexpr (kAlong) index = read({const_cast<T*>(kLaneNumbers<T>), 0}, 0);
    for (int n = begin; n < end; ++n, index = index + (kAlong ? kLanes : kBackwards ? -1 : 1)) {
      const int i = kBackwards ? begin + end - 1 - n : n;
      use(i, rows::apply_to_elements<V>(f, [&](int k) GRADOPS_LAMBDA {
            return k == rows::kIndex ? index : k == rows::kKept ? kept_[i] : read(from[k], i);
          }));
    }
  }

  template <class Total, class Run> GRADOPS_OUTLINE static void add(std::unique_ptr<Total>& before, Run chain) {
    if (!before) before = std::make_unique<Total>();
    before->add(chain);
  }

  RowBatch<T>& batch_;
  const int first_;
  V kept_[kAlong ? kChain : kLongestShort];
};

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
