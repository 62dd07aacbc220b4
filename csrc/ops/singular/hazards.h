// The sources within a graph. Its derivative has the zero rule at every entry, so whoever runs it must deal with these.
#pragma once

#include "ops/graph/symbol.h"

namespace gradops::ops::singular {

// The symbols are those of the current Builder. `is_differentiated` has a flag for each of its inputs.

// Not 0 at the entries where a source is singular, and no mask within the graph drops its gradient.
graph::Symbol singular_entries(const graph::Symbols& outputs, const std::vector<bool>& is_differentiated);

// An input that an earlier step of a loop has computed, and the shadow of that result.
struct Shadow {
  int input;
  graph::Symbol value;
};

// The *shadow* of an output is 0. Its derivative is NaN at those entries, and at those where an input's shadow has that
// and no mask lies between. That takes no look at the numbers. `is_forward` says that it is for tangents.
graph::Symbol shadow_of(const graph::Symbol& output, const std::vector<bool>& is_differentiated,
                        c10::ArrayRef<Shadow> shadows = {}, bool is_forward = false);

// The same value, with the derivative of its shadow added to its own.
graph::Symbol loud_where_singular(const graph::Symbol& output, const std::vector<bool>& is_differentiated,
                                  c10::ArrayRef<Shadow> shadows = {}, bool is_forward = false);

}  // namespace gradops::ops::singular
