// The routes of the normalisation layers. torch's own have wrong third derivatives, and wrong second ones in forward
// mode.
#include "ops/patch/routes/fused.h"
#include "ops/rows/normalisation.h"

namespace gradops::ops::patch {
namespace {

using rows::Normalisation;

Tensors normalise(const Request& r, Normalisation layer) {
  if (is_compiled(r) || r.tensor(0).numel() == 0 || !(layer.eps >= 0)) return declined();
  return with_all_derivatives(
      r, {r.tensor(0), tensor_named(r, "weight"), tensor_named(r, "bias")},
      [&](const variable_list& x) { return call_with(r, {{"input", x[0]}, {"weight", x[1]}, {"bias", x[2]}}); },
      {"GradopsNormalisationBackward", [=](const variable_list& x) { return Tensors{layer.result(x)}; },
       [=](const variable_list& x, const variable_list& grads, const BitMask& wanted) {
         return layer.gradients(x, grads[0], wanted);
       }});
}

int64_t normalised_dims(const Request& r) { return std::ssize(r.arguments[1].toListRef()); }

Tensors layer_norm(const Request& r) {
  return normalise(r, Normalisation::of_layer(normalised_dims(r), r.find("eps").toDouble(), /*centres=*/true));
}

Tensors fused_rms_norm(const Request& r) {
  const double eps =
      r.find("eps").toOptional<double>().value_or(r.tensor(0).scalar_type() == at::kDouble ? 0x1p-52 : 0x1p-23);
  return normalise(r, Normalisation::of_layer(normalised_dims(r), eps, /*centres=*/false));
}

// On the CPU torch has no kernel, and computes it op by op.
Tensors rms_norm(const Request& r) {
  const Tensor &x = r.tensor(0), weight = tensor_named(r, "weight");
  if (is_compiled(r) || !x.is_cpu() || !x.is_floating_point() || (weight.defined() && weight.dtype() != x.dtype()) ||
      !(r.find("eps").toOptional<double>().value_or(0) >= 0))
    return declined();
  Stack arguments = r.arguments.vec();
  if (!is_full_precision(x)) arguments[0] = r.private_copy(x);  // torch saves its copy in float32
  return call_public("gradops::rms_norm", std::move(arguments));
}

Tensors group_norm(const Request& r) {
  const Tensor& x = r.tensor(0);
  if (x.dim() < 2 || !r.find("C").isInt() || x.sym_size(0) != r.find("N").toSymInt() ||
      x.sym_size(1) != r.find("C").toInt())
    return declined();
  return normalise(r, Normalisation::of_groups(r.find("group").toInt(), r.find("eps").toDouble()));
}

// torch's instance_norm calls it too. With running statistics the layer is linear, and torch's derivatives are right.
Tensors batch_norm(const Request& r) {
  if (!r.find("training").toBool()) return declined();
  return normalise(r, Normalisation::of_batch(r.arguments.back().toDouble()));
}

}  // namespace

void add_normalisation_routes(Table& table) {
  const auto add = [&](RoutedOp op, const std::vector<std::string>& overloads, Adapter adapter) {
    table.add(std::move(op), overloads, adapter, Changes::kGradients);
    table.mark(&Route::is_layer);
  };
  add({"layer_norm"}, {"native_layer_norm"}, layer_norm);
  add({"group_norm"}, {"native_group_norm"}, group_norm);
  add({"batch_norm", "instance_norm"}, {"native_batch_norm", "cudnn_batch_norm"}, batch_norm);
  add({"rms_norm"}, {"_fused_rms_norm"}, fused_rms_norm);
  table.add_more({"rms_norm"}, rms_norm);
  table.mark(&Route::is_layer);
}

}  // namespace gradops::ops::patch
