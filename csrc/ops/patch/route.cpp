#include "ops/patch/route.h"

#include <torch/csrc/autograd/variable.h>

#include "ops/autograd/modes.h"

namespace gradops::ops::patch {

IValue Request::find(std::string_view name) const {
  const std::optional<int> index = route.aten.schema().argumentIndexWithName(name);
  return index ? arguments[*index] : IValue();
}

Tensor Request::private_copy(const Tensor& x) const {
  if (!is_ordinary || has_tangent(x)) return x.clone();
  if (!is_differentiated) return x;
  const Tensor copy = [&] {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return x.clone();
  }();
  // The gradient of a copy is that of x, so it needs no node of its own.
  if (is_recorded(x)) torch::autograd::impl::set_gradient_edge(copy, torch::autograd::impl::gradient_edge(x));
  return copy;
}

Tensors public_op(const char* name, Stack arguments) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(arguments);
  return tensors_of(arguments);
}

void Table::add(RoutedOp op, const std::vector<std::string>& overloads, Adapter adapter, Changes changes) {
  ops.push_back(std::move(op));
  add_more(overloads, adapter, changes);
}

void Table::add_more(const std::vector<std::string>& overloads, Adapter adapter, Changes changes) {
  const bool is_pointwise = ops.back().is_pointwise;
  for (const std::string& full_name : overloads) {
    const size_t dot = std::min(full_name.find('.'), full_name.size());
    const std::string name = "aten::" + full_name.substr(0, dot),
                      overload = full_name.substr(std::min(dot + 1, full_name.size()));
    for (const bool overwrites : {false, true}) {
      // Few ops have every form, and releases of torch differ in them.
      const auto aten = c10::Dispatcher::singleton().findSchema({overwrites ? name + "_" : name, overload});
      if (aten && (is_pointwise || !overwrites))
        routes.push_back(
            {ops.size() - 1, pointwise::find_rule(ops.back().name), *aten, adapter, changes, is_pointwise, overwrites});
    }
  }
}

const Table& table() {
  static const Table* all = [] {
    auto* table = new Table;
    add_pointwise_routes(*table);
    add_row_routes(*table);
    add_matrix_routes(*table);
    add_spectral_routes(*table);
    add_loss_routes(*table);
    add_attention_routes(*table);
    return table;
  }();
  return *all;
}

std::vector<RoutedOp> routed_ops() { return table().ops; }

}  // namespace gradops::ops::patch
