// The public normalisation layers, with the arguments of torch.nn.functional.
#include <ATen/OpMathType.h>

#include "ops/autograd/function.h"
#include "ops/rows/along.h"
#include "ops/rows/normalisation.h"

namespace gradops::ops::rows::layers {

using E = Expression;

// A call whose arguments have been checked.
struct LayerCall : Call {
  LayerCall(const Op& op, Arguments arguments) : Call(op, arguments), input(operand(0)) {
    TORCH_CHECK_TYPE(input.is_floating_point(), op.title, ": input must have a floating-point type, but has ",
                     input.scalar_type());
  }

  // Undefined if it is not given.
  Tensor optional(const char* name, c10::SymIntArrayRef shape) const {
    const IValue* given = op.find_option(name, arguments);
    if (!given || given->isNone() || !given->toTensor().defined()) return {};
    const Tensor& x = given->toTensor();
    check_storage(op, name, x);
    TORCH_CHECK(x.device() == device && is_dense(x) && x.is_floating_point(), op.title, ": ", name,
                " must be a dense floating-point tensor on ", device);
    TORCH_CHECK_VALUE(x.sym_sizes() == shape, op.title, ": ", name, " must have the shape ", shape,
                      ", but has the shape ", x.sym_sizes());
    return x;
  }

  double eps() const {
    const bool is_double = input.scalar_type() == at::kDouble;
    const double eps = option("eps").toOptional<double>().value_or(is_double ? 0x1p-52 : 0x1p-23);  // as in rms_norm
    TORCH_CHECK_VALUE(eps >= 0, op.title, ": eps must not be negative, but is ", eps);
    return eps;
  }

  c10::SymIntArrayRef channels() const {
    require(input.dim() >= 2, 0, "a batch with channels");
    return input.sym_sizes().slice(1, 1);
  }

  const Tensor input;
};

struct Layer {
  Layer(const LayerCall& call, Normalisation normalisation, c10::SymIntArrayRef shape)
      : normalisation(normalisation),
        operands{call.input, call.optional("weight", shape), call.optional("bias", shape)} {}

  Normalisation normalisation;
  Tensors operands;
  Tensor running_mean, running_var;
  bool uses_running = false;  // in place of the input's own statistics
};

template <bool kCentres> Layer over_last_dims(const LayerCall& call) {
  const std::vector<c10::SymInt> shape = call.option("normalized_shape").toSymIntVector();
  const int64_t count = std::ssize(shape), rank = call.input.dim();
  TORCH_CHECK_VALUE(
      count > 0 && count <= rank && call.input.sym_sizes().slice(rank - count) == c10::SymIntArrayRef(shape),
      call.op.title, ": normalized_shape must be the end of the input's shape ", call.input.sym_sizes(), ", but is ",
      c10::SymIntArrayRef(shape));
  return {call, Normalisation::of_layer(count, call.eps(), kCentres), shape};
}

Layer over_groups(const LayerCall& call) {
  const int64_t groups = call.option("num_groups").toInt();
  TORCH_CHECK_VALUE(groups > 0 && call.channels()[0] % groups == 0, call.op.title, ": num_groups must divide the ",
                    call.channels()[0], " channels, but is ", groups);
  return {call, Normalisation::of_groups(groups, call.eps()), call.channels()};
}

template <bool kIsBatch> Layer over_channels(const LayerCall& call) {
  Layer layer(call, kIsBatch ? Normalisation::of_batch(call.eps()) : Normalisation::of_instances(call.eps()),
              call.channels());
  layer.running_mean = call.optional("running_mean", call.channels());
  layer.running_var = call.optional("running_var", call.channels());
  const char* flag = kIsBatch ? "training" : "use_input_stats";
  layer.uses_running = !call.option(flag).toBool();
  TORCH_CHECK_VALUE(!layer.uses_running || (layer.running_mean.defined() && layer.running_var.defined()), call.op.title,
                    ": needs running_mean and running_var unless ", flag, " is True");
  c10::SymInt length = kIsBatch ? call.input.sym_size(0) : 1;
  for (const c10::SymInt& size : call.input.sym_sizes().slice(2)) length *= size;
  TORCH_CHECK_VALUE(layer.uses_running || !equal(length, 1), call.op.title,
                    ": needs more than one value for each channel, but the input has the shape ",
                    call.input.sym_sizes());
  return layer;
}

// With fixed statistics a layer is elementwise: (x - mean) inverse weight + bias.
struct Fixed {
  explicit Fixed(const Layer& layer)
      : input(layer.operands[0]),
        inverse(E::value("rsqrt", {of_channels(layer.running_var.detach()) + layer.normalisation.eps})),
        factor(layer.operands[1].defined() ? inverse * of_channels(layer.operands[1]) : inverse),
        centred(to_opmath(input) - of_channels(layer.running_mean.detach())) {}

  E of_channels(Tensor x) const {
    while (x.defined() && x.dim() < input.dim() - 1) x = x.unsqueeze(-1);
    return to_opmath(x);
  }

  const Tensor input;
  const E inverse, factor, centred;
};

void update_running(const Layer& layer, double momentum) {
  if ((!layer.running_mean.defined() && !layer.running_var.defined()) || equal(layer.operands[0].sym_numel(), 0))
    return;
  const at::NoGradGuard no_grad;
  const auto [mean, variance] = layer.normalisation.statistics(layer.operands[0]);
  for (const auto& [running, found] : {std::pair{layer.running_mean, mean}, {layer.running_var, variance}}) {
    if (running.defined())
      running.copy_(running.to(found.dtype()).lerp(found.dim() > 1 ? found.mean(0) : found, momentum));
  }
}

struct PublicLayer {
  Stack forward(Stack arguments) const {
    const LayerCall call(op, arguments);
    const Layer layer = prepare(call);
    if (layer.uses_running) {
      const Fixed fixed(layer);
      return {(fixed.centred * fixed.factor + fixed.of_channels(layer.operands[2])).tensor().to(call.type)};
    }
    if (const IValue* momentum = op.find_option("momentum", arguments)) update_running(layer, momentum->toDouble());
    return {layer.normalisation.result(layer.operands)};
  }

  // A gradient for the input, and for the weight and the bias if they are given.
  Stack backward(Stack arguments) const {
    const LayerCall call(within_backward, Arguments(arguments).slice(1));
    const Tensor& grad = arguments[0].toTensor();
    TORCH_CHECK(grad.defined() && is_dense(grad), call.op.title, ": grad must be a dense tensor");
    TORCH_CHECK(grad.device() == call.device, call.op.title, ": input is on the device ", call.device,
                ", but grad is on ", grad.device());
    check_storage(call.op, "grad", grad);
    const FullPrecision guard;
    const Layer layer = prepare(call);
    check_grad(call, grad, call.input.sym_sizes());
    BitMask wanted;
    for (size_t k = 0; k < 3; ++k) {
      if (layer.operands[k].defined()) wanted.set(k);
    }
    const Tensors all = layer.uses_running ? gradients_with_running(layer, to_opmath(grad))
                                           : layer.normalisation.gradients(layer.operands, grad, wanted);
    std::vector<Tensor> results;
    for (size_t k = 0; k < 3; ++k) {
      if (wanted[k]) results.push_back(all[k].to(layer.operands[k].scalar_type()));
    }
    return {results};
  }

  static Tensors gradients_with_running(const Layer& layer, const E& grad) {
    const Fixed fixed(layer);
    const auto summed = [&](const E& x) {
      return x.tensor().sum_to_size_symint(fixed.inverse.tensor().sym_sizes()).flatten();
    };
    return {chain(grad, fixed.factor).tensor(), summed(chain(grad, fixed.centred * fixed.inverse)), summed(grad)};
  }

  Layer (*prepare)(const LayerCall&);
  Op op, within_backward;
};

void define_layer(torch::Library& library, const char* name, const std::string& options,
                  Layer (*prepare)(const LayerCall&), Autocast autocast = Autocast::kNone) {
  const Op op{.name = name,
              .operands = {{"input"}},
              .outputs = {{"result"}},
              .options = options,
              .autocast = autocast,
              .title = c10::str("gradops.", name)};
  PublicLayer& layer = *new PublicLayer{prepare, op};  // it lives as long as the dispatcher
  layer.op.handle = define_composite(library, name + op.signature(), std::bind_front(&PublicLayer::forward, &layer));
  std::string only_read = options;
  for (size_t at; (at = only_read.find("!)")) != only_read.npos;) only_read.erase(at - 2, std::strlen("(a!)"));
  define_composite(library, c10::str(name, "_backward(Tensor grad, Tensor input, ", only_read, ") -> Tensor[]"),
                   std::bind_front(&PublicLayer::backward, &layer));
  layer.within_backward = layer.op;
  layer.within_backward.title += "_backward";
  implement_autocast(library, layer.op);
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const std::string affine = "Tensor? weight=None, Tensor? bias=None, ", rest = "float momentum=0.1, float eps=1e-05";
  define_layer(library, "layer_norm", "SymInt[] normalized_shape, " + affine + "float eps=1e-05", over_last_dims<true>,
               Autocast::kFloat32OnCuda);
  define_layer(library, "rms_norm", "SymInt[] normalized_shape, Tensor? weight=None, float? eps=None",
               over_last_dims<false>);
  define_layer(library, "group_norm", "int num_groups, " + affine + "float eps=1e-05", over_groups,
               Autocast::kFloat32OnCuda);
  define_layer(
      library, "instance_norm",
      "Tensor(a!)? running_mean=None, Tensor(b!)? running_var=None, " + affine + "bool use_input_stats=True, " + rest,
      over_channels<false>);
  define_layer(library, "batch_norm",
               "Tensor(a!)? running_mean, Tensor(b!)? running_var, " + affine + "bool training=False, " + rest,
               over_channels<true>);
}

}  // namespace gradops::ops::rows::layers
