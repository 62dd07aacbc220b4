// The ops that only pick, reorder or cast entries. A form passes through them, by moving its argument alike.
#include "ops/formulas/site.h"

namespace gradops::ops::formulas::moves {

using enum Kind;

bool has_entrywise_argument(const Form& form) { return form.kind != kDeterminant && form.kind < kLeftVectors; }

// A total and the vectors of an SVD outlast a move that keeps the order. Their identities check the shapes.
void move_with(Site& site, bool keeps_order, const std::function<Tensor(const Tensor&)>& move) {
  for (const Form& form : forms_of(site.tensor(0))) {
    if (form.kind >= kLeftVectors && keeps_order) site.give(form, {{0, form}});
    if (!has_entrywise_argument(form)) continue;
    Form moved = form;
    if (form.argument) moved.argument = lazily([move](const E& x) { return move(x.tensor()); }, form.argument);
    moved.components = {};
    if (!keeps_order) moved.total = nullptr;
    if (!moved.total) moved.subject = new_subject();
    site.give(std::move(moved), {{0, form}});
  }
}

template <bool kKeepsOrder> void replayed(Site& site) {
  move_with(site, kKeepsOrder, [op = site.op, rest = site.arguments.slice(1).vec()](const Tensor& x) {
    Stack stack{x};
    stack.insert(stack.end(), rest.begin(), rest.end());
    op.callBoxed(stack);
    return stack[0].toTensor();
  });
}

// The argument may have other strides than the tensor.
void reshaped(Site& site) {
  move_with(site, true,
            [shape = site.arguments[1].toSymIntVector()](const Tensor& x) { return x.reshape_symint(shape); });
}

// A formula is computed in the widest of its types.
void copied(Site& site) {
  const IValue type = site.find("dtype"), device = site.find("device"), layout = site.find("layout");
  if ((!type.isNone() && !(at::isFloatingType(type.toScalarType()) && c10::elementSize(type.toScalarType()) > 1)) ||
      (!device.isNone() && device.toDevice() != site.tensor(0).device()) ||
      (!layout.isNone() && layout.toLayout() != at::kStrided))
    return;
  for (const Form& form : forms_of(site.tensor(0))) site.give(form, {{0, form}});
}

}  // namespace gradops::ops::formulas::moves

void gradops::ops::formulas::add_moves(Steps& steps) {
  using namespace moves;
  steps.add({"select.int", "slice.Tensor", "index.Tensor", "index_select", "gather", "take", "masked_select", "permute",
             "transpose.int", "t", "diagonal", "flip", "repeat"},
            replayed<false>);
  steps.add({"unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims", "expand"}, replayed<true>);
  steps.add({"view", "_unsafe_view", "_reshape_alias"}, reshaped);
  steps.add({"clone", "alias", "_to_copy"}, copied);
}
