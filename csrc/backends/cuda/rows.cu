// The one loop of the row ops on a GPU.
//
// A long row is split among threads, which never wait for each other. Instead the algorithm is launched once for each
// of its folds, and once more for its outputs. A launch looks up the folds before its own, computes each thread's part
// of its own, and skips the rest. Launches in between join the parts.
#include <stdexcept>

#include "backends/cuda/kernels.h"
#include "backends/cuda/threads.h"
#include "kernels/rows/launch.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

using rows::kMostValues;

template <class T> struct RowWork {
  RowPlan plan;
  int64_t parts;
  int fold;     // the one that this launch computes
  bool writes;  // whether all folds are known
  T *partials, *totals;

  GRADOPS_INLINE T& partial(int value, int64_t row, int64_t part) const {
    return partials[(value * plan.rows() + row) * parts + part];
  }
  GRADOPS_INLINE T& total(int of_fold, int value, int64_t row) const {
    return totals[(of_fold * kMostValues + value) * plan.rows() + row];
  }
};

// Every `parts`-th element of a row.
template <class T> class PartOfRow {
 public:
  using V = math::Number<T>;

  GRADOPS_INLINE PartOfRow(const RowWork<T>& work, int64_t row, int64_t part) : work_(work), row_(row), part_(part) {
    GRADOPS_UNROLL
    for (int place = 0; place < rows::kPlaces; ++place) offsets_[place] = work.plan.offset(place, row);
  }

  template <class Op, class F> GRADOPS_INLINE auto fold(typename V::Mask wanted, F f) {
    using Result = rows::ValuesOf<V, F>;
    const int fold = folds_++;
    const bool computes = work_.parts == 1 || fold == work_.fold;
    math::Wide<V> totals[Result::kCount];
    GRADOPS_UNROLL
    for (auto& total : totals) total = {Op::kIdentity, 0};
    for (int64_t i = part_; computes && any(wanted) && i < work_.plan.length; i += work_.parts) {
      const Result terms = apply(f, i);
      GRADOPS_UNROLL
      for (int k = 0; k < Result::kCount; ++k) totals[k] = Op::add(totals[k], terms.at[k]);
    }
    Result result;
    GRADOPS_UNROLL
    for (int k = 0; k < Result::kCount; ++k) {
      result.at[k] = !computes && fold < work_.fold ? V::load(&work_.total(fold, k, row_)) : Op::result(totals[k]);
      if (computes && work_.parts > 1) result.at[k].store(&work_.partial(k, row_, part_));
    }
    return result;
  }

  template <class F> GRADOPS_INLINE void map(F f) const {
    for (int64_t i = part_; work_.writes && i < work_.plan.length; i += work_.parts) {
      const auto results = apply(f, i);
      GRADOPS_UNROLL
      for (int k = 0; k < results.kCount; ++k) write(rows::kFirstOutput + k, i, results.at[k]);
    }
  }

  GRADOPS_INLINE double option(int k) const { return work_.plan.options[k]; }
  GRADOPS_INLINE Type type() const { return work_.plan.type; }

  GRADOPS_INLINE V number(int k) const {
    const int place = rows::kFirstNumber + k;
    const rows::RowOperand& operand = work_.plan.operands[place];
    if (operand.type == work_.plan.type) return read(place, 0);
    return load_any<T>(operand.data + offsets_[place] * size_of(operand.type), operand.type);
  }
  GRADOPS_INLINE void store(V y, int k) const {
    if (work_.writes && part_ == 0) write(rows::kFirstOutput + k, 0, y);
  }

 private:
  template <class F> GRADOPS_INLINE auto apply(F f, int64_t i) const {
    return rows::apply_to_elements<V>(f, [&](int k) { return read(rows::kFirstRow + k, i); });
  }

  template <class Visit> GRADOPS_INLINE void with_element_at(int place, int64_t i, Visit visit) const {
    const rows::RowOperand& operand = work_.plan.operands[place];
    const int64_t offset = offsets_[place] + i * operand.step;
    if constexpr (std::is_same_v<T, float>) {
      if (work_.plan.type == Type::kFloat16) return visit(reinterpret_cast<Float16*>(operand.data)[offset]);
      if (work_.plan.type == Type::kBFloat16) return visit(reinterpret_cast<BFloat16*>(operand.data)[offset]);
    }
    visit(reinterpret_cast<T*>(operand.data)[offset]);
  }

  GRADOPS_INLINE V read(int place, int64_t i) const {
    T x;
    with_element_at(place, i, [&](auto& element) { x = convert<T>(element); });
    return V::load(&x);
  }

  GRADOPS_INLINE void write(int place, int64_t i, V y) const {
    if (!work_.plan.operands[place].data) return;
    with_element_at(place, i, [=]<class Element>(Element& element) { element = convert<Element>(y.uniform()); });
  }

  const RowWork<T>& work_;
  const int64_t row_, part_;
  int64_t offsets_[rows::kPlaces];
  int folds_ = 0;
};

template <class Algorithm, class T> struct RowThread {
  GRADOPS_INLINE static void run(const RowWork<T>& work, unsigned block, unsigned thread) {
    const int64_t index = int64_t{block} * kBlockThreads + thread, count = work.plan.rows();
    if (index >= count * work.parts) return;
    // Neighbouring threads read neighbouring elements.
    const bool along = work.plan.operands[rows::kFirstRow].step == 1;
    PartOfRow<T> io(work, along ? index / work.parts : index % count, along ? index % work.parts : index / count);
    Algorithm::template run<math::Number<T>>(io);
  }
};

// Joins the `before` parts of each value of each row into the first `after` of them, and at last into the total.
template <class T> struct JoinWork {
  RowWork<T> of_rows;
  int values;
  int64_t before, after;
};

template <class Op, class T> struct JoinThread {
  GRADOPS_INLINE static void run(const JoinWork<T>& work, unsigned block, unsigned thread) {
    using V = math::Number<T>;
    const int64_t index = int64_t{block} * kBlockThreads + thread, count = work.of_rows.plan.rows();
    const int64_t part = index % work.after, row = index / work.after % count, value = index / work.after / count;
    if (value >= work.values) return;
    const int k = static_cast<int>(value);
    math::Wide<V> total{Op::kIdentity, 0};
    for (int64_t i = part; i < work.before; i += work.after)
      total = Op::add(total, V::load(&work.of_rows.partial(k, row, i)));
    Op::result(total).store(work.after == 1 ? &work.of_rows.total(work.of_rows.fold, k, row)
                                            : &work.of_rows.partial(k, row, part));
  }
};

// Finds out which folds an algorithm asks for, by running it on the host with no data.
template <class T> struct FoldRecorder {
  using V = math::Number<T>;
  const RowPlan& plan;
  int count = 0;
  struct {
    bool is_max;
    int values;
  } folds[rows::kMostFolds] = {};

  template <class Op, class F> GRADOPS_INLINE auto fold(typename V::Mask, F) {
    rows::ValuesOf<V, F> result;
    for (V& value : result.at) value = 1;
    if (count < rows::kMostFolds) folds[count] = {std::is_same_v<Op, rows::Max>, result.kCount};
    ++count;
    return result;
  }
  template <class F> GRADOPS_INLINE void map(F) const {}
  GRADOPS_INLINE double option(int k) const { return plan.options[k]; }
  GRADOPS_INLINE Type type() const { return plan.type; }
  GRADOPS_INLINE V number(int) const { return 1; }
  GRADOPS_INLINE void store(V, int) const {}
};

struct RowLaunch {
  template <class Algorithm, class T> static void run(const RowPlan& plan, void* workspace, void* stream) {
    const int64_t parts = parts_of_row(plan.length);
    RowWork<T> work{plan, parts, 0, false, static_cast<T*>(workspace), nullptr};
    if (parts > 1) work.totals = work.partials + kMostValues * plan.rows() * parts;
    FoldRecorder<T> recorder{plan};
    if (parts > 1) Algorithm::template run<math::Number<T>>(recorder);
    if (recorder.count > rows::kMostFolds) throw std::logic_error("gradops: a row algorithm has too many folds");
    for (; work.fold < recorder.count; ++work.fold) {
      const auto [is_max, values] = recorder.folds[work.fold];
      start<RowThread<Algorithm, T>>(work, blocks_for(plan.rows() * parts, 1), stream);
      for (JoinWork<T> join{work, values, parts, parts}; join.after > 1; join.before = join.after) {
        join.after = (join.before + kJoinedParts - 1) / kJoinedParts;
        const unsigned blocks = blocks_for(join.values * plan.rows() * join.after, 1);
        is_max ? start<JoinThread<rows::Max, T>>(join, blocks, stream)
               : start<JoinThread<rows::Sum, T>>(join, blocks, stream);
      }
    }
    work.writes = true;
    start<RowThread<Algorithm, T>>(work, blocks_for(plan.rows() * parts, 1), stream);
  }

  static constexpr int kJoinedParts = 32;
};

void launch(const RowPlan& plan, void* workspace, void* stream) { rows::launch<RowLaunch>(plan, workspace, stream); }

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
