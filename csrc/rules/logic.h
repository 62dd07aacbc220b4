// Comparisons, logic and choices, for graphs. A truth value is the number 1 or 0, and any number but 0 is true.
#pragma once

#include "rule.h"

namespace gradops::rules {

constexpr Info predicate(const char* name) {
  return Info{
      .name = name, .operands = {"x", "y"}, .reads = {kNeither, kNeither}, .selects = true, .has_half_kernels = false};
}

struct Predicate {
  GRADOPS_FORMULA Partials<V> slope(V, V) { return {0, 0}; }
};

struct Less : Predicate {
  static constexpr Info info = predicate("_less");
  GRADOPS_FORMULA V value(V x, V y) { return select(x < y, 1, 0); }
};

struct Equal : Predicate {
  static constexpr Info info = predicate("_equal");
  GRADOPS_FORMULA V value(V x, V y) { return select(x == y, 1, 0); }
};

struct LessEqual : Predicate, OnlyInGraphs {
  static constexpr Info info = predicate("_less_equal");
  GRADOPS_FORMULA V value(V x, V y) { return select(x <= y, 1, 0); }
};

struct NotEqual : Predicate, OnlyInGraphs {
  static constexpr Info info = predicate("_not_equal");
  GRADOPS_FORMULA V value(V x, V y) { return select(x != y, 1, 0); }
};

struct And : Predicate, OnlyInGraphs {
  static constexpr Info info = predicate("_and");
  GRADOPS_FORMULA V value(V x, V y) { return select((x != 0) & (y != 0), 1, 0); }
};

struct Or : Predicate, OnlyInGraphs {
  static constexpr Info info = predicate("_or");
  GRADOPS_FORMULA V value(V x, V y) { return select((x != 0) | (y != 0), 1, 0); }
};

struct Xor : Predicate, OnlyInGraphs {
  static constexpr Info info = predicate("_xor");
  GRADOPS_FORMULA V value(V x, V y) { return select(x != 0, Equal::value(y, V(0)), NotEqual::value(y, V(0))); }
};

struct Select {
  static constexpr Info info{.name = "_select",
                             .operands = {"holds", "x", "y"},
                             .reads = {kNeither, kX, kX},
                             .selects = true,
                             .has_half_kernels = false};
  GRADOPS_FORMULA V value(V holds, V x, V y) { return select(holds != 0, x, y); }
  GRADOPS_FORMULA ThreePartials<V> slope(V holds, V, V) {
    return {0, select(holds != 0, 1, 0), select(holds != 0, 0, 1)};
  }
};

// As in torch, a NaN wins, a tie shares the gradient evenly, and beside a NaN both operands get all of it.
template <bool kIsMaximum> struct Extremum : OnlyCompares {
  static constexpr Info info{
      .name = kIsMaximum ? "_maximum" : "_minimum", .operands = {"x", "y"}, .selects = true, .has_half_kernels = false};
  GRADOPS_FORMULA V value(V x, V y) { return select(x == x, kIsMaximum ? max(x, y) : min(x, y), x); }
  GRADOPS_FORMULA Partials<V> slope(V x, V y) {
    const V share = select(x == y, 0.5, 1);
    return {select(kIsMaximum ? x < y : x > y, 0, share), select(kIsMaximum ? x > y : x < y, 0, share)};
  }
};
using Maximum = Extremum<true>;
using Minimum = Extremum<false>;

using logic = Family<Less, Equal, LessEqual, NotEqual, And, Or, Xor, Select, Maximum, Minimum>;
template <> inline constexpr bool kIsLight<logic> = true;

}  // namespace gradops::rules
