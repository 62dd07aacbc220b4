// The Io that scans one very long row. Each lane takes a piece of it, once for its total and once for its results.
#pragma once

#include <array>
#include <bit>

#include "backends/cpu/short_rows.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {

template <class T> class SplitRow {
 public:
  using Pieces = ShortRows<T, 2, false>;
  using V = typename Pieces::V;

  SplitRow(const RowPlan& plan, int64_t row) : plan_(plan), row_(row) {}

  template <bool kBackwards, class Leaf, class Finish> GRADOPS_INLINE void scan(Leaf leaf, Finish finish) const {
    using Run = std::invoke_result_t<Leaf, rows::Entry<V>>;
    const int64_t length = plan_.length / V::lanes, rest = plan_.length % V::lanes;  // the rest is scanned last
    const RowPlan pieces = cut(kBackwards ? rest : 0, V::lanes, length);
    Run totals =
        pass<kBackwards>(pieces, leaf, [](const Run&, rows::Entry<V>) { return rows::values(V(0)); }, Run::empty());
    const auto earlier = [](int by) { return [=](int lane) { return kBackwards ? lane + by : lane - by; }; };
    for (int by = 1; by < V::lanes; by *= 2) totals = join(permuted(totals, earlier(by)), totals);
    pass<kBackwards>(pieces, leaf, finish, permuted(totals, earlier(1)));
    const Run whole = permuted(totals, [](int) { return kBackwards ? 0 : V::lanes - 1; });
    if (rest > 0) pass<kBackwards>(cut(kBackwards ? 0 : plan_.length - rest, 1, rest), leaf, finish, whole);
  }

  double option(int k) const { return plan_.options[k]; }

 private:
  // Consecutive pieces of the row, as the rows of a plan.
  RowPlan cut(int64_t first, int64_t count, int64_t length) const {
    RowPlan pieces = plan_;
    pieces.outer = 1, pieces.inner = count, pieces.length = length;
    for (int k = 0; k < rows::kPlaces; ++k) {
      rows::RowOperand& x = pieces.operands[k];
      if (x.data) x.data += (plan_.offset(k, row_) + first * x.step) * kernels::size_of(x.type);
      x.inner_stride = length * x.step;
    }
    return pieces;
  }

  template <bool kBackwards, class Leaf, class Finish, class Run>
  GRADOPS_OUTLINE __attribute__((flatten)) static Run pass(const RowPlan& pieces, Leaf leaf, Finish finish,
                                                           const Run& start) {
    const bool is_whole = pieces.length <= kLongestShort;
    RowBatch<T> batch(pieces, /*along=*/false, std::min(pieces.length, kLongestShort), /*together=*/2);
    batch.start(0, pieces.inner);
    if (is_whole) batch.load(0, pieces.length);
    const Run last = Pieces(batch, 0).template scan<kBackwards>(leaf, finish, &start);
    if (is_whole) batch.store();
    return last;
  }

  // Each lane gets the run of the lane from(lane), or the empty one if there is no such lane. A Run is all Numbers.
  template <class Run, class From> GRADOPS_INLINE static Run permuted(const Run& runs, From from) {
    using Lanes = std::array<std::array<T, V::lanes>, sizeof(Run) / sizeof(V)>;
    const Lanes given = std::bit_cast<Lanes>(runs);
    Lanes result = std::bit_cast<Lanes>(Run::empty());
    for (size_t k = 0; k < result.size(); ++k) {
      for (int lane = 0; lane < V::lanes; ++lane) {
        if (from(lane) >= 0 && from(lane) < V::lanes) result[k][lane] = given[k][from(lane)];
      }
    }
    return std::bit_cast<Run>(result);
  }

  const RowPlan& plan_;
  const int64_t row_;
};

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
