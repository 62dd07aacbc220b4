// Runs the value of any rule with its first operand as the output.
#pragma once

#include "ops/pointwise/rule_op.h"

namespace gradops::ops::pointwise {

// Why the first operand's memory cannot take the result, or null.
const char* why_result_cannot_fit(const RuleOp& op, Arguments arguments);
// Why autograd cannot give x a new history, or null.
const char* why_history_is_fixed(const Tensor& x);

// A bit for each operand whose gradient autograd would record.
int operands_with_grad(const RuleOp& op, Arguments arguments);

// Transforms, subclasses and forward mode all know how to copy, and know no other way to overwrite.
bool must_copy(const RuleOp& op, Arguments arguments);
void overwrite_by_copy(const RuleOp& op, Arguments arguments);

// Below autograd.
void overwrite_memory(const RuleOp& op, Arguments arguments);

// Calls `write`, and makes the op the history of the first operand.
void record_overwrite(const RuleOp& op, const Derivative& derivative, Stack arguments, c10::function_ref<void()> write);

}  // namespace gradops::ops::pointwise
