// The tangents of a scan are a scan, and its gradients are one that runs the other way. So these serve every order.
#pragma once

#include "ops/loops/scan.h"

namespace gradops::ops::loops {

Derivative derivative_of_scan(const Graph& step, const std::string& roles);

// The same scan, keeping each state that the gradients of the `wanted` operands read. Otherwise they compute it again.
ScanOp::Pointer keeping_states(const ScanOp& op, const BitMask& wanted);

}  // namespace gradops::ops::loops
