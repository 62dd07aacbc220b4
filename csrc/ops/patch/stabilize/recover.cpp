#include "ops/patch/stabilize/recover.h"

#include "ops/autograd/modes.h"
#include "ops/patch/stabilize/checks.h"

namespace gradops::ops::stabilize {
namespace recovering {

// The calls before the last that took the input, unless it is safe from writes that torch's gradient would not see.
c10::SmallVector<const Record*, 2> exposed_readers(const Formula& formula, const Operand& input) {
  c10::SmallVector<const Record*, 2> readers;
  const auto is_input = [&](const Operand& x) { return x.held.is_same(input.held); };
  for (const Record* call : formula.bypassed) {
    if (std::ranges::any_of(call->operands, is_input)) readers.push_back(call);
  }
  if (input.held.is_private() || std::ranges::any_of(readers, &Record::has_saved)) readers.clear();
  return readers;
}

bool is_invertible(const Record* call) { return call->result.is_intact(); }

Tensor operand_of(const Record& call) {
  const Tensor tensors[] = {call.operands[0].held.tensor(), call.result.tensor()};
  const auto leaf = [](int k) { return Term(TermNode{.head = &heads::tensor, .number = double(k), .is_held = true}); };
  const Term x = leaf(0), y = leaf(1), again = call.reading->term({call, {x}});
  const Term is_unchanged = agrees(y, call.type == at::kHalf ? heads::to_half(again) : again, call.type, false);
  const at::NoGradGuard no_grad;
  return evaluate(heads::where(heads::flat(x), 0, heads::where(is_unchanged, x, (*call.reading->inverse)(y))),
                  tensors[0].scalar_type(), [&](const TermNode& node) { return tensors[int(node.number)]; });
}

}  // namespace recovering

bool can_recover(const Formula& formula, const Operand& input) {
  const auto readers = recovering::exposed_readers(formula, input);
  return readers.empty() || std::ranges::any_of(readers, recovering::is_invertible);
}

Tensor recover(const Formula& formula, const Operand& input) {
  const auto readers = recovering::exposed_readers(formula, input);
  if (readers.empty()) return {};
  const Record& call = **std::ranges::find_if(readers, recovering::is_invertible);
  if (!call.recovered.defined())
    call.recovered = with_history_of(call.operands[0].held.tensor(), recovering::operand_of(call));
  return call.recovered;
}

}  // namespace gradops::ops::stabilize
