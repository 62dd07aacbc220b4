// The kernels that the patch adds to ATen's ops. Each offers a call to gradops, or passes it on to torch's kernel.
#include <c10/core/InferenceMode.h>

#include <sstream>

#include "ops/autograd/modes.h"
#include "ops/core/registration.h"
#include "ops/patch/intercept/offer.h"
#include "ops/patch/routes/coverage.h"

namespace gradops::ops::patch {
namespace {

using c10::DispatchKey, c10::DispatchKeySet;

// Where a kernel sits among the dispatch keys.
struct Interceptor {
  const Route& route;
  bool is_for_inference;  // which skips the autograd keys

  bool takes_call() const {
    return may_route() && (route.adapter || follows_formulas()) &&
           (!is_for_inference || c10::InferenceMode::is_enabled());
  }
  // torch registers one autograd kernel for all back ends, so it is still found under the key of the other ones.
  DispatchKeySet onward(DispatchKeySet keys) const {
    constexpr DispatchKeySet kAfterSelect(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
    return is_for_inference ? keys & kAfterSelect : (keys & c10::after_autograd_keyset).add(DispatchKey::AutogradOther);
  }
};

// For the signatures of the cheapest ops. Boxing their arguments would slow them, even with no patch on.
template <class Result, class... Parameters> torch::CppFunction unboxed_as(Interceptor interceptor) {
  const auto aten = interceptor.route.aten.typed<Result(Parameters...)>();
  const bool changes_values = interceptor.route.changes != Changes::kGradients;
  return torch::CppFunction(
      [interceptor, aten, changes_values](DispatchKeySet keys, Parameters... arguments) -> Result {
        const auto is_differentiated = [](const auto& x) {
          if constexpr (std::is_same_v<decltype(x), const Tensor&>)
            return x.defined() && (is_recorded(x) || has_tangent(x));
          return false;
        };
        // offer() would say the same, but most calls come from a backward pass, and need not be boxed for that.
        const bool takes_call = interceptor.takes_call() && (changes_values || (is_differentiated(arguments) || ...) ||
                                                             (interceptor.route.steps && follows_formulas()));
        if (!takes_call && !is_watched()) return aten.redispatch(interceptor.onward(keys), arguments...);
        const auto watched = [&](Result result) -> Result {
          if (is_watched()) watch(interceptor.route, {IValue(arguments)...}, result);
          return result;
        };
        if (!takes_call) return watched(aten.redispatch(interceptor.onward(keys), arguments...));
        const auto in_torch = [&] { return Tensors{aten.redispatch(interceptor.onward(keys), arguments...)}; };
        Outcome outcome = offer(interceptor.route, {IValue(arguments)...}, /*is_traced=*/false, in_torch);
        if (outcome.outputs.empty()) {
          const Unrouted unrouted(outcome.suppress_inner_routing);
          return watched(aten.redispatch(interceptor.onward(keys), arguments...));
        }
        if constexpr (std::is_reference_v<Result>) {
          return std::get<0>(std::tie(arguments...));
        } else {
          return watched(std::move(outcome.outputs[0]));
        }
      });
}

template <class... Rest> torch::CppFunction unboxed(Interceptor interceptor) {
  return interceptor.route.overwrites ? unboxed_as<Tensor&, Tensor&, const Rest&...>(interceptor)
                                      : unboxed_as<Tensor, const Tensor&, const Rest&...>(interceptor);
}

// Replaces the arguments on the stack with gradops' outputs, or else calls `pass_on`.
void offer_stack(const Route& route, Stack& stack, bool is_traced, c10::function_ref<void()> pass_on) {
  const size_t count = route.aten.schema().arguments().size();
  const size_t others = stack.size() - count;
  const auto in_torch = [&] {  // the arguments are not read again
    if (is_traced) {
      Stack copy = torch::jit::last(stack, count).vec();
      route.aten.callBoxed(copy);
      return tensors_of(copy);
    }
    pass_on();
    return tensors_of(stack.back().isList() ? stack.back().toListRef() : Arguments(stack).slice(others));
  };
  Outcome outcome = may_route() ? offer(route, torch::jit::last(stack, count), is_traced, in_torch) : Outcome{};
  if (outcome.outputs.empty()) {
    const Unrouted unrouted(outcome.suppress_inner_routing);
    return pass_on();
  }
  if (stack.size() == others + 1 && stack.back().isTensorList()) return;  // torch's own outputs are there
  stack.resize(others);
  for (const c10::Argument& declared : route.aten.schema().returns()) {
    Tensor& output = outcome.outputs[stack.size() - others];
    declared.type()->kind() == c10::TypeKind::IntType ? stack.emplace_back(output.item<int64_t>())
                                                      : stack.emplace_back(std::move(output));
  }
}

torch::CppFunction eager_kernel(DispatchKey key, const Route& route) {
  const Interceptor interceptor{route, key == DispatchKey::BackendSelect};
  std::string types = route.aten.schema().returns().size() == 1 ? "" : "several:";
  for (const c10::Argument& argument : route.aten.schema().arguments()) types += argument.type()->str() + " ";
  if (types == "Tensor ") return torch::dispatch(key, unboxed<>(interceptor));
  if (types == "Tensor Tensor ") return torch::dispatch(key, unboxed<Tensor>(interceptor));
  if (types == "Tensor Scalar ") return torch::dispatch(key, unboxed<c10::Scalar>(interceptor));
  if (types == "Tensor Tensor Scalar ") return torch::dispatch(key, unboxed<Tensor, c10::Scalar>(interceptor));
  return boxed(key, [interceptor](DispatchKeySet keys, Stack& stack) {
    const auto pass_on = [&] { interceptor.route.aten.redispatchBoxed(interceptor.onward(keys), &stack); };
    interceptor.takes_call() ? offer_stack(interceptor.route, stack, /*is_traced=*/false, pass_on) : pass_on();
    if (!is_watched()) return;
    const IValue& first = stack.end()[-interceptor.route.aten.schema().returns().size()];
    if (first.isTensor()) watch(interceptor.route, {}, first.toTensor());
  });
}

// torch.jit.trace and torch.export record a call before autograd sees it.
using TracingKernel = std::function<void(Stack&, c10::function_ref<void()> pass_on)>;

void add_for_tracers(torch::Library& library, const c10::OperatorHandle& aten, const TracingKernel& kernel) {
  const std::string name = toString(aten.operator_name());
  library.impl(name.c_str(),
               boxed(DispatchKey::Tracer, [=, stock = aten.getComputedKernelForDispatchKey(DispatchKey::Tracer)](
                                              DispatchKeySet keys, Stack& stack) {
                 kernel(stack, [&] { stock.callBoxed(aten, keys, &stack); });
               }));
  // Nothing dispatches to this key. _patch/compilers.py calls it by name, and gets None for a call that is left to
  // torch.
  library.impl(name.c_str(), boxed(DispatchKey::TESTING_ONLY_GenericMode, [=](DispatchKeySet, Stack& stack) {
                 kernel(stack, [&] { stack.assign(1, IValue()); });
               }));
}

// The ops such as arcsin and linalg_inv, which only call a routed op, each with that op's number.
std::vector<std::pair<c10::OperatorHandle, size_t>> find_other_spellings() {
  std::unordered_map<std::string, size_t> op_spelled;
  for (size_t op = 0; op < table().ops.size(); ++op) {
    std::istringstream words(table().ops[op].name + " " + table().ops[op].spellings);
    for (std::string word; words >> word;) op_spelled["aten::" + word] = op_spelled["aten::" + word + "_"] = op;
  }
  std::vector<std::pair<c10::OperatorHandle, size_t>> found;
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto aten = op_spelled.contains(name.name) ? c10::Dispatcher::singleton().findSchema(name) : std::nullopt;
    if (aten && aten->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
        !aten->schema().arguments().back().is_out() &&
        std::ranges::none_of(table().routes, [&](const Route& route) { return route.aten == *aten; })) {
      found.emplace_back(*aten, op_spelled[name.name]);
    }
  }
  return found;
}

struct Silent : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

std::pair<std::vector<std::string>, std::vector<std::string>> start_routing(Interpreter given) {
  interpreter = given;
  stabilize::note_rewrite = given.note_rewrite;
  Silent silent;  // torch warns that the tracer's kernels are overridden
  const c10::WarningUtils::WarningHandlerGuard guard(&silent);
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);  // for good
  std::vector<std::string> names, followed;
  for (const Route& route : table().routes) {
    names.push_back(toString(route.aten.operator_name()));
    for (const DispatchKey key :
         {DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA, DispatchKey::AutogradMeta, DispatchKey::BackendSelect}) {
      if (key != DispatchKey::BackendSelect || route.changes != Changes::kGradients)
        library.impl(names.back().c_str(), eager_kernel(key, route));
    }
    add_for_tracers(library, route.aten,
                    [&route](Stack& stack, auto pass_on) { offer_stack(route, stack, /*is_traced=*/true, pass_on); });
  }
  for (const auto& [aten, op] : find_other_spellings()) {
    names.push_back(toString(aten.operator_name()));
    add_for_tracers(library, aten, [aten = aten, op = op](Stack& stack, auto pass_on) {
      const bool looks_inside =
          may_route() && settings_in_force().routes[op] && !awaits_autocast(aten) &&
          coverage_of(torch::jit::last(stack, aten.schema().arguments().size()), false) != Coverage::kNone;
      looks_inside ? aten.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, stack) : pass_on();
    });
  }
  for (const Route& route : table().only_of_formulas) {
    followed.push_back(toString(route.aten.operator_name()));
    for (const DispatchKey key : {DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA, DispatchKey::AutogradMeta})
      library.impl(followed.back().c_str(), eager_kernel(key, route));
  }
  return {names, followed};
}

}  // namespace gradops::ops::patch
