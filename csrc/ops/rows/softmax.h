// The derivative of log_softmax, from its shares p. A masked row, whose shares are all 0, has none.
#pragma once

#include "ops/rows/along.h"

namespace gradops::ops::rows::softmax {

inline Expression unless_masked(const Along& along, const Expression& x, const Expression& p) {
  return x * Expression(along.sum(p).tensor().ne(0));
}

inline Expression tangent_of_log(const Along& along, const Expression& tangent, const Expression& p) {
  return unless_masked(along, along.centred(tangent, p), p);
}

// grad - p sum(grad). A dominant share takes 1 - p from the others.
inline Expression gradient_of_log(const Along& along, const Expression& grad, const Expression& p) {
  const Expression dominant = p > kernels::rows::kDominant;
  const Expression kept = select(dominant, along.sum(select(dominant, 0, p)), 1);
  const Expression taken = select(dominant, along.sum(select(dominant, 0, grad)), along.sum(grad));
  return unless_masked(along, chain(grad, kept) - chain(taken, p), p);
}

}  // namespace gradops::ops::rows::softmax
