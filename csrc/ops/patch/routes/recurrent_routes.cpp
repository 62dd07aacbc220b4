// The routes of nn.LSTM, nn.GRU and nn.RNN. torch has no batching rule for them, and its fused kernels lack forward
// mode, and on cuDNN the second derivative.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/stack.h>

#include "ops/autograd/modes.h"
#include "ops/patch/routes/fused.h"

namespace gradops::ops::patch {
namespace recurrent {

enum class Cell { kLstm, kGru, kTanh, kRelu };

// Its inputs are the sequence, the first states, and the parameters. No op in it writes in place.
class Network {
 public:
  Network(const Request& r, Cell cell)
      : cell_(cell),
        layers_(r.find("num_layers").toInt()),
        directions_(1 + r.find("bidirectional").toBool()),
        has_biases_(r.find("has_biases").toBool()),
        is_batch_first_(r.find("batch_first") == true),
        dropout_(r.find("train").toBool() && layers_ > 1 ? r.find("dropout").toDouble() : 0) {
    if (const Tensor sizes = tensor_named(r, "batch_sizes"); sizes.defined()) {
      for (const Tensor& size : sizes.unbind()) batch_sizes_.push_back(size.item<int64_t>());
    }
  }

  size_t states() const { return cell_ == Cell::kLstm ? 2 : 1; }
  bool is_random() const { return dropout_ != 0; }

  Tensors operator()(const variable_list& inputs) const {
    const c10::ArrayRef<Tensor> parameters = c10::ArrayRef(inputs).slice(1 + states());
    const size_t each = parameters.size() / (layers_ * directions_);
    Tensor x = is_batch_first_ ? inputs[0].transpose(0, 1) : inputs[0];
    std::vector<variable_list> last(states());
    for (int64_t layer = 0; layer < layers_; ++layer) {
      if (layer > 0 && is_random()) x = at::dropout(x, dropout_, /*train=*/true);
      variable_list sides;
      for (int64_t side = 0, k = layer * directions_; side < directions_; ++side, ++k) {
        Tensors state;
        for (size_t n = 0; n < states(); ++n) state.push_back(inputs[1 + n][k]);
        sides.push_back(run(x, state, parameters.slice(k * each, each), /*is_reversed=*/side == 1));
        for (size_t n = 0; n < states(); ++n) last[n].push_back(state[n]);
      }
      x = sides.size() > 1 ? at::cat(sides, -1) : sides[0];
    }
    Tensors outputs{is_batch_first_ ? x.transpose(0, 1) : x};
    for (const variable_list& of_layers : last) outputs.push_back(at::stack(of_layers));
    return outputs;
  }

 private:
  // One layer in one direction. A step of a packed sequence has only the leading rows of the batch.
  Tensor run(const Tensor& x, Tensors& state, c10::ArrayRef<Tensor> parameters, bool is_reversed) const {
    const Tensor all = at::linear(x, parameters[0], has_biases_ ? parameters[2] : Tensor());
    variable_list steps = batch_sizes_.empty() ? all.unbind() : all.split_with_sizes(batch_sizes_);
    for (size_t k = 0; k < steps.size(); ++k) {
      Tensor& step = steps[is_reversed ? steps.size() - 1 - k : k];
      const int64_t rows = step.size(0);
      const bool is_whole = rows == state[0].size(0);
      Tensors own;
      for (const Tensor& y : state) own.push_back(is_whole ? y : y.slice(0, 0, rows));
      own = next(step, own, parameters);
      for (size_t n = 0; n < own.size(); ++n) state[n] = is_whole ? own[n] : at::cat({own[n], state[n].slice(0, rows)});
      step = own[0];
    }
    return batch_sizes_.empty() ? at::stack(steps) : at::cat(steps);
  }

  Tensors next(const Tensor& of_input, const Tensors& state, c10::ArrayRef<Tensor> parameters) const {
    const Tensor of_state = at::linear(state[0], parameters[1], has_biases_ ? parameters[3] : Tensor());
    if (cell_ == Cell::kTanh || cell_ == Cell::kRelu)
      return {cell_ == Cell::kTanh ? (of_input + of_state).tanh() : (of_input + of_state).relu()};
    if (cell_ == Cell::kGru) {
      const variable_list a = of_input.chunk(3, -1), b = of_state.chunk(3, -1);
      const Tensor fresh = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh();
      return {fresh + (a[1] + b[1]).sigmoid() * (state[0] - fresh)};
    }
    const variable_list gates = (of_input + of_state).chunk(4, -1);
    const Tensor memory = gates[1].sigmoid() * state[1] + gates[0].sigmoid() * gates[2].tanh();
    const Tensor hidden = gates[3].sigmoid() * memory.tanh();
    const bool projects = parameters.size() % 2 == 1;
    return {projects ? at::linear(hidden, parameters.back()) : hidden, memory};
  }

  Cell cell_;
  int64_t layers_, directions_;
  bool has_biases_, is_batch_first_;
  double dropout_;
  std::vector<int64_t> batch_sizes_;
};

template <Cell kCell> Tensors route(const Request& r) {
  if (is_compiled(r) || r.tensor(0).numel() == 0) return declined();
  const Network network(r, kCell);
  const size_t first = *r.route.aten.schema().argumentIndexWithName("hx"), states = network.states();
  variable_list inputs{r.tensor(0)};
  for (const IValue& given : r.arguments.slice(first, 2)) {
    for (const IValue& x : given.isList() ? given.toListRef() : Arguments(given)) inputs.push_back(x.toTensor());
  }
  if (is_any_batched(inputs)) return network(inputs);
  // On the CPU torch computes the other cells op by op.
  if (r.tensor(0).is_cpu() && kCell != Cell::kLstm && !r.settings.is_named) return declined();
  if (network.is_random()) return declined();  // the formula could not draw the same mask again
  const auto stock = [&](const variable_list& x) {
    Stack stack = r.arguments.vec();
    const c10::ArrayRef<Tensor> all(x);
    stack[0] = x[0], stack[first] = states > 1 ? IValue(all.slice(1, states)) : IValue(x[1]),
    stack[first + 1] = all.slice(1 + states);
    r.route.aten.callBoxed(stack);
    return tensors_of(stack);
  };
  return with_all_derivatives(r, std::move(inputs), stock, {"GradopsRecurrentBackward", network, nullptr, 1 + states});
}

}  // namespace recurrent

void add_recurrent_routes(Table& table) {
  using recurrent::Cell, recurrent::route;
  const auto add = [&](const std::string& name, Adapter adapter) {
    table.add({name}, {name + ".input", name + ".data"}, adapter, Changes::kGradients);
    table.mark(&Route::is_layer), table.mark(&Route::lacks_batching_rule);
  };
  add("lstm", route<Cell::kLstm>);
  add("gru", route<Cell::kGru>);
  add("rnn_tanh", route<Cell::kTanh>);
  add("rnn_relu", route<Cell::kRelu>);
}

}  // namespace gradops::ops::patch
