// The sources within a graph. Its derivative has the zero rule at every entry, so whoever runs it must deal with these.
#pragma once

#include "ops/graph/symbol.h"

namespace gradops::ops::singular {

// The symbols are those of the current Builder. `is_differentiated` has a flag for each of its inputs.

// Not 0 at the entries where a source is singular, and no mask within the graph drops its gradient.
graph::Symbol singular_entries(const graph::Symbols& outputs, const std::vector<bool>& is_differentiated);

// The same value, whose derivative is NaN at those entries. That takes no look at the numbers.
graph::Symbol loud_where_singular(const graph::Symbol& output, const std::vector<bool>& is_differentiated);

}  // namespace gradops::ops::singular
