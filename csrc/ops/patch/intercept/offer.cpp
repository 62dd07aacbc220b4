#include "ops/patch/intercept/offer.h"

#include <ATen/ExpandUtils.h>
#include <torch/csrc/autograd/graph_task.h>

#include <span>

#include "ops/autograd/define.h"
#include "ops/autograd/modes.h"
#include "ops/patch/routes/coverage.h"
#include "ops/patch/routes/gpu_classes.h"
#include "ops/pointwise/graph_op.h"

namespace gradops::ops::patch {
namespace {

bool is_differentiated(const IValue& x) {
  return x.isTensor() && x.toTensor().defined() && (is_recorded(x.toTensor()) || has_tangent(x.toTensor()));
}
bool is_subclass(const IValue& x) { return x.isTensor() && x.toTensor().key_set().has(c10::DispatchKey::Python); }

bool is_half(const IValue& x) { return x.isTensor() && at::isReducedFloatingType(x.toTensor().scalar_type()); }

bool is_under_autocast(Arguments arguments) {
  const c10::DispatchKeySet on = c10::autocast_dispatch_keyset - c10::impl::tls_local_dispatch_key_set().excluded_;
  return std::ranges::any_of(arguments,
                             [=](const IValue& x) { return x.isTensor() && !(x.toTensor().key_set() & on).empty(); });
}

thread_local int recomputations = 0;

bool is_in_plain_backward() {
  return torch::autograd::get_current_graph_task_id() >= 0 && !at::GradMode::is_enabled() && recomputations == 0;
}

GRADOPS_RARE Stack tensors_within(Arguments arguments) {
  Stack tensors;
  for (const IValue& argument : arguments) {
    for (const IValue& x : argument.isList() ? argument.toListRef() : Arguments(argument)) {
      if (x.isTensor() && x.toTensor().defined()) tensors.push_back(x);
    }
  }
  return tensors;
}

bool takes_complex(const Route& route) { return route.changes == Changes::kComplexValues && !route.overwrites; }

// Values are routed too, so that a model gives the same under no_grad. But torch's own backward formulas stay torch's,
// and so do the elementwise ops of subclasses. A compiler gets all of these, so that it computes a shared value once.
bool wants_values(const Route& route, Arguments arguments) {
  if (route.changes != Changes::kValues && !(takes_complex(route) && arguments[0].toTensor().is_complex()))
    return false;
  if (route.is_pointwise && std::ranges::any_of(arguments, is_subclass)) return is_compiling();
  return !is_in_plain_backward();
}

// An operand of a complex op whose slope may not be finite, in the shape of the result, so that its gradient is not
// summed.
GRADOPS_RARE Tensors call_on_complex(const Route& route, Arguments arguments) {
  Stack stack = arguments.vec();
  if (stack.size() > 1 && stack[0].isTensor() && stack[1].isTensor()) {
    const c10::SymDimVector shape =
        at::infer_size_symdimvector(stack[0].toTensor().sym_sizes(), stack[1].toTensor().sym_sizes());
    // A 0-d tensor has less say in the type of the result.
    const bool have_one_precision = c10::toRealValueType(stack[0].toTensor().scalar_type()) ==
                                    c10::toRealValueType(stack[1].toTensor().scalar_type());
    for (IValue& x : std::span(stack).first(2)) {
      const Tensor& operand = x.toTensor();
      if (is_recorded(operand) && (operand.dim() > 0 || have_one_precision) &&
          operand.sym_sizes() != c10::SymIntArrayRef(shape))
        x = operand.expand_symint(shape);
    }
  }
  const Unrouted unrouted;
  route.aten.callBoxed(stack);
  if (!is_subclass(stack[0]) || is_compiling()) singular::lend_zero_rule(stack[0].toTensor().grad_fn().get());
  return tensors_of(stack);
}

bool is_complex_source(const Route& route, Arguments arguments) {
  const auto is_complex = [](const IValue& x) { return x.isTensor() && x.toTensor().is_complex(); };
  const auto is_recorded_plainly = [](const IValue& x) {
    return x.isTensor() && is_recorded(x.toTensor()) && is_dense(x.toTensor());
  };
  return std::ranges::any_of(arguments, is_complex) && route.namesake && !route.overwrites &&
         singular::singularity_of(*route.namesake) && std::ranges::any_of(arguments, is_recorded_plainly);
}

// gradops' own op has run.
void follow_direct(const KernelOp& op, Arguments arguments, const Tensor& output) {
  thread_local std::unordered_map<const KernelOp*, const stabilize::Reading*> known;
  if (Unrouted::is_in_force || stabilize::is_busy || op.operands.size() != 1 || !op.weak_from_this().expired()) return;
  const auto [found, is_new] = known.try_emplace(&op);
  if (const auto named = is_new ? stabilize::readings().find("gradops::" + op.name) : stabilize::readings().end();
      named != stabilize::readings().end())
    found->second = &named->second;
  if (!found->second || !can_follow(arguments)) return;
  const bool is_direct = !found->second->needs_patch;
  if (!is_direct && following() < Following::kToObserve) return;
  Tensors outputs{output};
  stabilize::follow({*op.handle, *found->second, arguments, /*begins=*/true, /*rescues=*/false, is_direct}, outputs);
}

[[maybe_unused]] const bool follows_direct_ops = (hooks.follow = follow_direct, true);

}  // namespace

bool can_follow(Arguments arguments) {
  // torch.jit.trace would keep the sizes of its example as constants.
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer)) return false;
  const Arguments tensors = arguments[0].isTensorList() ? arguments[0].toListRef() : arguments;
  const auto is_usual = [](const IValue& x) {
    return !x.isTensor() || (x.toTensor().is_cpu() && is_dense(x.toTensor()) && !is_wrapped(x.toTensor()));
  };
  if (std::ranges::all_of(tensors, is_usual) && !c10::impl::dispatch_mode_enabled()) return true;
  // A trace for export must hold the formula as written: its runtime may know none of gradops' ops.
  return !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::PreDispatch) &&
         coverage_of(tensors, /*may_be_sharded=*/false) != Coverage::kNone;
}

Following following() {
  if (Unrouted::is_in_force || stabilize::is_busy) return Following::kNone;
  if (is_in_plain_backward()) return stabilize::release_records(), Following::kNone;
  if (!is_idle() && settings_in_force().is_stable) return Following::kAll;
  if (stabilize::is_observed) return Following::kToObserve;
  return stabilize::direct_records.load(std::memory_order_relaxed) > 0 ? Following::kDirect : Following::kNone;
}

GRADOPS_HOT void follow(const Route& route, Arguments arguments, Following which, Tensors& outputs) {
  const auto is_direct = [](const IValue& x) {
    const stabilize::Record* record =
        x.isTensor() && x.toTensor().defined() ? stabilize::record_of(x.toTensor()) : nullptr;
    return record && record->is_direct;
  };
  const bool is_stable = which == Following::kAll;
  if (is_stable && route.reading->may_complete && singular::is_watching() && singular::flatten_length(outputs[0]))
    stabilize::note_rewrite("a root of a sum of squares", "norm or hypot, or torch.std");
  stabilize::follow({route.aten, *route.reading, arguments, which != Following::kDirect,
                     is_stable || std::ranges::any_of(arguments, is_direct), /*is_direct=*/false, is_stable},
                    outputs);
}

GRADOPS_HOT Outcome offer(const Route& route, Arguments arguments, Occasion occasion,
                          c10::function_ref<Tensors()> in_torch) {
  if (!route.adapter) return {{}, false};
  const bool is_traced = occasion == Occasion::kTrace;
  const Stack listed = route.is_layer ? tensors_within(arguments) : Stack();
  const Arguments tensors = route.is_layer ? listed : arguments;
  const bool differentiated = occasion != Occasion::kCall || std::ranges::any_of(tensors, is_differentiated);
  if (!differentiated && !wants_values(route, arguments)) return {{}, false};
  const Settings& settings = settings_in_force();
  if (route.only_if_broadcast && !settings.is_named &&
      (is_traced || route.overwrites || !is_plain(arguments[0].toTensor())))
    return {{}, true};
  const auto left = [&](Fate fate) { return count_call(route.op, fate), Outcome{{}, !route.is_layer}; };
  if (!settings.routes[route.op]) return left(Fate::kNotChosen);
  const Coverage coverage = coverage_of(tensors, route.is_pointwise && !route.overwrites, takes_complex(route));
  if (coverage == Coverage::kNone && !is_traced && is_complex_source(route, arguments))
    return count_call(route.op, Fate::kOtherTensors), Outcome{call_on_complex(route, arguments), true};
  if (coverage == Coverage::kNone || (is_traced && awaits_autocast(route.aten))) return left(Fate::kOtherTensors);
  if (std::ranges::any_of(tensors, [](const IValue& x) { return x.isTensor() && is_on_gpu(x.toTensor()); }) &&
      !is_routed_on_gpu(route, settings, arguments))
    return left(Fate::kOtherTensors);

  const bool is_autocast = is_under_autocast(arguments);
  if (is_autocast && route.is_made_of_pow && std::ranges::any_of(arguments, is_half))
    return left(Fate::kOtherArguments), Outcome{{}, false};
  const Unrouted unrouted;
  const c10::impl::ExcludeDispatchKeyGuard autocast_has_run(c10::autocast_dispatch_keyset);
  try {
    Tensors outputs = route.adapter({route, settings, arguments, differentiated,
                                     coverage == Coverage::kOrdinary && !is_traced, is_traced, is_autocast});
    return outputs.empty() ? left(Fate::kOtherArguments)
                           : (count_call(route.op, Fate::kRouted), Outcome{std::move(outputs), true});
  } catch (const c10::Error&) {
    in_torch();  // callers know torch's error for bad arguments. If it has none, the fault is ours, and must show
    throw;
  }
}

void watch(const Route& route, Arguments arguments, const Tensor& output) {
  const pointwise::Rule* rule = route.is_pointwise ? route.namesake : nullptr;
  // torch's parameters are not always the rule's. Those of add and sub are.
  const bool is_alike = rule &&
                        std::cmp_equal(arguments.size(), rule->info.operand_count() + rule->info.parameter_count()) &&
                        (!rule->info.parameter_count() || rule->info.parameters[0].kind == rules::Parameter::kFactor);
  if (!is_alike || !route.aten.operator_name().name.starts_with("aten::rsub"))
    return singular::watch_call(output, is_alike ? rule : nullptr, arguments);
  singular::watch_call(output, arguments[1].isTensor() ? nullptr : rule, {arguments[1], arguments[0], arguments[2]});
}

void count_recomputation(int change) { recomputations += change; }

bool awaits_autocast(const c10::OperatorHandle& aten) {
  return std::ranges::any_of(std::array{c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA}, [&](auto key) {
    return !c10::impl::tls_is_dispatch_key_excluded(key) && aten.hasKernelForDispatchKey(key);
  });
}

}  // namespace gradops::ops::patch
