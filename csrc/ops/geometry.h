// The shape and the strides of an op's outputs. Real and fake tensors share this code, so they cannot disagree.
#pragma once

#include "ops/op.h"

namespace gradops::ops {

struct Geometry {
  c10::SymDimVector sizes;
  c10::DimVector order;  // the dimensions, from the one that varies fastest

  Geometry(Arguments inputs, int first_operand, c10::SymDimVector shape);

  // A tensor's stride along one of the output's dimensions: 0 if it is broadcast.
  c10::SymInt stride_of(const Tensor& tensor, int64_t dim) const;
};

// `order` leads from the dimension that varies fastest.
c10::SymDimVector dense_strides(c10::SymIntArrayRef sizes, c10::IntArrayRef order);

// Fills in a plan's dimensions and inputs. `device` is where it runs: CPU scalars become numbers elsewhere.
void describe_inputs(Plan& plan, const Geometry& geometry, Arguments inputs, c10::Device device);

}  // namespace gradops::ops
