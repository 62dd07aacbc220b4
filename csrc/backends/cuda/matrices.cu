// Runs the matrix kernels with one matrix a thread.
#include "backends/cuda/kernels.h"
#include "backends/cuda/platform.h"
#include "kernels/matrices/launch.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

template <class T> struct OneMatrix {
  using V = math::Number<T>;
  const MatrixPlan& plan;
  int64_t index;

  GRADOPS_INLINE int64_t rows(int operand) const { return plan.operands[operand].rows; }
  GRADOPS_INLINE int64_t columns(int operand) const { return plan.operands[operand].columns; }
  GRADOPS_INLINE bool has(int operand) const { return plan.operands[operand].data != nullptr; }
  GRADOPS_INLINE double option(int k) const { return plan.options[k]; }
  GRADOPS_INLINE OneMatrix for_rare_path() const { return *this; }

  GRADOPS_INLINE void load(int operand, matrices::Block block, V* to) const {
    for_each_entry<T>(operand, block, [=](const T* from, int k) { to[k] = V::load(from); });
  }
  GRADOPS_INLINE void store(int operand, matrices::Block block, const V* from) const {
    for_each_entry<T>(operand, block, [=](T* to, int k) { from[k].store(to); });
  }

  GRADOPS_INLINE void load_integers(int operand, int64_t first, int count, V* to) const {
    for_each_entry<int32_t>(operand, {first, 0, count, 1},
                            [=](const int32_t* from, int k) { to[k] = static_cast<T>(*from); });
  }
  GRADOPS_INLINE void store_integers(int operand, int64_t first, int count, const V* from) const {
    for_each_entry<int32_t>(operand, {first, 0, count, 1},
                            [=](int32_t* to, int k) { *to = static_cast<int32_t>(from[k].uniform()); });
  }

  template <class Element, class Visit>
  GRADOPS_INLINE void for_each_entry(int number, matrices::Block block, Visit visit) const {
    const matrices::MatrixOperand& operand = plan.operands[number];
    const auto [offset, down, across] = operand.locate(index, block);
    for (int i = 0; i < block.rows; ++i) {
      for (int j = 0; j < block.columns; ++j) {
        visit(static_cast<Element*>(operand.data) + offset + i * down + j * across, i * block.columns + j);
      }
    }
  }
};

template <class Algorithm, class Size, class T> struct MatrixThread {
  GRADOPS_INLINE static void run(const MatrixPlan& plan, unsigned block, unsigned thread) {
    OneMatrix<T> io{plan, int64_t{block} * kBlockThreads + thread};
    if (io.index < plan.count) Algorithm::template run<math::Number<T>>(Size{static_cast<int>(io.rows(0))}, io);
  }
};

struct MatrixLaunch {
  template <class Algorithm, class Size, class T> static void run(const MatrixPlan& plan, void* stream) {
    start<MatrixThread<Algorithm, Size, T>>(plan, blocks_for(plan.count, 1), stream);
  }
};

void launch(const MatrixPlan& plan, void* stream) {
  // A launch costs about as much as some 32 columns take one thread.
  if (plan.width() <= 32 * plan.count) return matrices::launch<MatrixLaunch>(plan, stream);
  for (int64_t matrix = 0; matrix < plan.count; ++matrix) {
    matrices::launch<MatrixLaunch>(plan.part(matrix, 0, plan.width(), 1), stream);
  }
}

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
