#pragma once

#include <string>
#include <utility>
#include <vector>

namespace gradops::ops {

// The name and the overload of each op that has kernels. The others are composites of these.
std::vector<std::pair<std::string, std::string>> pointwise_op_names();

}  // namespace gradops::ops
