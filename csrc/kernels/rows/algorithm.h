// The vocabulary of row algorithms. Each is written for one row, and reaches its operands through a back end's Io:
//   fold<Op>(wanted, f)  the Sum or the Max of the Values that f gives for the elements. f takes one element of each
//                        of the first one, two or three input rows. Lanes outside the mask `wanted` may be skipped;
//   map(f)               writes those Values to the output rows, in their order. No fold or map may follow it;
//   number(k)            the k-th of the inputs that have one number a row;
//   store(y, k)          writes the k-th output, if that has one number a row. Such outputs follow the output rows;
//   option(k), type()    the call's k-th option as a double, and the type of its tensors.
// An algorithm must ask for the same folds whatever the data, since the threads of a GPU meet in each.
#pragma once

#include "kernels/registry.h"
#include "kernels/rows/folds.h"
#include "kernels/rows/plan.h"

#define GRADOPS_ROW_ALGORITHM template <class V, class Io> GRADOPS_INLINE static void

namespace gradops::kernels::rows {

template <class Io>
concept RowIo = requires { typename Io::V; };

template <class Op, class Io, class F> GRADOPS_INLINE auto fold(Io& io, F f) {
  return io.template fold<Op>(typename Io::V(0) == 0, f);
}

// The zero rule.
template <class V> GRADOPS_INLINE V chain(V grad, V slope) { return select(grad != 0, grad * slope, 0); }

// For back ends: calls f with as many of the elements get(0), get(1) and get(2) as it takes.
template <class V, class F, class Get> GRADOPS_INLINE auto apply_to_elements(F f, Get get) {
  if constexpr (std::is_invocable_v<F, V>) {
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
