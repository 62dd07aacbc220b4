// The derivative of log_softmax, from p = softmax(x). It is 0 in a fully masked row, where every p is 0.
#pragma once

#include "ops/rows/along.h"

namespace gradops::ops::rows::softmax {

inline Expression unless_masked(const Along& along, const Expression& x, const Expression& p) {
  return x * Expression(along.sum(p).tensor().ne(0));
}

inline Expression tangent_of_log(const Along& along, const Expression& tangent, const Expression& p) {
  return unless_masked(along, along.centred(tangent, p), p);
}

// grad - p sum(grad). For a dominant p, 1 - p is computed as the sum of the others, to avoid cancellation.
inline Expression gradient_of_log(const Along& along, const Expression& grad, const Expression& p) {
  const Expression dominant = p > kernels::rows::kDominant;
  const Expression kept = select(dominant, along.sum(select(dominant, 0, p)), 1);
  const Expression taken = select(dominant, along.sum(select(dominant, 0, grad)), along.sum(grad));
  return unless_masked(along, chain(grad, kept) - chain(taken, p), p);
}

// Defines an op from x to y, and the kernel of its backward pass, which takes the tensor that the derivative reads.
inline void define_pair(torch::Library& library, const std::string& name, const char* title, Method forward,
                        Method backward, Derivative derivative) {
  const Slot saved = row(derivative.reads[0][0]);
  define(library, {.name = name, .operands = {row("x")}, .outputs = {row("y")}, .title = title}, forward, derivative);
  define(library, {.name = name + "_backward", .operands = {saved, row("grad")}, .outputs = {row("by_x")}}, backward);
}

}  // namespace gradops::ops::rows::softmax
