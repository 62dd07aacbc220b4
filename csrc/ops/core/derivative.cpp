#include "ops/core/derivative.h"

namespace gradops::ops::inline core {

const Tensor& Context::operator[](std::string_view name) const {
  const size_t slot = op.slot_named(name);
  const Tensor& found = slot < op.operands.size() ? arguments[slot].toTensor() : outputs[slot - op.operands.size()];
  TORCH_CHECK(found.defined(), op.title, ": a gradient reads ", name, ", which its derivative does not list in reads");
  return found;
}

const IValue& Context::option(std::string_view name) const {
  const IValue* found = op.find_option(name, arguments);
  TORCH_CHECK(found, op.title, " has no option named ", name);
  return *found;
}

void Derivative::find_slots(const Op& op) {
  for (const auto& names : reads) {
    slots_read.push_back(0);
    for (const char* name : names) slots_read.back() |= 1 << op.slot_named(name);
  }
}

BitMask Derivative::saved_for(const BitMask& wanted) const {
  int slots = 0;
  for (size_t k = 0; k < slots_read.size(); ++k) slots |= wanted[k] ? slots_read[k] : 0;
  BitMask saved(slots);
  for (size_t k = 0; k < reads_all && wanted.end() > 0; ++k) {
    if (!unread[k]) saved.set(k);
  }
  for (size_t k = 0; k < reads_last_outputs && wanted.end() > 0; ++k) saved.set(reads_all + outputs - 1 - k);
  return saved;
}

}  // namespace gradops::ops::inline core
