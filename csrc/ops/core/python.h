// What Python needs to know of the ops that have kernels, and what they ask of it. This header needs none of torch's.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace gradops::ops::inline core {

struct Description {
  std::string name, overload, kind;
  std::vector<std::string> operand_shapes, output_shapes;  // those of its slots
  bool is_linear_in_first;                                 // of its operands
};

std::vector<Description> describe_kernel_ops();

// That of the innermost vmap. torch's C++ function for it is declared in a header that includes one it does not ship.
inline int64_t (*vmap_level)() = nullptr;

}  // namespace gradops::ops::inline core
