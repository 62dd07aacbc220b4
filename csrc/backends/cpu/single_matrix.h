// Runs an algorithm on one matrix at a time, which may be too large for a SIMD lane. The compiler vectorises its rows.
#pragma once

#include <cmath>

#include "kernels/matrices/algorithm.h"

namespace gradops::backends::cpu::GRADOPS_TARGET::single {

using namespace kernels::matrices;

// As much of math::Number as the algorithms of RunsSingly use.
template <class T> struct Entry {
  struct Mask {
    bool holds;
    friend Mask operator|(Mask a, Mask b) { return {a.holds || b.holds}; }
    friend Mask operator~(Mask a) { return {!a.holds}; }
    friend bool any(Mask a) { return a.holds; }
  };

  Entry() = default;
  Entry(double number) : x(static_cast<T>(number)) {}

  friend Entry operator-(Entry a) { return -a.x; }
  friend Entry operator*(Entry a, Entry b) { return a.x * b.x; }
  friend Entry operator/(Entry a, Entry b) { return a.x / b.x; }
  friend Mask operator!=(Entry a, Entry b) { return {a.x != b.x}; }
  friend Entry select(Mask mask, Entry a, Entry b) { return mask.holds ? a : b; }
  friend Entry fma(Entry a, Entry b, Entry c) {
    return math::Register<T>::has_fast_fma ? std::fma(a.x, b.x, c.x) : a.x * b.x + c.x;
  }

  T x;
};

template <class T> struct Io {
  using V = Entry<T>;

  int64_t columns(int operand) const { return plan.operands[operand].columns; }

  GRADOPS_OUTLINE void load(int operand, Block block, V* to) const {
    for_each_entry(operand, block, [&](const T& x) { to++->x = x; });
  }
  GRADOPS_OUTLINE void store(int operand, Block block, const V* from) const {
    for_each_entry(operand, block, [&](T& x) { x = from++->x; });
  }

  void for_each_entry(int operand, Block block, auto visit) const {
    const auto [offset, down, across] = plan.operands[operand].locate(matrix, block);
    T* first = static_cast<T*>(plan.operands[operand].data) + offset;
    for (int i = 0; i < block.rows; ++i) {
      for (int j = 0; j < block.columns; ++j) visit(first[i * down + j * across]);
    }
  }

  const MatrixPlan& plan;
  int64_t matrix;
};

template <class T> struct Loop {
  template <class Algorithm> GRADOPS_OUTLINE static void run(const MatrixPlan& plan, int64_t begin, int64_t end) {
    if constexpr (std::is_base_of_v<RunsSingly, Algorithm>) {
      for (Io<T> io{plan, begin}; io.matrix < end; ++io.matrix)
        Algorithm::template run<Entry<T>>(Size<kLargestSingle>{static_cast<int>(plan.size())}, io);
    }
  }
};

}  // namespace gradops::backends::cpu::GRADOPS_TARGET::single
