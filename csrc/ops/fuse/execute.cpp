#include "ops/fuse/execute.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/empty_strided.h>

#include "ops/autograd/modes.h"
#include "ops/fuse/pending.h"
#include "ops/fuse/plan.h"
#include "ops/patch/routes/saved.h"
#include "ops/patch/routes/settings.h"
#include "ops/singular/peek.h"
#include "ops/singular/watch.h"

namespace gradops::ops::fuse {
namespace executing {

using patch::alias_of, patch::copy_of, patch::copy_on_write;
using torch::autograd::Edge, torch::autograd::impl::gradient_edge, torch::autograd::impl::set_gradient_edge;

bool has_layout_of(const Tensor& x, const Tensor& promised) {
  for (int64_t d = 0; d < x.dim(); ++d) {
    if (x.sizes()[d] > 1 && x.strides()[d] != promised.strides()[d]) return false;
  }
  return true;
}

// A limit runs the calls after a source again, one by one. A length at 0 needs none.
bool follows_singular_entry(const Tensor& x) {
  const singular::Watch* watch =
      singular::is_watching() && x.requires_grad() ? singular::watch_of(x.grad_fn().get()) : nullptr;
  return watch && watch->is_known && watch->reach > 0 && (!watch->follows_length || watch->follows_direction);
}

constexpr size_t kMostCopiedBytes = 8192;  // they take no longer than the allocation

// Its shape and its history, for a derivative that reads no more.
Tensor stand_in_for(const Tensor& x, const Edge& edge) {
  const Tensor blank =
      Layout{c10::SymDimVector(x.sym_sizes()), c10::SymDimVector(x.dim(), 0)}.allocate(x.scalar_type(), x.device());
  if (edge.is_valid()) set_gradient_edge(blank, edge);
  return blank;
}

class Execution {
 public:
  explicit Execution(Recorder& recorder) : recorder_(recorder), tape_(recorder.tape), promised_(tape_.values.size()) {
    for (size_t k = 0; k < promised_.size(); ++k) {
      Value& value = tape_.values[k];
      if (value.is_input) {
        check_input(value);
        continue;
      }
      if (auto pending = value.pending.lock()) promised_[k] = Tensor(std::move(pending));
      const bool has_relay = value.relay && promised_[k].defined() && promised_[k].grad_fn() == value.relay;
      const bool is_observed =
          value.relay &&
          (std::cmp_greater(value.relay.use_count(), 1 + has_relay + value.readers) || value.relay->has_hooks());
      if (!is_observed) value.relay = nullptr;
      if (has_relay) with_relay_.push_back(k);
      value.is_wanted = is_observed || promised_[k].defined();
      take_over_sum(value);
    }
  }

  void run(std::string_view cause, bool as_written) {
    const std::shared_ptr<const Plan> plan = plan_for(tape_, patch::settings_in_force().is_stable);
    Settlement told{std::string(recorder_.listener ? cause : "")};
    for (size_t k = 0; k < plan->runs.size() && !as_written; ++k) {
      const Run& run = plan->runs[k];
      run.op ? void(as_written = !run_fused(run)) : run_call(run.results[0]);
      if (recorder_.listener && !as_written) told.runs.push_back(describe(run));
    }
    if (as_written) run_all_calls(), told.has_fallen_back = true;
    if (recorder_.listener) (*recorder_.listener)(told);
  }

 private:
  void check_input(Value& value) const {
    TORCH_CHECK(value.tensor.is_inference() || std::cmp_equal(value.tensor._version(), value.version),
                "gradops.fuse: another thread, or code outside torch's dispatcher, wrote to a tensor that an op had "
                "yet to read. Move that code out of the fused function, or give it a clone");
    if (value.tensor.requires_grad() != value.requires_grad ||
        (value.tensor.grad_fn() && value.tensor.grad_fn() != value.edge.function))
      value.tensor = alias_of(value.tensor, value.edge);
  }

  // A multiple of a sum is the sum of the multiples, so -x.mean() needs no node of its own.
  void take_over_sum(Value& value) const {
    Value& total = tape_.values[value.operands[0].value];
    if (!total.sum.summed || total.is_wanted || total.uses > 1 || total.type != value.type ||
        !tape_.scales(value.node, total.node))
      return;
    value.sum = std::exchange(total.sum, {}), value.domain = total.shape = total.domain, value.rank = total.rank;
  }

  // The runs that read the value then take the program's own tensor, if that has kept its history.
  void deliver(int k, Tensor computed) {
    Value& value = tape_.values[k];
    const Tensor& promised = promised_[k];
    const at::AutoGradMode grad_mode(true);
    if (computed.scalar_type() != value.type) computed = computed.to(value.type);  // the default type may have changed
    TORCH_INTERNAL_ASSERT(!promised.defined() || computed.sizes() == promised.sizes());
    if (promised.defined() && !has_layout_of(computed, promised)) {
      const Tensor copy = at::empty_strided(promised.sizes(), promised.strides(), computed.options());
      computed = with_history_of(computed, copy.copy_(alias_of(computed, {})));
    }
    if (value.relay) {
      value.relay->connect(gradient_edge(computed));
      computed = alias_of(computed, {value.relay, 0});
      if (singular::is_watching()) singular::watch_call(computed, nullptr, {});
    }
    if (promised.defined()) static_cast<PendingTensor*>(promised.unsafeGetTensorImpl())->fill(computed);
    const bool has_relay = std::ranges::binary_search(with_relay_, k);
    if (has_relay) set_gradient_edge(promised, gradient_edge(computed));
    const bool is_same = has_relay || (promised.defined() && !value.requires_grad && !promised.requires_grad());
    value.tensor = is_same && !has_tangent(promised) ? promised : std::move(computed);
  }

  void run_call(int k) {
    const Value& value = tape_.values[k];
    Stack stack(value.arguments.begin(), value.arguments.end());
    for (const auto& [position, operand] : value.operands) stack[position] = tape_.values[operand].tensor;
    for (size_t position = 0; !value.graph && position < stack.size(); ++position) {
      if (stack[position].isScalar() &&
          value.op->schema().arguments()[position].type()->kind() == c10::TypeKind::TensorType)
        stack[position] = at::native::wrapped_scalar_tensor(stack[position].toScalar());
    }
    const at::AutoGradMode grad_mode(value.requires_grad);
    deliver(k, value.graph ? (*value.graph)(std::move(stack))[0]
                           : (value.op->callBoxed(stack), std::move(stack[0]).toTensor()));
  }

  // The patch sees a whole formula only if no part of it comes from a graph.
  void run_all_calls() {
    for (const int k : unseen_) tape_.values[k].tensor.reset();
    std::vector<bool> is_needed(tape_.values.size());
    for (size_t k = is_needed.size(); k-- > 0;) {
      const Value& value = tape_.values[k];
      is_needed[k] = (is_needed[k] || value.is_wanted) && !value.tensor.defined();
      for (const auto& [position, operand] : value.operands) is_needed[operand] = is_needed[operand] || is_needed[k];
    }
    std::vector<int> last_reader(is_needed.size());
    for (size_t k = 0; k < is_needed.size(); ++k) {
      for (const auto& [position, operand] : tape_.values[k].operands)
        last_reader[operand] = is_needed[k] ? k : last_reader[operand];
    }
    for (size_t k = 0; k < is_needed.size(); ++k) {
      if (!is_needed[k]) continue;
      run_call(k);
      for (const auto& [position, operand] : tape_.values[k].operands) {
        if (std::cmp_equal(last_reader[operand], k)) tape_.values[operand].tensor.reset();
      }
    }
  }

  // False if the calls have to run one by one.
  bool run_fused(const Run& run) {
    c10::SmallVector<IValue, 8> arguments;
    for (const Run::Input& input : run.inputs) {
      input.source < 0 ? arguments.emplace_back(tape_.numbers[-1 - input.source])
                       : arguments.emplace_back(tape_.values[input.source].tensor);
      if (input.is_connected && follows_singular_entry(arguments.back().toTensor())) return false;
    }
    Tensors outputs = (run.checked ? run.checked : run.op)->run_directly(arguments, nullptr);
    if (run.checked && singular::has_entry(outputs.pop_back_val(), singular::kNotZero).value()) return false;
    for (size_t k = 0; k < outputs.size(); ++k) {  // a stable form may drop an operand that was broadcast
      if (!outputs[k].sizes().equals(tape_.shapes[tape_.values[run.results[k]].shape].sizes)) return false;
    }
    const at::AutoGradMode grad_mode(true);
    if (std::ranges::any_of(run.inputs, &Run::Input::is_connected)) add_node(run, arguments, outputs);
    for (size_t k = 0; k < outputs.size(); ++k) {
      deliver(run.results[k], std::move(outputs[k]));
      if (!tape_.values[run.results[k]].is_wanted) unseen_.push_back(run.results[k]);
    }
    return true;
  }

  void add_node(const Run& run, c10::SmallVector<IValue, 8>& arguments, const Tensors& outputs) {
    const int64_t entries = c10::multiply_integers(tape_.shapes[tape_.values[run.results[0]].domain].sizes);
    BitMask exposed;
    for (size_t k = 0; k < arguments.size(); ++k) {
      if (!arguments[k].isTensor()) continue;
      const Tensor& x = arguments[k].toTensor();
      const Run::Input& input = run.inputs[k];
      const Edge edge = input.is_connected ? gradient_edge(x) : Edge();
      // A copy survives even a write that nothing counts, as through `.data` or to running statistics. Memory that
      // cannot be resized is that of a NumPy array or of another process, whose writes no op shows.
      const bool is_copied = x.nbytes() <= kMostCopiedBytes || x.numel() <= entries / 16 || !x.storage().resizable();
      if (input.is_read && !input.is_saved_in_torch && !is_copied) exposed.set(k);
      arguments[k] = !input.is_read            ? stand_in_for(x, edge)
                     : input.is_saved_in_torch ? alias_of(x, edge)
                     : is_copied               ? copy_of(x, edge)
                                               : copy_on_write(x, edge);
    }
    const NodePointer<OpNode> node = make_node<OpNode>(*run.op, arguments);
    node->is_regular = !tape_.values[run.results[0]].is_blind;
    for (size_t k = 0; k < outputs.size(); ++k) {
      if (tape_.values[run.results[k]].requires_grad) {
        set_gradient_edge(outputs[k], {node, node->add_input_metadata(outputs[k])});
      } else {
        node->add_input_metadata(torch::autograd::Node::undefined_input());
      }
    }
    node->save(run.op->derivative, arguments, c10::SmallVector<IValue, 2>(outputs.begin(), outputs.end()));
    node->stand_for_several_ops(arguments, exposed,
                                std::ranges::any_of(run.inputs, [](auto& x) { return x.is_read && x.source >= 0; }));
  }

  Settlement::Run describe(const Run& run) const {
    Settlement::Run told{.reason = run.reason_to_keep ? run.reason_to_keep : ""};
    if (!run.op) return told.op = tape_.values[run.results[0]].op->operator_name().name, told;
    told.graph = run.op->identity();
    const auto describe_value = [&](int k) {
      const Value& value = tape_.values[k];
      const c10::DimVector& sizes = tape_.shapes[value.shape].sizes;
      return Settlement::Operand{
          {sizes.begin(), sizes.end()}, c10::getDtypeNames(value.type).first.data(), value.requires_grad};
    };
    for (const Run::Input& input : run.inputs) {
      told.inputs.push_back(input.source < 0 ? Settlement::Operand{.number = tape_.numbers[-1 - input.source]}
                                             : describe_value(input.source));
      told.inputs.back().is_differentiated = input.is_connected;
    }
    for (const int result : run.results) told.outputs.push_back(describe_value(result));
    return told;
  }

  Recorder& recorder_;
  Tape& tape_;
  c10::SmallVector<Tensor, 32> promised_;  // the pending tensor of each value, if that is alive
  c10::SmallVector<int, 8> with_relay_;    // those values whose pending tensors still have it as their history
  c10::SmallVector<int, 8> unseen_;        // results of graphs that only other runs read
};

}  // namespace executing

void execute(Recorder& recorder, std::string_view cause, bool as_written) {
  executing::Execution(recorder).run(cause, as_written);
}

}  // namespace gradops::ops::fuse
