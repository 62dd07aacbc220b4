// Public ops that only rearrange the arguments or the results of pointwise ones.
#pragma once

#include "ops/op.h"

namespace gradops::ops {

// Runs a backward op, and gives each gradient its operand's shape and float type.
Stack operand_gradients(const Op& backward, Stack arguments);

struct Composite {
  std::string name, signature;
  Stack (*function)(Stack arguments);
};

// The ops whose schemas do not follow from a rule.
std::vector<Composite> special_composites();

}  // namespace gradops::ops
