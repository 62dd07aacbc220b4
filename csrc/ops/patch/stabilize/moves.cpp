// Ops that only select, reorder or cast entries. A form passes through by applying the same op to its argument.
#include "ops/patch/stabilize/site.h"

namespace gradops::ops::stabilize::moves {

using enum Kind;

bool has_entrywise_argument(const Form& form) { return form.kind != kDeterminant && form.kind < kLeftVectors; }

using Move = std::function<Tensor(const Tensor&)>;

Form moved(Form form, const Move& move, bool keeps_total) {
  if (form.argument) form.argument = lazily([move](const E& x) { return move(x.tensor()); }, form.argument);
  form.components = {};
  if (!keeps_total) form.total = nullptr;
  if (!form.total) form.identity = new_identity();
  return form;
}

// A total and an SVD's vectors survive a move that keeps the element order. The rewrites that use them check shapes.
void move_with(Site& site, bool keeps_order, const Move& move, size_t output = 0) {
  for (const Form& form : forms_of(site.tensor(0))) {
    if (form.kind >= kLeftVectors && keeps_order) site.give(form, {{0, form}});
    if (has_entrywise_argument(form)) site.give(moved(form, move, keeps_order), {{0, form}}, output);
  }
}

// The same call on another tensor.
auto again(const Site& site) {
  return [op = site.op, rest = site.arguments.slice(1).vec()](const Tensor& x) {
    Stack stack{x};
    stack.insert(stack.end(), rest.begin(), rest.end());
    op.callBoxed(stack);
    return stack[0];
  };
}

Move as_move(const Site& site) {
  return [call = again(site)](const Tensor& x) { return call(x).toTensor(); };
}

template <bool kKeepsOrder> void replayed(Site& site) { move_with(site, kKeepsOrder, as_move(site)); }

// A total survives an expand to the shape that it was reduced from.
void expanded(Site& site) {
  const std::vector<c10::SymInt> shape = site.arguments[1].toSymIntVector();
  for (const Form& form : forms_of(site.tensor(0))) {
    if (form.kind >= kLeftVectors) site.give(form, {{0, form}});
    if (!has_entrywise_argument(form)) continue;
    const bool is_spread = is_aligned(form, site.tensor(0)) && std::ranges::equal(shape, form.total->whole, equal);
    Form result = moved(form, as_move(site), is_spread);
    if (is_spread)
      result.total = std::make_shared<Total>(Total{form.total->share, form.total->whole, form.total->whole});
    site.give(std::move(result), {{0, form}});
  }
}

// For split and unbind. Each output's form repeats the whole call, so give up if there are many.
void parted(Site& site) {
  const size_t count = again(site)(site.tensor(0).detach()).toListRef().size();
  for (size_t k = 0; k < count && count <= 8; ++k)
    move_with(site, false, [call = again(site), k](const Tensor& x) { return call(x).toListRef()[k].toTensor(); }, k);
}

// Replays a view as reshape, since the argument may have other strides than the tensor.
void reshaped(Site& site) {
  move_with(site, true,
            [shape = site.arguments[1].toSymIntVector()](const Tensor& x) { return x.reshape_symint(shape); });
}

// Forms pass through a float cast unchanged, since a formula is computed in the widest of its types.
void copied(Site& site) {
  const IValue type = site.find("dtype"), device = site.find("device"), layout = site.find("layout");
  if ((!type.isNone() && !(at::isFloatingType(type.toScalarType()) && c10::elementSize(type.toScalarType()) > 1)) ||
      (!device.isNone() && device.toDevice() != site.tensor(0).device()) ||
      (!layout.isNone() && layout.toLayout() != at::kStrided))
    return;
  for (const Form& form : forms_of(site.tensor(0))) {
    if (form.kind < kLeftVectors || type.isNone()) site.give(form, {{0, form}});
  }
}

}  // namespace gradops::ops::stabilize::moves

void gradops::ops::stabilize::add_moves(Steps& steps) {
  using namespace moves;
  steps.add({"select.int", "slice.Tensor", "index.Tensor", "index_select", "gather", "take", "masked_select", "permute",
             "transpose.int", "t", "diagonal", "diagonal_copy", "flip", "repeat"},
            replayed<false>);
  steps.add({"unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims"}, replayed<true>);
  steps.add({"expand"}, expanded);
  steps.add({"unbind.int", "split.Tensor", "split_with_sizes"}, parted);
  steps.add({"view", "_unsafe_view", "_reshape_alias"}, reshaped);
  steps.add({"clone", "alias", "_to_copy"}, copied);
}
