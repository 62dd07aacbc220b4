// The routes of the elementwise ops. docs/patch.md says why some calls stay with torch.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_standard_gamma.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/csrc/autograd/variable.h>

#include "ops/autograd/modes.h"
#include "ops/core/types.h"
#include "ops/patch/routes/coverage.h"
#include "ops/patch/routes/route.h"
#include "ops/pointwise/overwrite.h"
#include "ops/pointwise/parameters.h"
#include "ops/pointwise/spellings.h"

namespace gradops::ops::patch {
namespace {

using pointwise::find_rule, pointwise::Rule, pointwise::RuleOp;

GRADOPS_RARE Tensors overwrite(const Request& request, const RuleOp& op, Stack arguments) {
  const Tensor x = request.tensor(0);
  if (op.scalars == pointwise::kScalarX || why_result_cannot_fit(op, arguments)) return declined();
  const bool needs_grad = operands_with_grad(op, arguments) != 0;
  if (needs_grad && pointwise::why_history_is_fixed(x)) return declined();
  const auto write = [&] {
    const at::AutoDispatchBelowADInplaceOrView guard;
    overwrite_memory(op, arguments);
    torch::autograd::impl::bump_version(x);
  };
  if (request.is_ordinary && !must_copy(op, arguments)) {
    needs_grad ? record_overwrite(op, op.derivative_for(x), arguments, write) : write();
  } else if (request.is_differentiated) {
    overwrite_by_copy(op, arguments);
  } else {
    return declined();
  }
  return {x};
}

// Runs a rule on its operands and parameters, in place if the request is.
GRADOPS_HOT Tensors apply(const Request& request, const Rule& rule, Stack arguments) {
  if (request.only_asks) return *request.only_asks = {&rule, std::move(arguments)}, Tensors(1);
  pointwise::ScalarOverload scalars = pointwise::kTensors;
  for (int k = 0; k < 2 && rule.info.operand_count() == 2; ++k) {
    if (is_wrapped_number(arguments[k])) arguments[k] = unwrap_number(arguments[k].toTensor());
    if (!arguments[k].isTensor()) scalars = k == 0 ? pointwise::kScalarX : pointwise::kScalarY;
  }
  const RuleOp& op = pointwise::rule_op(rule, rules::kForward, scalars);
  if (!op.options.empty() && !takes_parameters(op, arguments)) return declined();
  return request.route.overwrites ? overwrite(request, op, std::move(arguments)) : op.call(std::move(arguments));
}

Tensors apply(const Request& request, const char* rule, Stack arguments) {
  return apply(request, *find_rule(rule), std::move(arguments));
}

const Rule& namesake(const Request& request) { return *request.route.namesake; }

// A number that is known now, or none.
std::optional<double> number_in(const IValue& x) {
  if (is_wrapped_number(x)) return unwrap_number(x.toTensor()).toDouble();
  return x.isDouble() || x.isInt() || x.isBool() ? std::optional(x.toScalar().toDouble()) : std::nullopt;
}

Tensors as_given(const Request& r) { return apply(r, namesake(r), r.arguments.vec()); }

// torch saves no input for these. In place, the op itself copies what it reads.
Tensors on_private_copy(const Request& r) {
  const RuleOp& op = pointwise::rule_op(namesake(r));
  const bool saves_input = op.derivative_for(r.tensor(0)).saved_for(1)[0];
  return apply(r, op.rule, {saves_input && !r.route.overwrites ? r.private_copy(r.tensor(0)) : r.tensor(0)});
}

// torch takes these slopes from the rounded output. rules/from_output.h says why the patch does so too.
Tensors from_output(const Request& r) {
  if (r.settings.is_exact) return on_private_copy(r);
  return apply(r, *namesake(r).from_output, r.arguments.vec());
}

// With an ordinary number, the zero rule has nothing to do. A symbolic one is taken for ordinary.
bool only_scales(const Request& r) {
  const std::optional<double> number = number_in(r.arguments[1]);
  return !r.settings.is_named && (number ? std::isnormal(*number) : !r.arguments[1].isTensor());
}

// Scaling is bit-identical to torch's, and faster on the CPU, where torch turns the number into a tensor in each pass.
Tensors multiply(const Request& r) {
  const bool is_faster = r.is_ordinary && !r.route.overwrites && r.tensor(0).is_cpu() && is_full_precision(r.tensor(0));
  return only_scales(r) && !is_faster ? declined() : as_given(r);
}

// On a GPU, torch multiplies by the reciprocal of a CPU scalar. A call that needs no gradient gets those bits.
Tensors divide(const Request& r) {
  if (r.arguments.size() > 2 && !r.arguments[2].isNone()) return declined();  // the rounding mode
  const IValue& y = r.arguments[1];
  const std::optional<double> number = number_in(y);
  const bool is_exact = number && (*number == 0 || !std::isfinite(*number));
  if (r.tensor(0).is_cuda() && (!y.isTensor() || y.toTensor().is_cpu()) && !is_exact) return declined();
  if (only_scales(r) && !(number && std::isnormal(static_cast<float>(*number)))) return declined();
  return multiply({r.route, r.settings, r.arguments.slice(0, 2), r.is_differentiated, r.is_ordinary});
}

Tensors subtract_from(const Request& r) { return apply(r, "sub", {r.arguments[1], r.arguments[0], r.arguments[2]}); }

// torch fills or copies for the exponents 0 and 1, and its squares and reciprocals have our values. Its power of
// a number is contiguous.
Tensors power(const Request& r) {
  if (!r.arguments[0].isTensor()) return number_in(r.arguments[0]) ? Tensors{as_given(r)[0].contiguous()} : declined();
  if (r.arguments[1].isTensor()) return as_given(r);
  const std::optional<double> y = number_in(r.arguments[1]);
  const bool has_same_values = y == 2 || y == -1;
  return !y || y == 0 || y == 1 || (has_same_values && !r.is_differentiated) ? declined() : as_given(r);
}

Tensors absolute(const Request& r) {
  return r.tensor(0).is_complex() ? as_given(r) : apply(r, "_abs_flat_at_nan", r.arguments.vec());
}

// torch's is contiguous.
Tensors angle(const Request& r) { return r.tensor(0).is_complex() ? Tensors{as_given(r)[0].contiguous()} : declined(); }

IValue copy_unless_number(const Request& r, size_t k) {
  const bool is_own =
      r.arguments[k].isTensor() && !is_wrapped_number(r.arguments[k]) && !(k == 0 && r.route.overwrites);
  return is_own ? IValue(r.private_copy(r.tensor(k))) : r.arguments[k];
}

// torch saves x and the result.
Tensors copysign(const Request& r) {
  return apply(r, "_copysign_flat_at_zero", {r.arguments[0], copy_unless_number(r, 1)});
}

// torch saves the result, and only the operands that require grad.
Tensors hypot(const Request& r) {
  const auto operand = [&](size_t k) {
    return r.tensor(k).requires_grad() ? r.arguments[k] : copy_unless_number(r, k);
  };
  return apply(r, "hypot", {operand(0), operand(1)});
}

// With two float types or an integer x, torch promotes in two steps, which may end in another type. Where x is
// broadcast, it orders the result in a way of its own.
Tensors ldexp(const Request& r) {
  const Tensor &x = r.tensor(0), &y = r.tensor(1);
  if (!x.is_floating_point() || (y.is_floating_point() && y.dtype() != x.dtype())) return declined();
  if (x.sym_sizes() != y.sym_sizes() && !(x.is_contiguous_or_false() && y.is_contiguous_or_false())) return declined();
  // For the gradient of y the op would save two copies, and torch its result. The type decides, and not grad mode.
  if (y.is_floating_point() && !r.settings.is_named) return declined();
  return apply(r, "ldexp", {y.requires_grad() ? copy_unless_number(r, 0) : x, copy_unless_number(r, 1)});
}

// torch rounds a bound to the type of x, so an x that was clipped before still gets its gradient.
Tensors clip(const Request& r) {
  const auto bound = [&](const char* name) -> IValue {
    const std::optional<double> number = number_in(r.find(name));
    if (!number || r.tensor(0).element_size() > 2) return r.find(name);
    return r.tensor(0).scalar_type() == at::kHalf ? double{at::Half(*number)} : double{at::BFloat16(*number)};
  };
  return apply(r, kClampIsFlatAtBounds ? "_clip_flat_at_bounds" : "clip", {r.arguments[0], bound("min"), bound("max")});
}

Tensors clip_between_tensors(const Request& r) {
  auto [rule, operands] = pointwise::clip_between_tensors("clamp", r.arguments[0], r.find("min"), r.find("max"));
  if (kClampIsFlatAtBounds)
    return operands.size() > 2 ? declined()
                               : apply(r, r.find("min").isNone() ? "_minimum" : "_maximum", std::move(operands));
  return apply(r, *rule, std::move(operands));
}

// In place, torch's rectifiers need no copy of their input.
Tensors rectifier(const Request& r) {
  const bool is_known = r.arguments.size() == 1 || number_in(r.arguments[1]);
  return r.route.overwrites || !is_known ? declined() : as_given(r);
}

Tensors prelu(const Request& r) { return r.tensor(0).dtype() == r.tensor(1).dtype() ? as_given(r) : declined(); }

// From the default up, a threshold only guards against overflow. A lower one is a part of the model.
Tensors softplus(const Request& r) {
  const std::optional<double> beta = number_in(r.arguments[1]);
  return beta && number_in(r.arguments[2]) >= 20 ? apply(r, "softplus", {r.arguments[0], *beta}) : declined();
}

Tensors logit(const Request& r) {
  const std::optional<double> eps = number_in(r.arguments[1]);
  return eps && *eps >= 0 ? declined() : apply(r, "logit", {r.arguments[0]});
}

// The second output is a buffer for torch's backward formula.
Tensors log_sigmoid(const Request& r) {
  const Tensor y = as_given(r)[0];
  return {y.is_cpu() ? y.contiguous() : y, y.new_empty({0})};
}

Tensors polygamma(const Request& r) { return apply(r, "_polygamma", {r.find("self"), r.find("n")}); }

// A mean or a sum would need the losses as a tensor, which torch never forms for its gradient.
Tensors smooth_l1_loss(const Request& r) {
  const int64_t reduction = r.arguments[2].toInt();
  const double beta = r.arguments[3].toDouble();
  if (!(beta > 0 && std::isfinite(beta)) || (reduction != at::Reduction::None && !r.settings.is_named))
    return declined();
  const Tensor losses = apply(r, "_smooth_l1_loss", {r.arguments[0], r.arguments[1], 1 / std::sqrt(beta)})[0];
  return {reduction == at::Reduction::Mean ? losses.mean() : reduction == at::Reduction::Sum ? losses.sum() : losses};
}

// torch's draw, with gradops' slope. The samplers of torch.distributions are replaced in Python.
Tensors standard_gamma(const Request& r) {
  const Tensor draw = at::_standard_gamma(r.tensor(0).detach(), r.arguments[1].toOptional<at::Generator>());
  return apply(r, "_gamma_path", {r.arguments[0], draw});
}

// These gain only speed. A compiler fuses torch's ops as well.
bool gains_by_choice(const Request& r, const Tensor& x, const Tensor& y) {
  return x.dtype() == y.dtype() && x.is_floating_point() && (r.settings.is_named || (r.is_ordinary && !x.is_meta()));
}

template <bool kIsMaximum> Tensors extremum(const Request& r) {
  return gains_by_choice(r, r.tensor(0), r.tensor(1))
             ? apply(r, kIsMaximum ? "_maximum" : "_minimum", r.arguments.vec())
             : declined();
}

Tensors where(const Request& r) {
  const bool takes = r.tensor(0).scalar_type() == at::kBool && gains_by_choice(r, r.tensor(1), r.tensor(2));
  return takes ? apply(r, "_select", r.arguments.vec()) : declined();
}

// torch's is contiguous.
Tensors masked_fill(const Request& r) {
  const Tensor &x = r.tensor(0), &mask = r.tensor(1);
  if (mask.scalar_type() != at::kBool || mask.device() != x.device() || !number_in(r.arguments[2]) ||
      !gains_by_choice(r, x, x))
    return declined();
  const Tensor value = at::scalar_tensor(r.arguments[2].toScalar(), at::TensorOptions(x.dtype()));
  return {apply(r, "_select", {mask, value, x})[0].contiguous()};
}

bool has_aten_op(const std::string& name) {
  return c10::Dispatcher::singleton().findSchema({"aten::" + name, ""}).has_value();
}

}  // namespace

// A run of 16 floats or 4 doubles is fast in torch. Under 8,192 entries in all, our call costs more than it saves.
bool is_broadcast_in_short_runs(const Tensor& x, const Tensor& y) {
  const auto is_usual = [&](const Tensor& z) {
    return z.defined() && z.is_cpu() && !is_wrapped(z) && is_dense(z) && z.dtype() == x.dtype() && z.is_contiguous();
  };
  if (!is_usual(x) || !is_usual(y) || !is_full_precision(x) || x.numel() * y.numel() < 8192) return false;
  int64_t count = 1, run = 1;
  std::optional<int> pattern;  // which operand is repeated along the innermost run
  bool has_ended = false;
  for (int64_t d = -1; d >= -std::max(x.dim(), y.dim()); --d) {
    const int64_t of_x = -d <= x.dim() ? x.size(d) : 1, of_y = -d <= y.dim() ? y.size(d) : 1;
    if (of_x == 1 && of_y == 1) continue;
    const int own = (of_x == 1) - (of_y == 1);
    has_ended |= pattern.value_or(own) != own, pattern = own;
    count *= std::max(of_x, of_y), run = has_ended ? run : count;
  }
  return run <= (x.scalar_type() == at::kFloat ? 12 : 3) && count >= 8192;
}

RuleCall rule_call_of(const Route& route, Arguments arguments, bool is_exact) {
  static const Settings *exact = new Settings("exact"), *usual = new Settings("");
  RuleCall call;
  route.adapter({.route = route,
                 .settings = *(is_exact ? exact : usual),
                 .arguments = arguments,
                 .is_differentiated = false,
                 .is_ordinary = true,
                 .only_asks = &call});
  return call;
}

void add_pointwise_routes(Table& table) {
  using enum Changes;
  const auto op = [](const char* name, const char* spellings = "") { return RoutedOp{name, spellings, true}; };
  const auto on_request = [](const char* name, const char* spellings = "") {
    return RoutedOp{name, spellings, true, true};
  };

  table.add(op("digamma", "special_psi"), {"digamma"}, as_given);
  table.add(op("polygamma"), {"polygamma"}, polygamma);
  table.add(op("gammainc", "igamma"), {"igamma"}, as_given);
  table.add(op("gammaincc", "igammac"), {"igammac"}, as_given);
  table.add(op("xlogy"),
            {"xlogy.Tensor", "xlogy.Scalar_Self", "xlogy.Scalar_Other", "special_xlogy.self_scalar",
             "special_xlogy.other_scalar"},
            as_given);
  table.add(op("logit"), {"logit"}, logit);
  table.add(op("log_sigmoid", "logsigmoid"), {"log_sigmoid_forward"}, log_sigmoid);
  table.add(op("softplus"), {"softplus"}, softplus);
  for (const char* name : {"softsign", "gammaincinv", "betainc", "betaincinv"})
    table.add(op(name), {}, nullptr);  // in Python
  for (const char* name : {"ndtr", "bessel_j0", "bessel_j1"})
    table.add(op(name), {c10::str("special_", name)}, on_private_copy);

  table.add(op("sigmoid", "special_expit"), {"sigmoid"}, from_output);
  table.add(op("reciprocal"), {"reciprocal"}, from_output, kGradients);

  table.add(op("square"), {"square"}, as_given, kGradients);
  table.mark(&Route::is_made_of_pow);
  table.add(op("pow", "rpow"), {"pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", "pow.Tensor"}, power);
  table.add(op("hypot"), {"hypot"}, hypot);
  table.add(op("ldexp"), {"ldexp.Tensor", "ldexp"}, ldexp);
  table.mark(&Route::is_made_of_pow);
  table.add(op("mul", "multiply rmul"), {"mul.Tensor", "mul.Scalar"}, multiply, kGradients);
  table.add(op("div", "divide true_divide truediv rdiv rtruediv"),
            {"div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode"}, divide, kGradients);
  table.add(op("mod", "rmod"), {"remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor"}, as_given);
  table.add(op("abs", "absolute"), {"abs"}, absolute, kComplexValues);
  table.add(op("angle"), {"angle"}, angle, kComplexValues);
  table.add(op("copysign"), {"copysign.Tensor", "copysign.Scalar"}, copysign, kGradients);
  table.add(op("clip", "clamp_min clamp_max"), {"clamp", "clamp_min", "clamp_max"}, clip, kGradients);
  table.add_more({"clamp.Tensor", "clamp_min.Tensor", "clamp_max.Tensor"}, clip_between_tensors, kGradients);
  table.add(op("leaky_relu"), {"leaky_relu"}, rectifier, kGradients);

  table.add(on_request("relu"), {"relu"}, rectifier, kGradients);
  table.add(on_request("neg", "negative"), {"neg"}, as_given, kGradients);
  table.add(on_request("rad2deg"), {"rad2deg"}, as_given, kGradients);
  table.add(on_request("deg2rad"), {"deg2rad"}, as_given, kGradients);
  table.add(op("add", "radd"), {"add.Tensor", "add.Scalar"}, as_given);
  table.mark(&Route::only_if_broadcast);
  table.add(op("sub", "subtract rsub"), {"sub.Tensor", "sub.Scalar"}, as_given);
  table.add_more({"rsub.Tensor", "rsub.Scalar"}, subtract_from);
  table.mark(&Route::only_if_broadcast);

  // Their operands are not those of their rules, or they have no form in place.
  table.add({"maximum"}, {"maximum"}, extremum<true>, kGradients);
  table.add({"minimum"}, {"minimum"}, extremum<false>, kGradients);
  table.add({"where"}, {"where.self"}, where, kGradients);
  table.add({"masked_fill"}, {"masked_fill.Scalar"}, masked_fill, kGradients);

  // As torch spells them, these do not work element by element.
  table.add({"prelu"}, {"_prelu_kernel"}, prelu, kGradients);
  table.add({"smooth_l1", "smooth_l1_loss"}, {"smooth_l1_loss"}, smooth_l1_loss);
  table.add({"rsample", "standard_gamma"}, {"_standard_gamma"}, standard_gamma, kGradients);

  // Any other public rule replaces torch's op of the same name, if there is one. test_judges.py compares the two.
  for (const Rule& rule : graph::all_rules()) {
    const std::string name = rule.info.name;
    if (name.starts_with('_') || std::ranges::count(table.ops, name, &RoutedOp::name)) continue;
    const std::string in_torch = has_aten_op(name) ? name : "special_" + name;
    if (has_aten_op(in_torch)) table.add({name, "", true}, {in_torch}, rule.from_output ? from_output : as_given);
  }
}

}  // namespace gradops::ops::patch
