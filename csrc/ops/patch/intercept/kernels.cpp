// The kernels that the patch adds to ATen's ops. Each offers a call to gradops, or passes it on to torch's kernel.
#include <sstream>

#include "ops/autograd/modes.h"
#include "ops/core/registration.h"
#include "ops/patch/intercept/eager.h"
#include "ops/patch/intercept/products.h"
#include "ops/patch/routes/coverage.h"
#include "ops/patch/routes/writes.h"

namespace gradops::ops::patch {
namespace {

using c10::DispatchKey, c10::DispatchKeySet;

// Replaces the arguments on the stack with gradops' outputs, or else calls `pass_on`.
void offer_boxed(const Route& route, Occasion occasion, Stack& stack, c10::function_ref<void()> pass_on) {
  const size_t count = route.aten.schema().arguments().size();
  const auto in_torch = [&] {
    Stack copy = torch::jit::last(stack, count).vec();
    route.aten.callBoxed(copy);
    return tensors_of(copy);
  };
  Outcome outcome = may_route() ? offer(route, torch::jit::last(stack, count), occasion, in_torch) : Outcome{};
  if (outcome.outputs.empty()) {
    const Unrouted unrouted(outcome.suppress_inner_routing);
    return pass_on();
  }
  torch::jit::drop(stack, count);
  push_outputs(route, std::move(outcome.outputs), stack);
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

void add_for_vmap(torch::Library& library, const Route& route) {
  constexpr DispatchKey kKey = DispatchKey::FuncTorchBatched;
  library.impl(toString(route.aten.operator_name()).c_str(),
               boxed(kKey, [&route, stock = route.aten.getComputedKernelForDispatchKey(kKey)](DispatchKeySet keys,
                                                                                              Stack& stack) {
                 offer_boxed(route, Occasion::kBatch, stack, [&] { stock.callBoxed(route.aten, keys, &stack); });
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
                    [&route](Stack& stack, auto pass_on) { offer_boxed(route, Occasion::kTrace, stack, pass_on); });
    if (route.lacks_batching_rule) add_for_vmap(library, route);
  }
  for (const auto& [aten, op] : find_other_spellings()) {
    if (std::ranges::any_of(table().routes, [op = op](const Route& x) { return x.op == op && x.is_layer; })) continue;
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
  listen_to_collectives();
  add_for_products(library);
  return {names, followed};
}

}  // namespace gradops::ops::patch
