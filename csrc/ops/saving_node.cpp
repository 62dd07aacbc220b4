#include "ops/saving_node.h"

#include <torch/csrc/dynamo/compiled_autograd.h>

namespace gradops::ops {

namespace compiler = torch::dynamo::autograd;

void SavingNode::keep(int slot, const Tensor& tensor, bool is_output) {
  saved_.emplace_back(slot, torch::autograd::SavedVariable(tensor, is_output));
}

void SavingNode::release_variables() {
  const std::lock_guard lock(mutex_);
  for (auto& [slot, saved] : saved_) saved.reset_data();
}

int SavingNode::wanted() const {
  int bits = 0;
  for (size_t k = 0; k < num_outputs(); ++k) bits |= task_should_compute_output(k) << k;
  return bits;
}

Context SavingNode::unpack() {
  const std::lock_guard lock(mutex_);
  Context context{{}, wanted()};
  for (const auto& [slot, saved] : saved_) context.saved[slot] = saved.unpack(getptr());
  return context;
}

void SavingNode::compiled_args(compiler::CompiledNodeArgs& key) const {
  key.collect(wanted());
  for (const IValue& constant : constants()) {
    key.collect(constant.tagKind());
    if (constant.isScalar()) {
      key.collect(constant.toScalar());  // by its bits: a hash would confuse 0 with -0
    } else {
      key.collect(constant, /*nested=*/true);
    }
  }
  for (const auto& [slot, saved] : saved_) {
    key.collect(slot);
    key.collect(saved, /*is_output=*/true);  // as unpack() does
  }
}

// Puts one call into the graph, whose arguments are the proxies that stand in for the saved tensors.
variable_list SavingNode::apply_with_saved(const variable_list& grads, compiler::SwapSavedVariables& proxies) {
  for (auto& [slot, saved] : saved_) proxies.before(saved);
  const Context context = unpack();
  for (auto& [slot, saved] : saved_) proxies.after(saved);

  const auto call = [backward = function(), wanted = context.wanted, count = num_outputs()](const variable_list& given,
                                                                                            const Stack& saved) {
    Context replayed{{}, wanted};
    for (int slot = 0; slot < Context::kSlots; ++slot) replayed.saved[slot] = saved[slot].toTensor();
    return any_defined(given) ? backward(given, replayed) : variable_list(count);
  };
  const auto& python = compiler::getPyCompilerInterface();
  const std::vector<at::TypePtr> schema(Context::kSlots, at::TensorType::get());
  const std::string bound = python->bind_function(proxies.get_py_compiler(), name(), call, schema,
                                                  /*is_custom_function=*/true, /*is_traceable=*/true);
  const auto edges = compiler::get_input_metadata(next_edges());
  return python->call_function(proxies.get_py_compiler(), "apply_functional", bound, grads,
                               Stack(std::begin(context.saved), std::end(context.saved)),
                               compiler::IValuePacker<std::remove_const_t<decltype(edges)>>::pack(edges));
}

}  // namespace gradops::ops
