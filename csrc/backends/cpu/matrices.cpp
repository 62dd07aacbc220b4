// Runs the matrix kernels with one matrix a SIMD lane. Compiled once for each instruction set.
#include "backends/cpu/kernels.h"
#include "backends/cpu/single_matrix.h"
#include "backends/cpu/tiles.h"
#include "kernels/matrices/launch.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {
namespace {

using matrices::Block;
using matrices::MatrixOperand;

// For each shape, the map from an entry's column-major index to its row-major index.
struct Orders {
  static constexpr int kMost = matrices::kLargestSize;
  uint8_t same[kMost * kMost] = {}, of[kMost][kMost][kMost * kMost] = {};
  constexpr Orders() {
    for (int k = 0; k < kMost * kMost; ++k) same[k] = static_cast<uint8_t>(k);
    for (int m = 1; m <= kMost; ++m) {
      for (int n = 1; n <= kMost; ++n) {
        for (int k = 0; k < m * n; ++k) of[m - 1][n - 1][k] = static_cast<uint8_t>(k % m * n + k / m);
      }
    }
  }
};
constexpr Orders kOrders{};

// Moves one register's worth of matrices between the operands and the lanes. kInline is faster for small sizes.
template <class T, bool kInline> class Lanes {
 public:
  using V = math::Number<T, 1>;  // two registers per entry would push a 16 x 16 matrix out of the L1 cache
  static constexpr int kLanes = V::lanes, kChunk = Tiles<T>::kChunk;

  // `left` matrices from `first` on belong to this thread.
  Lanes(const MatrixPlan& plan, int64_t first, int64_t left) : plan_(plan), first_(first), left_(left) {}

  int64_t rows(int operand) const { return plan_.operands[operand].rows; }
  int64_t columns(int operand) const { return plan_.operands[operand].columns; }

  bool has(int operand) const { return plan_.operands[operand].data != nullptr; }
  double option(int k) const { return plan_.options[k]; }
  Lanes<T, false> for_rare_path() const { return {plan_, first_, left_}; }

  GRADOPS_INLINE void load_integers(int index, int64_t first, int count, V* to) const {
    const MatrixOperand& operand = plan_.operands[index];
    const int32_t* from = static_cast<const int32_t*>(operand.data) + operand.locate(first_, {first, 0}).offset;
    for (int k = 0; k < count; ++k, from += operand.row_stride) {
      Integers lanes;
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = from[lane < left_ ? lane * operand.batch_stride : 0];
      to[k].r[0] = __builtin_convertvector(lanes, Raw);
    }
  }
  GRADOPS_INLINE void store_integers(int index, int64_t first, int count, const V* from) const {
    const MatrixOperand& operand = plan_.operands[index];
    int32_t* to = static_cast<int32_t*>(operand.data) + operand.locate(first_, {first, 0}).offset;
    const int64_t step = operand.batch_stride, real = left_ < kLanes ? left_ : kLanes;
    for (int k = 0; k < count; ++k, to += operand.row_stride) {
      const Integers lanes = __builtin_convertvector(from[k].r[0], Integers);
      if (step == 1 && real == kLanes) {
        __builtin_memcpy(to, &lanes, sizeof lanes);
      } else {
        for (int lane = 0; lane < real; ++lane) to[lane * step] = lanes[lane];
      }
    }
  }

  GRADOPS_INLINE void load(int operand, Block block, V* to) const {
    kInline ? load_here(operand, block, to) : load_apart(operand, block, to);
  }
  GRADOPS_INLINE void store(int operand, Block block, const V* from) const {
    kInline ? store_here(operand, block, from) : store_apart(operand, block, from);
  }

 private:
  GRADOPS_OUTLINE void load_apart(int operand, Block block, V* to) const { load_here(operand, block, to); }
  GRADOPS_OUTLINE void store_apart(int operand, Block block, const V* from) const { store_here(operand, block, from); }

  GRADOPS_INLINE void load_here(int operand, Block block, V* to) const {
    const Place place = locate(operand, block);
    if (!place.is_dense) return gather(operand, block, to);
    if (place.entries == 1) {
      *to = V::load(place.data);
      return;
    }
    for (int start = 0; start < place.entries; start += kChunk) {
      Raw tile[kChunk];
      prefetch(place, start);
      Tiles<T>::load(place.data + start, place.entries, tile);
#pragma GCC unroll 4
      for (int k = 0; k < kChunk; ++k) {
        if (start + k < place.entries) to[place.order[start + k]].r[0] = tile[k];
      }
    }
  }

  GRADOPS_INLINE void store_here(int operand, Block block, const V* from) const {
    const Place place = locate(operand, block);
    if (!place.is_dense) return scatter(operand, block, from);
    if (place.entries == 1) return from->store(place.data);
    // The last tile runs over into the following matrices, so it goes first and they overwrite the excess.
    for (int start = (place.entries - 1) / kChunk * kChunk; start >= 0; start -= kChunk) {
      Raw tile[kChunk];
      prefetch(place, start);
#pragma GCC unroll 4
      for (int k = 0; k < kChunk; ++k) tile[k] = from[start + k < place.entries ? place.order[start + k] : 0].r[0];
      Tiles<T>::store(tile, place.data + start, place.entries);
    }
  }

  GRADOPS_OUTLINE void gather(int operand, Block block, V* to) const {
    const Place place = locate(operand, block);
    if (place.batch_stride == 1 && left_ >= kLanes) {
      return for_each_entry(place, block, [&](const T* from, int index) { to[index] = V::load(from); });
    }
    const int64_t real = place.batch_stride == 0 ? 1 : left_;
    for_each_entry(place, block, [&](const T* from, int index) {
      auto lanes = V::R::splat(*from);  // spare lanes repeat the first matrix
      for (int lane = 1; lane < kLanes && lane < real; ++lane) lanes[lane] = from[lane * place.batch_stride];
      to[index].r[0] = lanes;
    });
  }

  GRADOPS_OUTLINE void scatter(int operand, Block block, const V* from) const {
    const Place place = locate(operand, block);
    if (place.batch_stride == 1 && left_ >= kLanes) {
      return for_each_entry(place, block, [&](T* to, int index) { from[index].store(to); });
    }
    const int64_t real = place.batch_stride == 0 ? 1 : left_;
    for_each_entry(place, block, [&](T* to, int index) {
      for (int lane = 0; lane < kLanes && lane < real; ++lane) to[lane * place.batch_stride] = from[index].r[0][lane];
    });
  }

  using Raw = typename V::R::Raw;
  // GCC ignores a vector_size that depends on T, unless the element type depends on T too.
  typedef std::conditional_t<true, int32_t, T> Integers __attribute__((vector_size(4 * kLanes)));

  struct Place {
    T* data;
    int64_t batch_stride, row_stride, column_stride;
    int entries;
    bool is_dense;  // the block is the whole matrix, and a tile may safely overrun the last lane's matrix
    const uint8_t* order;
  };

  GRADOPS_INLINE Place locate(int index, Block block) const {
    const MatrixOperand& operand = plan_.operands[index];
    const auto [offset, down, across] = operand.locate(first_, block);
    const int entries = block.rows * block.columns;
    const bool by_rows = (down == block.columns || block.rows == 1) && (across == 1 || block.columns == 1);
    const bool by_columns = down == 1 && across == block.rows;
    const bool is_whole = entries == operand.batch_stride && entries == operand.rows * operand.columns;
    return {static_cast<T*>(operand.data) + offset,
            operand.batch_stride,
            down,
            across,
            entries,
            (by_rows || by_columns) && is_whole && (left_ - kLanes) * entries >= kChunk,
            by_rows || entries == 0 ? kOrders.same : kOrders.of[block.rows - 1][block.columns - 1]};
  }

  template <class Visit> static void for_each_entry(const Place& place, Block block, Visit visit) {
    for (int i = 0; i < block.rows; ++i) {
      for (int j = 0; j < block.columns; ++j) {
        visit(place.data + i * place.row_stride + j * place.column_stride, i * block.columns + j);
      }
    }
  }

  // Prefetches one tile's worth of the next matrices. The hardware misses reads that jump between matrices.
  GRADOPS_INLINE static void prefetch(const Place& place, int start) {
    const char* next = reinterpret_cast<const char*>(place.data + (place.entries + start) * kLanes);
#pragma GCC unroll 4
    for (int line = 0; line < 16 * kLanes; line += 64) __builtin_prefetch(next + line);
  }

  const MatrixPlan& plan_;
  const int64_t first_, left_;
};

struct MatrixLoop {
  template <class Algorithm, class Size, class T>
  GRADOPS_OUTLINE static void run(const MatrixPlan& plan, int64_t begin, int64_t end) {
    using Io = Lanes<T, Size::kCapacity <= 4 || std::is_base_of_v<matrices::AnySize, Algorithm>>;
    for (int64_t first = begin; first < end; first += Io::kLanes) {
      Io io(plan, first, end - first);
      Algorithm::template run<typename Io::V>(Size{static_cast<int>(plan.size())}, io);
    }
  }
};

// A side of an oblong matrix that fits in registers.
template <int kLength> struct Side : matrices::Size<4> {
  GRADOPS_INLINE operator int() const { return kLength; }
};

// With constant sides a product takes a third of the time. Each shape costs a function.
constexpr int kLongestSide = 4;

template <class T, int... kSides> GRADOPS_OUTLINE void run_product(const MatrixPlan& plan, int64_t begin, int64_t end) {
  if constexpr (constexpr int known = sizeof...(kSides); known < 3) {
    constexpr void (*next[kLongestSide])(const MatrixPlan&, int64_t, int64_t) = {
        run_product<T, kSides..., 1>, run_product<T, kSides..., 2>, run_product<T, kSides..., 3>,
        run_product<T, kSides..., 4>};
    next[(known < 2 ? plan.operands[known].rows : plan.operands[1].columns) - 1](plan, begin, end);
  } else {
    using Io = Lanes<T, true>;
    for (int64_t first = begin; first < end; first += Io::kLanes) {
      Io io(plan, first, end - first);
      matrices::Product::on_sides<typename Io::V>(Side<kSides>{}..., io);
    }
  }
}

bool is_small_oblong_product(const MatrixPlan& plan) {
  const MatrixOperand &a = plan.operands[0], &b = plan.operands[1];
  return plan.algorithm == matrices::AllAlgorithms::index_of<matrices::Product>() && plan.is_oblong &&
         plan.size() <= kLongestSide && a.rows * b.rows * b.columns > 0;
}

}  // namespace

void run_matrices(const MatrixPlan& plan, int64_t begin, int64_t end) {
  if (is_small_oblong_product(plan))
    return (plan.is_double ? run_product<double> : run_product<float>)(plan, begin, end);
  if (!plan.runs_singly) return matrices::launch<MatrixLoop>(plan, begin, end);
  plan.is_double ? matrices::AllAlgorithms::launch<single::Loop<double>>(plan.algorithm, plan, begin, end)
                 : matrices::AllAlgorithms::launch<single::Loop<float>>(plan.algorithm, plan, begin, end);
}

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
