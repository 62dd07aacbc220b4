#include "ops/matrices/zero_rule.h"

#include "ops/pointwise/expression.h"

namespace gradops::ops::matrices {

Tensor chain(const Tensor& factor, const Tensor& x) {
  return chain(pointwise::Expression(factor), pointwise::Expression(x)).tensor();
}

ZeroRule::ZeroRule(const Tensor& direction, const Tensor& result) {
  if (zero_rule_is_idle(direction, result)) return;
  dropped_ = has_nonzero(result.isfinite().logical_not()) & has_nonzero(direction).logical_not();
}

Tensor ZeroRule::operator()(const Tensor& factor) const {
  return dropped_.defined() ? at::where(dropped_, identity(factor), factor) : factor;
}

bool is_final_on_cpu(const Tensor& tensor) { return is_readable(tensor) && is_final_backward({tensor}); }

bool is_plainly_nonzero(const Tensor& x) {
  if (!is_final_on_cpu(x) || x.numel() == 0 || x.numel() != x.size(-2) * x.size(-1)) return false;
  return x.scalar_type() == at::kDouble ? *x.const_data_ptr<double>() != 0 : *x.const_data_ptr<float>() != 0;
}

bool zero_rule_is_idle(const Tensor& direction, const Tensor& factor) {
  return is_plainly_nonzero(direction) || (is_final_on_cpu(factor) && std::isfinite(factor.sum().item().toDouble()));
}

}  // namespace gradops::ops::matrices
