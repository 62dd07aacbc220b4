// One call of a normalisation layer, in the form that all five share.
#pragma once

#include "ops/core/bit_mask.h"
#include "ops/core/op.h"

namespace gradops::ops::rows {

// The input, the weight and the bias. The last two may be undefined.
using LayerOperands = c10::ArrayRef<Tensor>;

struct Normalisation {
  // Over the last `count` dimensions.
  static Normalisation of_layer(int64_t count, double eps, bool centres) { return {kLayer, count, eps, centres}; }
  static Normalisation of_groups(int64_t count, double eps) { return {kGroup, count, eps}; }
  static Normalisation of_instances(double eps) { return {kInstance, 0, eps}; }
  static Normalisation of_batch(double eps) { return {kBatch, 0, eps}; }

  // In the type of the input.
  Tensor result(LayerOperands operands) const;
  // Each in its operand's shape and type.
  Tensors gradients(LayerOperands operands, const Tensor& grad, const BitMask& wanted) const;
  // The mean and the unbiased variance of each row, with no derivative.
  std::pair<Tensor, Tensor> statistics(const Tensor& input) const;

  enum Kind { kLayer, kGroup, kInstance, kBatch } kind;
  int64_t count;
  double eps;
  bool centres = true;
};

}  // namespace gradops::ops::rows
