#include "ops/patch/intercept/offer.h"

#include <torch/csrc/autograd/graph_task.h>

#include "ops/autograd/modes.h"
#include "ops/patch/routes/coverage.h"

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

bool takes_complex(const Route& route) { return route.changes == Changes::kComplexValues && !route.overwrites; }

// Values are routed too, so that a model gives the same under no_grad. But torch's own backward formulas stay torch's,
// and so do the elementwise ops of subclasses. A compiler gets all of these, so that it computes a shared value once.
bool wants_values(const Route& route, Arguments arguments) {
  if (route.changes != Changes::kValues && !(takes_complex(route) && arguments[0].toTensor().is_complex()))
    return false;
  if (route.is_pointwise && std::ranges::any_of(arguments, is_subclass)) return is_compiling();
  return !is_in_plain_backward();
}

GRADOPS_HOT Outcome offer_alone(const Route& route, Arguments arguments, bool is_traced,
                                c10::function_ref<Tensors()> in_torch) {
  if (!route.adapter) return {{}, false};
  const bool differentiated = is_traced || std::ranges::any_of(arguments, is_differentiated);
  if (!differentiated && !wants_values(route, arguments)) return {{}, false};
  const Settings& settings = settings_in_force();
  if (!settings.routes[route.op]) return {{}, true};
  const Coverage coverage = coverage_of(arguments, route.is_pointwise && !route.overwrites, takes_complex(route));
  if (coverage == Coverage::kNone || (is_traced && awaits_autocast(route.aten))) return {{}, true};

  const bool is_autocast = is_under_autocast(arguments);
  if (is_autocast && route.is_made_of_pow && std::ranges::any_of(arguments, is_half)) return {{}, false};
  const Unrouted unrouted;
  const c10::impl::ExcludeDispatchKeyGuard autocast_has_run(c10::autocast_dispatch_keyset);
  try {
    return {route.adapter({route, settings, arguments, differentiated, coverage == Coverage::kOrdinary && !is_traced,
                           is_traced, is_autocast}),
            true};
  } catch (const c10::Error&) {
    in_torch();  // callers know torch's error for bad arguments. If it has none, the fault is ours, and must show
    throw;
  }
}

Tensors follow(const Route& route, Arguments arguments, bool is_traced, c10::function_ref<Tensors()> in_torch) {
  // torch.jit.trace would keep the sizes of its example as constants.
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer)) return {};
  const Coverage coverage = coverage_of(arguments, /*may_be_sharded=*/false);
  if (coverage == Coverage::kNone || (is_traced && awaits_autocast(route.aten))) return {};
  const auto as_written = [&] {
    Outcome outcome = offer_alone(route, arguments, is_traced, in_torch);
    const Unrouted unrouted(outcome.suppress_inner_routing);
    return outcome.outputs.empty() ? in_torch() : std::move(outcome.outputs);
  };
  return stabilize::follow({route.aten, *route.steps, arguments, coverage == Coverage::kOrdinary && !is_traced,
                            !is_idle && settings_in_force().is_stable, as_written});
}

}  // namespace

bool follows_formulas() {
  return !stabilize::is_busy && !is_in_plain_backward() && (stabilize::is_observed || settings_in_force().is_stable);
}

Outcome offer(const Route& route, Arguments arguments, bool is_traced, c10::function_ref<Tensors()> in_torch) {
  if (route.steps && may_follow(*route.steps, arguments) && follows_formulas()) {
    if (Tensors outputs = follow(route, arguments, is_traced, in_torch); !outputs.empty())
      return {std::move(outputs), false};
  }
  return offer_alone(route, arguments, is_traced, in_torch);
}

void watch(const Route& route, Arguments arguments, const Tensor& output) {
  const pointwise::Rule* rule = route.is_pointwise ? route.namesake : nullptr;
  // torch's parameters are not always the rule's. Those of add and sub are.
  const bool is_alike = rule && std::cmp_equal(arguments.size(), rule->info.operand_count() + rule->info.parameter_count()) &&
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
