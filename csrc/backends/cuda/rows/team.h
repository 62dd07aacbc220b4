// What one thread sees of its row: the Io of kernels/rows/algorithm.h.
#pragma once

#include "backends/cuda/rows/mover.h"
#include "backends/cuda/rows/trees.h"
#include "kernels/rows/algorithm.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

// With kIsWhole, a row is one chunk. That usual case has a kernel of its own, which keeps little in registers.
// A team past the last row only keeps the others company.
template <class T, bool kIsWhole> class RowTeam {
 public:
  using V = math::Number<T>;

  GRADOPS_INLINE explicit RowTeam(const RowWork& work) : work_(work) {
    if constexpr (kIsWhole) load(0);
  }

  template <class Op, bool kKeeps = false, class F> GRADOPS_INLINE auto fold(typename V::Mask mask, F f) {
    using Result = rows::ValuesOf<V, F>;
    Result result = rows::filled<Result>(Op::kIdentity);
    const bool is_wanted = any(mask) && is_real();
    if constexpr (kIsWhole) {
      const bool has_segments = work_.width > kSegment;  // if not, a warp needs nothing of the others
      if (!(has_segments ? any_in_block(is_wanted) : any_in_warp(is_wanted))) return result;
      result = fold_chunk<Op>(f, 0, has_segments);
    } else if (any_in_block(is_wanted)) {
      GrowingTree<Op, V> trees[Result::kCount];
      for_each_chunk([&](unsigned chunk) {
        Result leaves = fold_chunk<Op>(f, chunk, true);
        for_each(leaves, [&](V& x, int k) { trees[k].add(x); });
      });
      for_each(result, [&](V& x, int k) { x = trees[k].root(); });
    }
    if (!kIsWhole && work_.parts > 1) join_parts<Op>(result);
    return result;
  }

  // Computing again costs less than a buffer in shared memory.
  template <class F> GRADOPS_INLINE F kept(F f) const { return f; }

  // A result takes the place of the element that it came from.
  template <class F> GRADOPS_INLINE void map(F f) {
    using Result = rows::ValuesOf<V, F>;
    for_each_chunk([&](unsigned chunk) {
      const unsigned first = seat() * work_.pitch, end = first + (is_real() ? work_.length_of(chunk) : 0);
      sync_block();  // a slower member may still be folding
      GRADOPS_UNROLL_TWICE
      for (unsigned i = first + member(); i < end; i += team()) {
        Result results = apply(f, chunk, i);
        for_each(results, [&](V& y, int k) { y.store(&element(k, i)); });
      }
      store_chunk(Result::kCount, chunk);
    });
  }

  // A row has one warp at most, and a chunk is a segment. A lane joins a chain of neighbours, learns from the other
  // lanes what comes before it, and goes through its chain again.
  template <bool kBackwards, class Leaf, class Finish> GRADOPS_INLINE void scan(Leaf leaf, Finish finish) {
    using Run = std::invoke_result_t<Leaf, rows::Entry<V>>;
    using Result = std::invoke_result_t<Finish, Run, rows::Entry<V>>;
    const unsigned lane = member(), lanes = work_.lanes;
    const auto of_lane = [=](Run run, unsigned other) {
      return run.each([=](V x) { return from_lane(x, other, lanes); });
    };
    rows::Prefix<Run, kIsWhole ? 1 : 3> earlier_chunks;
    GRADOPS_NO_UNROLL
    for (unsigned done = 0; done < work_.chunks; ++done) {
      const unsigned chunk = kBackwards ? work_.chunks - 1 - done : done, count = work_.length_of(chunk);
      if (!kIsWhole) sync_block(), load(chunk);
      const auto go_through_chain = [&](Run run, auto visit) {
        GRADOPS_NO_UNROLL
        for (unsigned n = lane * kChain; n < (lane + 1) * kChain && n < count; ++n) {
          const unsigned i = seat() * work_.pitch + (kBackwards ? count - 1 - n : n);
          const auto entry = apply([](rows::Entry<V> given) { return given; }, chunk, i);
          visit(run = join(run, leaf(entry)), entry, i);
        }
        return run;
      };
      Run so_far = lanes == 1 ? Run::empty() : go_through_chain(Run::empty(), [](Run, rows::Entry<V>, unsigned) {});
      GRADOPS_NO_UNROLL
      for (unsigned distance = 1; distance < lanes; distance *= 2) {
        const Run other = of_lane(so_far, (lane - distance) & (lanes - 1));
        if (lane >= distance) so_far = join(other, so_far);
      }
      const Run previous = of_lane(so_far, (lane - 1) & (lanes - 1));
      go_through_chain(lane == 0 ? earlier_chunks.total : join(earlier_chunks.total, previous),
                       [&](Run run, rows::Entry<V> entry, unsigned i) {
                         Result results = finish(run, entry);
                         for_each(results, [&](V& y, int k) { y.store(&element(k, i)); });
                       });
      if (!kIsWhole) earlier_chunks.add(of_lane(so_far, lanes - 1));
      store_chunk(Result::kCount, chunk);
    }
  }

  GRADOPS_INLINE double option(int k) const { return work_.plan.options[k]; }
  GRADOPS_INLINE int64_t length() const { return work_.plan.length; }
  GRADOPS_INLINE Type type() const { return work_.plan.type; }

  GRADOPS_INLINE V number(int k) const {
    if (!is_real()) return 0;
    const rows::RowOperand& operand = work_.plan.operands[rows::kFirstNumber + k];
    const int64_t offset = work_.plan.offset(rows::kFirstNumber + k, row());
    const T x = operand.type == kTypeOf<T> ? read(reinterpret_cast<const T*>(operand.data) + offset)
                                           : read_any<T>(operand.data + offset * size_of(operand.type), operand.type);
    return V::load(&x);
  }

  GRADOPS_INLINE void store(V y, int k) const {
    const int place = rows::kFirstOutput + k;
    if (member() != 0 || part() != 0 || !is_real() || !work_.plan.operands[place].data) return;
    const int64_t offset = work_.plan.offset(place, row());
    with_data<T>(work_.plan, place,
                 [=]<class Element>(Element* data) { write(data + offset, convert<Element>(y.uniform())); });
  }

 private:
  static constexpr unsigned kNoChunk = ~0u;

  GRADOPS_INLINE unsigned team() const { return 1u << work_.team_bits; }
  GRADOPS_INLINE unsigned member() const { return thread_index() & (team() - 1); }
  GRADOPS_INLINE unsigned seat() const { return thread_index() >> work_.team_bits; }
  GRADOPS_INLINE unsigned part() const { return kIsWhole ? 0 : block_index() % work_.parts; }
  GRADOPS_INLINE unsigned group() const { return kIsWhole ? block_index() : block_index() / work_.parts; }
  GRADOPS_INLINE int64_t row() const { return uint64_t{group()} * work_.rows + seat(); }
  GRADOPS_INLINE bool is_real() const { return seat() < work_.rows_of(group()); }

  GRADOPS_INLINE T& element(int buffer, unsigned i) const {
    return shared_memory<T>()[work_.buffers[buffer] + skewed(i)];
  }
  GRADOPS_INLINE T& sum_of_segment(int value, unsigned segment) const {
    return shared_memory<T>()[(seat() * rows::kMostValues + value) * kWarp + segment];
  }

  template <class F> GRADOPS_INLINE auto apply(F f, unsigned chunk, unsigned i) const {
    const T index = static_cast<T>(chunk * work_.width + i - seat() * work_.pitch);
    return rows::apply_to_elements<V>(f, [&](int k) { return V::load(k >= rows::kIndex ? &index : &element(k, i)); });
  }

  template <class Result, class Visit> GRADOPS_INLINE static void for_each(Result& result, Visit visit) {
    GRADOPS_UNROLL
    for (int k = 0; k < Result::kCount; ++k) visit(result.at[k], k);
  }

  template <bool kLoads> GRADOPS_INLINE void move(int place, int buffer, unsigned chunk) const {
    if (work_.paths[place] == Path::kNone) return;
    kIsWhole ? move_chunk<kLoads, T>(work_, place, buffer, group(), 0)
             : move_chunk_apart<kLoads, T>(work_, place, buffer, group(), chunk);
  }

  GRADOPS_INLINE void load(unsigned chunk) {
    GRADOPS_NO_UNROLL
    for (int k = 0; k < rows::kMostRows; ++k) move<true>(rows::kFirstRow + k, k, chunk);
    sync_block();
    loaded_ = chunk;
  }

  GRADOPS_INLINE void store_chunk(int outputs, unsigned chunk) const {
    sync_block();
    GRADOPS_NO_UNROLL
    for (int k = 0; k < outputs; ++k) move<false>(rows::kFirstOutput + k, k, chunk);
  }

  // Calls visit for each chunk of this block's part of the rows, once shared memory holds it.
  template <class Visit> GRADOPS_INLINE void for_each_chunk(Visit visit) {
    if (kIsWhole) return visit(0);
    const unsigned first = part() * work_.chunks_of_part;
    GRADOPS_NO_UNROLL
    for (unsigned chunk = first; chunk < first + work_.chunks_of_part && chunk < work_.chunks; ++chunk) {
      if (loaded_ != chunk) {
        sync_block();
        load(chunk);
      }
      visit(chunk);
    }
  }

  // Every member gets the result. The sums of the segments are next written after the barrier of another fold or chunk.
  template <class Op, class F> GRADOPS_INLINE auto fold_chunk(F f, unsigned chunk, bool has_segments) const {
    using Result = rows::ValuesOf<V, F>;
    Result total = rows::filled<Result>(Op::kIdentity);
    const unsigned row = seat() * work_.pitch, count = work_.length_of(chunk),
                   segments = (count + kSegment - 1) / kSegment;
    GRADOPS_NO_UNROLL
    for (unsigned s = member() / kWarp; s < segments; s += (team() + kWarp - 1) / kWarp) {
      total = rows::filled<Result>(Op::kIdentity);
      const unsigned end = row + (s + 1 < segments ? (s + 1) * kSegment : count);
      GRADOPS_UNROLL_TWICE
      for (unsigned i = row + s * kSegment + member() % kWarp; i < end; i += work_.lanes) {
        const Result terms = apply(f, chunk, i);
        for_each(total, [&](V& x, int k) { x = Op::combine(x, terms.at[k]); });
      }
      for_each(total, [&](V& x, int k) {
        x = join_lanes<Op>(x, work_.lanes);
        if (has_segments && member() % kWarp == 0) x.store(&sum_of_segment(k, s));
      });
    }
    if (has_segments) sync_block();
    for_each(total, [&](V& x, int k) {
      x = has_segments ? join_numbers<Op, V>(segments, [&](int s) { return sum_of_segment(k, s); })
                       : from_lane(x, 0, work_.lanes);
    });
    return total;
  }

  // Folds take turns at two arrays, since a block may be a fold ahead of another but not two.
  template <class Op, class Result> GRADOPS_INLINE void join_parts(Result& result) {
    parity_ ^= 1;
    const auto results_of = [&](int value) {
      const auto of_row = static_cast<unsigned>(row()) * 2 + parity_;
      return static_cast<T*>(work_.partial_results) + (of_row * rows::kMostValues + value) * work_.parts;
    };
    if (member() == 0) for_each(result, [&](V& x, int k) { write(results_of(k) + part(), x.uniform()); });
    sync_grid();
    GRADOPS_NO_UNROLL
    for (int k = 0; k < Result::kCount && member() < kWarp; ++k) {
      const T total = join_results_of_parts<Op>(results_of(k), work_.parts);
      if (member() == 0) sum_of_segment(k, 0) = total;
    }
    sync_block();
    for_each(result, [&](V& x, int k) { x = V::load(&sum_of_segment(k, 0)); });
  }

  const RowWork& work_;
  unsigned loaded_ = kNoChunk, parity_ = 0;
};

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
