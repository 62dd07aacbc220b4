// The vocabulary of matrix algorithms. Each is written for one matrix, whose size n is the rows of its first operand.
// It reaches its operands by number, the outputs after the inputs, through a back end's Io:
//   load(k, block, to), store(k, block, from)       a block of operand k, row by row;
//   load_integers(k, first, count, to)              entries of an int32 vector, and likewise store_integers;
//   rows(k), columns(k), has(k)                     its size, and whether the call has that operand;
//   option(k)                                       the call's k-th option as a double;
//   for_rare_path()                                 a copy for code that is not inlined.
// size.h says how it may write to its matrices.
// kByColumns is an optional bit mask of the operands whose columns the algorithm treats independently. Back ends then
// split a wide matrix's columns among lanes and threads, and only one of those writes the other outputs.
#pragma once

#include "kernels/matrices/matrix.h"
#include "kernels/registry.h"

#define GRADOPS_MATRIX_ALGORITHM template <class V, class S, class Io> GRADOPS_INLINE static void

namespace gradops::kernels::matrices {

// The base of the algorithms that hold no matrix, and so take any size.
struct AnySize {};
// The base of those that take rectangular matrices. n is the largest size of any operand; n.resized() gives the others.
struct AnyShape {};
// The base of those that the CPU also runs on one larger matrix at a time, where LAPACK's overhead outweighs its speed.
struct RunsSingly {};

// How many matrices an algorithm holds at once (default 2). A GPU reserves memory for those and kMostVectors vectors.
template <class Algorithm>
constexpr int kMatricesOf = [] {
  if constexpr (requires { Algorithm::kMatrices; }) return Algorithm::kMatrices;
  return 2;
}();
constexpr int kMostVectors = 7;

GRADOPS_INLINE Block column_of(int rows) { return {0, 0, rows, 1}; }

// For a gradient that may be missing: a matrix, or a vector of n numbers.
template <class V, class S, class Io>
GRADOPS_INLINE void load_or_clear(Io& io, int operand, bool is_given, Matrix<V, S>& x) {
  is_given ? io.load(operand, x.block(), x.at) : x.fill([](int, int) { return V(0); });
}
template <class V, class S, class Io>
GRADOPS_INLINE void load_or_clear(Io& io, int operand, bool is_given, S n, Vector<V, S>& x) {
  if (is_given) return io.load(operand, column_of(n), x);
  for (const int k : n.share(0, n)) x[k] = 0;
}

template <class V, class Io> GRADOPS_INLINE V load_entry(Io& io, int operand, int64_t row, int64_t column) {
  V entry;
  io.load(operand, {row, column, 1, 1}, &entry);
  return entry;
}

template <class V, class Io> GRADOPS_INLINE void store_number(Io& io, int operand, V number) {
  io.store(operand, {0, 0, 1, 1}, &number);
}

template <class V, class Io> GRADOPS_INLINE void store_integer(Io& io, int operand, V number) {
  io.store_integers(operand, 0, 1, &number);
}

// Calls visit(first, count) for each run of columns that fits in a Matrix. One column, the usual case, gets code of
// its own, in which the count is a constant.
template <class S, class Visit> GRADOPS_INLINE void for_each_run(S n, int64_t columns, Visit visit) {
  if constexpr (!S::kIsShared) {
    if (columns == 1) return visit(0, Size<1>{1});
  }
  for (int64_t first = 0; first < columns; first += n.columns_of_run(columns))
    visit(first, n.columns_of_run(columns - first));
}

}  // namespace gradops::kernels::matrices
