// What Python needs to know of the ops that have kernels. This header needs none of torch's.
#pragma once

#include <string>
#include <vector>

namespace gradops::ops::inline core {

struct Description {
  std::string name, overload, kind;
  std::vector<std::string> operand_shapes, output_shapes;  // those of its slots
  bool is_linear_in_first;                                 // of its operands
};

std::vector<Description> describe_kernel_ops();

}  // namespace gradops::ops::inline core
