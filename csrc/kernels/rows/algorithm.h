// The interface of row algorithms. Each is written for one row, and reaches its operands through a back end's Io:
//   fold<Op>(wanted, f)  reduces, by Sum or Max, the Values that f returns for the elements. f takes one element each
//                        of the first one, two or three input rows, or an Entry. Lanes outside `wanted` may be skipped;
//   map(f)               writes f's Values to the output rows, in order. No fold or map may follow it;
//   fold<Op, true>(wanted, f)
//                        the same as fold, and caches the first of f's Values for each element;
//   kept(f)              a function from an Entry to that cached value. A GPU may recompute it with this f instead;
//   scan<kBackwards>(leaf, finish)
//                        writes finish(run, entry), where `run` joins leaf(entry) of the entries up to this one.
//                        A Run is the scan's state for a range of elements: Run::empty() for the empty range, and
//                        join(a, b) for range a followed by range b. Such an algorithm derives from Scanning, and does
//                        nothing else. A Run with kIsCompensated is accurate in any order of joins;
//   number(k)            the k-th of the inputs that have one number per row;
//   element(index)       the first row's element at a valid index. Only a back end for long rows has it;
//   store(y, k)          writes the k-th output, if that has one number per row. Such outputs follow the output rows;
//   option(k)            the call's k-th option as a double;
//   type(), length()     the type of the tensors, and the length of the rows.
// The sequence of folds must not depend on the data, since GPU threads synchronise in each fold.
#pragma once

#include "kernels/registry.h"
#include "kernels/rows/folds.h"
#include "kernels/rows/plan.h"

#define GRADOPS_ROW_ALGORITHM template <class V, class Io> GRADOPS_INLINE static void

namespace gradops::kernels::rows {

// The base of an algorithm that has a long formula and few sums. The CPU then works on more rows at once.
struct LongFormula {};
struct Scanning : LongFormula {};

template <class Io>
concept RowIo = requires { typename Io::V; };

// An all-true mask known at compile time, so that GPU threads need no vote.
struct Everywhere {
  GRADOPS_INLINE friend bool any(Everywhere) { return true; }
};

template <class Op, bool kKeeps = false, class Io, class F> GRADOPS_INLINE auto fold(Io& io, F f) {
  return io.template fold<Op, kKeeps>(Everywhere{}, f);
}

// At most one element of a unit vector or a softmax exceeds this, even after rounding. Below it, 1 - y and 1 - y^2 lose
// at most two bits to cancellation.
constexpr double kDominant = 0.75;

// The zero rule.
template <class V> GRADOPS_INLINE V chain(V grad, V slope) { return select(grad != 0, grad * slope, 0); }

// The elements of the input rows at one place. In float32 the index is exact up to 2^24.
template <class V> struct Entry {
  V first, second, third, index, kept;
};
constexpr int kIndex = kMostRows, kKept = kIndex + 1;

// For back ends: calls f with as many of the elements get(0), get(1) and get(2) as it takes, or with a whole Entry.
template <class V, class F, class Get> GRADOPS_INLINE auto apply_to_elements(F f, Get get) {
  if constexpr (std::is_invocable_v<F, Entry<V>>) {
    return f(Entry<V>{get(0), get(1), get(2), get(kIndex), get(kKept)});
  } else if constexpr (std::is_invocable_v<F, V>) {
    return f(get(0));
  } else if constexpr (std::is_invocable_v<F, V, V>) {
    return f(get(0), get(1));
  } else {
    return f(get(0), get(1), get(2));
  }
}

template <class V, class F>
using ValuesOf = decltype(apply_to_elements<V>(std::declval<F>(), std::declval<V (*)(int)>()));

}  // namespace gradops::kernels::rows
