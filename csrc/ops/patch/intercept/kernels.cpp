// The kernels that the patch adds to ATen's ops. Each offers a call to gradops, or passes it on to torch's kernel.
#include <c10/core/InferenceMode.h>

#include <sstream>

#include "ops/autograd/modes.h"
#include "ops/core/registration.h"
#include "ops/patch/intercept/offer.h"
#include "ops/patch/routes/coverage.h"
#include "ops/singular/poles.h"

namespace gradops::ops::patch {
namespace {

using c10::DispatchKey, c10::DispatchKeySet;

// Where a kernel sits among the dispatch keys.
struct Interceptor {
  const Route& route;
  bool is_for_inference;  // which skips the autograd keys

  bool is_on_duty() const { return !is_all_quiet() && (!is_for_inference || c10::InferenceMode::is_enabled()); }
  bool takes_call() const { return route.adapter && may_route(); }
  Following follows(bool has_record) const {
    const bool may_follow =
        route.reading && (has_record || stabilize::may_begin(*route.reading) || route.reading->of_square ||
                          (route.reading->may_complete && singular::is_watching()));
    const Following which = may_follow ? following() : Following::kNone;
    return which == Following::kDirect && !has_record ? Following::kNone : which;
  }
  // torch registers one autograd kernel for all back ends, so it is still found under the key of the other ones.
  DispatchKeySet onward(DispatchKeySet keys) const {
    constexpr DispatchKeySet kAfterSelect(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
    return is_for_inference ? keys & kAfterSelect : (keys & c10::after_autograd_keyset).add(DispatchKey::AutogradOther);
  }
};

void note_pole(const Tensor& result) {
  if (result.requires_grad() && result.grad_fn()) singular::note_pole(*result.grad_fn());
}

// Runs a call on gradops or in torch, and then lets the formulas and the watches see it. `in_torch` gives torch's
// outputs.
Tensors run_call(const Route& route, Arguments arguments, bool is_offered, Following which,
                 c10::function_ref<Tensors()> in_torch) {
  Tensors outputs;
  {
    // The calls within this one, and those for the outer levels of torch.func, are no part of a formula.
    const stabilize::Busy busy(which != Following::kNone);
    Outcome outcome = is_offered ? offer(route, arguments, /*is_traced=*/false, in_torch) : Outcome{};
    const Unrouted unrouted(outcome.suppress_inner_routing);
    outputs = outcome.outputs.empty() ? in_torch() : std::move(outcome.outputs);
  }
  if (outputs.empty() || !outputs[0].defined()) return outputs;
  if (is_watched()) watch(route, arguments, outputs[0]);
  if (which != Following::kNone) follow(route, arguments, which, outputs);
  return outputs;
}

// For the signatures of the cheapest ops. Boxing their arguments would slow them, even with no patch on.
template <class Result, class... Parameters> torch::CppFunction unboxed_as(Interceptor interceptor) {
  const auto aten = interceptor.route.aten.typed<Result(Parameters...)>();
  const bool changes_values = interceptor.route.changes != Changes::kGradients;
  return torch::CppFunction(
      [interceptor, aten, changes_values](DispatchKeySet keys, Parameters... arguments) -> Result {
        const auto pass_on = [&]() -> Result {
          if (!interceptor.route.has_pole) return aten.redispatch(interceptor.onward(keys), arguments...);
          Result result = aten.redispatch(interceptor.onward(keys), arguments...);
          note_pole(result);
          return result;
        };
        if (!interceptor.is_on_duty()) return pass_on();
        const auto any_tensor = [&](auto holds) {
          const auto test = [&](const auto& x) {
            if constexpr (std::is_same_v<decltype(x), const Tensor&>) return x.defined() && holds(x);
            return false;
          };
          return (test(arguments) || ...);
        };
        // offer() would say the same, but most calls come from a backward pass, and need not be boxed for that.
        const bool is_offered =
            interceptor.takes_call() &&
            (changes_values || any_tensor([](const Tensor& x) { return is_recorded(x) || has_tangent(x); }));
        const Following which = interceptor.follows(any_tensor(stabilize::has_record));
        if (!is_offered && which == Following::kNone && !is_watched()) return pass_on();
        const auto in_torch = [&] { return Tensors{pass_on()}; };
        Tensors outputs = run_call(interceptor.route, {IValue(arguments)...}, is_offered, which, in_torch);
        if constexpr (std::is_reference_v<Result>) {
          return std::get<0>(std::tie(arguments...));
        } else {
          return std::move(outputs[0]);
        }
      });
}

template <class... Rest> torch::CppFunction unboxed(Interceptor interceptor) {
  return interceptor.route.overwrites ? unboxed_as<Tensor&, Tensor&, const Rest&...>(interceptor)
                                      : unboxed_as<Tensor, const Tensor&, const Rest&...>(interceptor);
}

void push_outputs(const Route& route, Tensors outputs, Stack& stack) {
  auto next = outputs.begin();
  for (const c10::Argument& declared : route.aten.schema().returns()) {
    declared.type()->kind() == c10::TypeKind::IntType ? stack.emplace_back(next->item<int64_t>())
                                                      : stack.emplace_back(std::move(*next));
    ++next;
  }
}

// Replaces the arguments on the stack with gradops' outputs, or else calls `pass_on`.
void offer_to_tracer(const Route& route, Stack& stack, c10::function_ref<void()> pass_on) {
  const size_t count = route.aten.schema().arguments().size();
  const auto in_torch = [&] {
    Stack copy = torch::jit::last(stack, count).vec();
    route.aten.callBoxed(copy);
    return tensors_of(copy);
  };
  Outcome outcome =
      may_route() ? offer(route, torch::jit::last(stack, count), /*is_traced=*/true, in_torch) : Outcome{};
  if (outcome.outputs.empty()) {
    const Unrouted unrouted(outcome.suppress_inner_routing);
    return pass_on();
  }
  torch::jit::drop(stack, count);
  push_outputs(route, std::move(outcome.outputs), stack);
}

void run_boxed(const Interceptor& interceptor, DispatchKeySet keys, Stack& stack) {
  const Route& route = interceptor.route;
  const auto pass_on = [&](Stack& given) {
    route.aten.redispatchBoxed(interceptor.onward(keys), &given);
    if (route.has_pole) note_pole(given.back().toTensor());
  };
  if (!interceptor.is_on_duty()) return pass_on(stack);
  const size_t count = route.aten.schema().arguments().size();
  const Arguments arguments = torch::jit::last(stack, count);
  const auto has_record = [](const IValue& x) { return x.isTensor() && stabilize::has_record(x.toTensor()); };
  const Following which = interceptor.follows(
      std::ranges::any_of(arguments[0].isTensorList() ? arguments[0].toListRef() : arguments, has_record));
  if (!interceptor.takes_call() && which == Following::kNone && !is_watched()) return pass_on(stack);

  Stack of_torch;
  Tensors outputs = run_call(route, arguments, interceptor.takes_call(), which, [&] {
    pass_on(of_torch = arguments.vec());
    Tensors tensors;
    for (const IValue& x : of_torch[0].isList() ? of_torch[0].toListRef() : Arguments(of_torch))
      tensors.push_back(x.isTensor() ? x.toTensor() : Tensor());
    return tensors;
  });
  torch::jit::drop(stack, count);
  if (of_torch.empty()) return push_outputs(route, std::move(outputs), stack);
  if (of_torch[0].isTensor()) of_torch[0] = std::move(outputs[0]);
  stack.insert(stack.end(), std::make_move_iterator(of_torch.begin()), std::make_move_iterator(of_torch.end()));
}

// A collective writes to its tensors, and counts no version.
void add_for_collectives() {
  auto& library = *new torch::Library(torch::Library::IMPL, "c10d", std::nullopt, __FILE__, __LINE__);  // for good
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = name.name.starts_with("c10d::") && name.name.ends_with("_")
                        ? c10::Dispatcher::singleton().findSchema(name)
                        : std::nullopt;
    if (!op || op->hasKernelForDispatchKey(DispatchKey::BackendSelect)) continue;
    library.impl(
        toString(name).c_str(), boxed(DispatchKey::BackendSelect, [op = *op](DispatchKeySet keys, Stack& stack) {
          for (const IValue& argument : torch::jit::last(stack, op.schema().arguments().size())) {
            argument.visit([](const IValue& x) {
              return x.isTensor() ? (stabilize::note_write(x.toTensor()), true) : !x.isList();
            });
          }
          op.redispatchBoxed(keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect), &stack);
        }));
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
  return boxed(key, std::bind_front(run_boxed, interceptor));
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
                    [&route](Stack& stack, auto pass_on) { offer_to_tracer(route, stack, pass_on); });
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
  add_for_collectives();
  return {names, followed};
}

}  // namespace gradops::ops::patch
