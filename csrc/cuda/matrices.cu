// Runs the matrix kernels with one matrix a thread.
#include "cuda/kernels.h"
#include "cuda/platform.h"
#include "linalg/algorithms.h"

namespace gradops::cuda::GRADOPS_PLATFORM {

template <class T> struct OneMatrix {
  using V = math::Number<T>;
  const linalg::Plan& plan;
  int64_t index;

  GRADOPS_INLINE int64_t rows(int operand) const { return plan.operands[operand].rows; }
  GRADOPS_INLINE int64_t columns(int operand) const { return plan.operands[operand].columns; }

  GRADOPS_INLINE void load(int operand, linalg::Block block, V* to) const {
    for_each_entry(operand, block, [=](const T* from, int k) { to[k] = V::load(from); });
  }
  GRADOPS_INLINE void store(int operand, linalg::Block block, const V* from) const {
    for_each_entry(operand, block, [=](T* to, int k) { from[k].store(to); });
  }

  template <class Visit> GRADOPS_INLINE void for_each_entry(int number, linalg::Block block, Visit visit) const {
    const linalg::Operand& operand = plan.operands[number];
    const auto [offset, down, across] = operand.locate(index, block);
    for (int i = 0; i < block.rows; ++i) {
      for (int j = 0; j < block.columns; ++j) {
        visit(static_cast<T*>(operand.data) + offset + i * down + j * across, i * block.columns + j);
      }
    }
  }
};

template <class Algorithm, class Size, class T> struct MatrixThread {
  GRADOPS_INLINE static void run(const linalg::Plan& plan, unsigned block, unsigned thread) {
    OneMatrix<T> io{plan, int64_t{block} * kBlockThreads + thread};
    if (io.index < plan.count) Algorithm::template run<math::Number<T>>(Size{static_cast<int>(io.rows(0))}, io);
  }
};

struct MatrixLaunch {
  template <class Algorithm, class Size, class T> static void run(const linalg::Plan& plan, void* stream) {
    start<MatrixThread<Algorithm, Size, T>>(plan, blocks_for(plan.count, 1), stream);
  }
};

void launch(const linalg::Plan& plan, void* stream) {
  if (plan.is_double) return linalg::launch<MatrixLaunch, double>(plan, stream);
  linalg::launch<MatrixLaunch, float>(plan, stream);
}

}  // namespace gradops::cuda::GRADOPS_PLATFORM
