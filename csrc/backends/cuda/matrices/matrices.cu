// Runs the matrix kernels. Up to size 4, one thread takes a matrix. Beyond that a team of 8 or 16 threads does, or for
// a wide operand a whole warp per range of columns. A warp loads and stores its matrices together, to coalesce.
#include <algorithm>

#include "all_matrices.h"
#include "backends/cuda/kernels.h"
#include "backends/cuda/matrices/mover.h"
#include "backends/cuda/matrices/sizes.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

using matrices::Block;

constexpr int kMostMatrixThreads = 128;

struct MatrixWork {
  MatrixPlan plan;
  int team_bits;  // a matrix has 2^team_bits threads
  int room;       // the elements of shared memory per matrix
  int64_t parts, columns_of_part;
};

// The Io of kernels/matrices/algorithm.h. A team past the last matrix only takes part in the warp's joint steps.
template <class T> struct MatrixTeam {
  using V = math::Number<T>;

  const MatrixWork& work;
  int64_t matrix, first_column;

  GRADOPS_INLINE int64_t rows(int operand) const { return work.plan.operands[operand].rows; }
  GRADOPS_INLINE int64_t columns(int operand) const {
    const int64_t all = work.plan.operands[operand].columns;
    return !is_cut(operand)                            ? all
           : all - first_column < work.columns_of_part ? all - first_column
                                                       : work.columns_of_part;
  }
  GRADOPS_INLINE bool has(int operand) const {
    return work.plan.operands[operand].data &&
           (first_column == 0 || is_cut(operand) || operand < work.plan.input_count);
  }
  GRADOPS_INLINE double option(int k) const { return work.plan.options[k]; }
  GRADOPS_INLINE MatrixTeam for_rare_path() const { return *this; }

  template <class To> GRADOPS_INLINE void load(int operand, Block block, To&& to) const {
    move<true, T>(operand, block, to);
  }
  template <class From> GRADOPS_INLINE void store(int operand, Block block, From&& from) const {
    move<false, T>(operand, block, from);
  }
  template <class To> GRADOPS_INLINE void load_integers(int operand, int64_t first, int count, To&& to) const {
    move<true, int32_t>(operand, {first, 0, count, 1}, to);
  }
  template <class From> GRADOPS_INLINE void store_integers(int operand, int64_t first, int count, From&& from) const {
    move<false, int32_t>(operand, {first, 0, count, 1}, from);
  }

 private:
  GRADOPS_INLINE bool is_cut(int operand) const { return work.plan.by_columns >> operand & 1; }
  GRADOPS_INLINE int team() const { return 1 << work.team_bits; }

  // The first entry of a block, and its strides.
  template <class Element>
  GRADOPS_INLINE Element* locate(int number, int64_t of_matrix, Block block, Strides<int64_t>& strides) const {
    const matrices::MatrixOperand& operand = work.plan.operands[number];
    if (is_cut(number)) block.column += first_column;
    const auto [offset, down, across] = operand.locate(of_matrix, block);
    strides = {operand.batch_stride, down, across};
    return static_cast<Element*>(operand.data) + offset;
  }

  // To or from the array at `first` in shared memory. The warp moves the arrays of all its teams in one go.
  template <bool kLoads, class Element>
  GRADOPS_INLINE void move_shared(int operand, Block block, int first, int pitch) const {
    const int before = thread_index() % kWarp >> work.team_bits, teams = kWarp >> work.team_bits;
    const int64_t left = work.plan.count - (matrix - before);
    const int count = left < teams ? static_cast<int>(left) : teams;
    Blocks blocks{count, block.rows, block.columns, {}, first - before * work.room, work.room, pitch};
    Element* data = locate<Element>(operand, matrix - before, block, blocks.in_global);
    move_blocks<kLoads, T>(data, blocks);
  }

  template <bool kLoads, class Element, int kCount>
  GRADOPS_INLINE void move(int operand, Block block, const TeamSize::Array<V, kCount>& array) const {
    move_shared<kLoads, Element>(operand, block, array.first, TeamSize::pitch(block.columns));
  }

  // To or from registers. In a team these are single numbers, which all members read and the first one writes.
  template <bool kLoads, class Element>
  GRADOPS_INLINE void move(int operand, Block block, std::conditional_t<kLoads, V*, const V*> entries) const {
    const int count = block.rows * block.columns;
    if (count > 1) {
      const int first = thread_index() * work.room;
      V* const own = shared_memory<V>() + first;
      if constexpr (kLoads) move_shared<true, Element>(operand, block, first, block.columns);
      GRADOPS_UNROLL
      for (int k = 0; k < count; ++k) {
        if constexpr (kLoads) {
          entries[k] = own[k];
        } else {
          own[k] = entries[k];
        }
      }
      if constexpr (!kLoads) move_shared<false, Element>(operand, block, first, block.columns);
      return;
    }
    const bool is_real = matrix < work.plan.count;
    Strides<int64_t> strides;
    Element* data = locate<Element>(operand, is_real ? matrix : work.plan.count - 1, block, strides);
    GRADOPS_UNROLL
    for (int k = 0; k < count; ++k) {
      Element* place = data + k / block.columns * strides.row + k % block.columns * strides.column;
      if constexpr (kLoads) {
        entries[k].r[0] = static_cast<T>(read(place));
      } else if (is_real && (thread_index() & (team() - 1)) == 0) {
        write(place, static_cast<Element>(entries[k].uniform()));
      }
    }
  }
};

template <class Algorithm, class S, class T> struct MatrixThread {
  static constexpr int kMostThreads = kMostMatrixThreads;

  GRADOPS_INLINE static void run(const MatrixWork& work) {
    const int64_t thread = int64_t{block_index()} * block_threads() + thread_index(), item = thread >> work.team_bits;
    if ((thread & -kWarp) >> work.team_bits >= work.plan.count * work.parts) return;  // only whole warps exit
    if constexpr (S::kIsShared) {
      const int64_t matrix = work.parts == 1 ? item : item / work.parts;
      MatrixTeam<T> io{work, matrix, (item - matrix * work.parts) * work.columns_of_part};
      const int first = (thread_index() >> work.team_bits) * work.room;
      Arena arena{first, first, first + work.room};
      Algorithm::template run<math::Number<T>>(
          TeamSize(static_cast<int>(work.plan.size()), 1 << work.team_bits, &arena), io);
    } else {
      MatrixTeam<T> io{work, item, 0};
      Algorithm::template run<math::Number<T>>(S{}, io);
    }
  }
};

template <class T> struct MatrixLaunch {
  template <class Algorithm> static void run(const MatrixPlan& plan, const Stream& stream) {
    const int n = static_cast<int>(std::min<int64_t>(plan.size(), matrices::kLargestSize));
    if constexpr (std::is_base_of_v<matrices::AnySize, Algorithm>) {
      start_threads<Algorithm, 3>(plan, stream);
    } else if (n < 2 || n > 4 || plan.is_oblong || std::ranges::any_of(plan.operands, [=](const auto& x) {
                 return x.data && x.columns != 1 && x.columns != n;
               })) {
      start_teams<Algorithm>(plan, n, stream);
    } else {
      (n == 2   ? start_threads<Algorithm, 2>
       : n == 3 ? start_threads<Algorithm, 3>
                : start_threads<Algorithm, 4>)(plan, stream);
    }
  }

  // An odd `room` puts the matrices of a warp in different shared-memory banks.
  template <class Algorithm, int kSize> static void start_threads(const MatrixPlan& plan, const Stream& stream) {
    start_warps<MatrixThread<Algorithm, ThreadSize<kSize>, T>>({plan, 0, (kSize * kSize) | 1, 1, plan.width()}, stream);
  }

  template <class Algorithm> static void start_teams(const MatrixPlan& plan, int n, const Stream& stream) {
    const int64_t width = plan.width(), runs = divide_up(width, kWarp);
    const int team = std::max(8, power_of_two_for(std::max<int64_t>(n, width), kWarp));
    // Each part factors the matrix again, so there are only as many as it takes to fill the GPU.
    const int64_t runs_of_part = std::clamp<int64_t>(runs * plan.count * kWarp / stream.filling_threads, 1, 16);
    const int arrays = matrices::kMatricesOf<Algorithm> * n * TeamSize::pitch(team) + matrices::kMostVectors * team;
    const int room =
        static_cast<int>(divide_up(arrays, kWarp)) * kWarp + team % kWarp;  // the teams use different banks
    const MatrixWork work{plan, std::countr_zero<unsigned>(team), room,
                          std::max<int64_t>(divide_up(runs, runs_of_part), 1), runs_of_part * kWarp};
    start_warps<MatrixThread<Algorithm, TeamSize, T>>(work, stream);
  }

  // With few warps in all, use small blocks, which spread over more multiprocessors.
  template <class Thread> static void start_warps(const MatrixWork& work, const Stream& stream) {
    const int64_t all = work.plan.count * work.parts << work.team_bits;
    const auto bytes_for = [&](int threads) {
      return static_cast<int>((threads >> work.team_bits) * work.room * sizeof(T));
    };
    int threads = kMostMatrixThreads;
    while (threads > kWarp &&
           (bytes_for(threads) > kPlainSharedBytes || all * kMostMatrixThreads < stream.filling_threads * threads / 2))
      threads /= 2;
    start<Thread>(work, {divide_up(all, threads), threads, bytes_for(threads)}, stream);
  }
};

void launch(const MatrixPlan& plan, const Stream& stream) {
  plan.is_double ? matrices::AllAlgorithms::launch<MatrixLaunch<double>>(plan.algorithm, plan, stream)
                 : matrices::AllAlgorithms::launch<MatrixLaunch<float>>(plan.algorithm, plan, stream);
}

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
