#include "ops/patch/stabilize/provenance.h"

#include "ops/autograd/modes.h"

namespace gradops::ops::stabilize {

bool TensorIdentity::is_multiple_of(const TensorIdentity& other) const {
  const auto is_same = [](const c10::SymInt& a, const c10::SymInt& b) {
    return TORCH_STATICALLY_KNOWN_TRUE(a.sym_eq(b));
  };
  return serial == other.serial && version == other.version && requires_grad == other.requires_grad &&
         type == other.type && std::ranges::equal(place, other.place, is_same);
}

Tensor Evaluation::operator()(const Input& input, bool copies) const {
  const Tensor x = replacement ? replacement(input) : input.held;
  if (x.scalar_type() == at::kBool) return x;
  const at::ScalarType wide = c10::promoteTypes(x.scalar_type(), type);
  if (wide != x.scalar_type()) return x.to(wide);
  return !copies ? x : !input.is_ordinary ? x.clone() : is_recorded(x) ? copy_without_node(x) : x;
}

bool Provenance::is_intact() const {
  return std::ranges::all_of(links, [](const Link& link) {
    return link.input ? link.input->held._version() == link.input->version
                      : link.earlier->mark->is_untouched() && link.earlier->is_intact();
  });
}

void Provenance::visit(c10::function_ref<void(const Provenance&)> visitor) const {
  visitor(*this);
  for (const Link& link : links) {
    if (link.earlier) link.earlier->visit(visitor);
  }
}

Tensor Provenance::replay(const Evaluation& at) const {
  Stack stack = arguments;
  for (const Link& link : links) {
    if (link.position < stack.size())
      stack[link.position] = link.input ? at.replacement(*link.input) : link.earlier->replay(at);
  }
  op->callBoxed(stack);
  return stack[0].isList() ? stack[0].toListRef()[output].toTensor() : stack[output].toTensor();
}

}  // namespace gradops::ops::stabilize
