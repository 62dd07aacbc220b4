// A mask just before a source may drop each infinite slope, as in sqrt(relu(x)) or acos(clamp(x, -1, 1)). Such a model
// trains in stock torch, and so must not pay for witnesses from afar.
#pragma once

#include "ops/singular/node_kinds.h"

namespace gradops::ops::singular {

// For a call of a rule that is known to have singular entries.
bool are_slopes_dropped(const Node& source, const pointwise::RuleOp& op, Arguments arguments, const Tensor& output);

// For such a source: whether a hook or retain_grad() sees its gradient before the mask does.
bool is_hooked_before_mask(const Node& source);

}  // namespace gradops::ops::singular
