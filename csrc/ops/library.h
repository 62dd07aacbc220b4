#pragma once

#include <string>
#include <utility>
#include <vector>

namespace gradops::ops {

// The name and the overload of each op that has kernels. The others are composites of these.
std::vector<std::pair<std::string, std::string>> pointwise_op_names();

// The names of the matrix ops that have kernels. All their tensors are matrices, whose batch dimensions broadcast.
std::vector<std::string> matrix_op_names();

// The same for the reductions, whose last argument lists the reduced dimensions, counted from the end.
std::vector<std::string> reduction_op_names();

}  // namespace gradops::ops
