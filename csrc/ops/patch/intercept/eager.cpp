#include "ops/patch/intercept/eager.h"

#include <ATen/ops/_log_softmax.h>
#include <ATen/ops/_reshape_alias.h>
#include <ATen/ops/_softmax.h>
#include <ATen/ops/_to_copy.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/cholesky_solve.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/linalg_cholesky_ex.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/mse_loss.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/stack.h>
#include <c10/core/InferenceMode.h>

#include "ops/autograd/modes.h"
#include "ops/core/registration.h"
#include "ops/patch/routes/saved.h"
#include "ops/singular/passes.h"
#include "ops/singular/peek.h"
#include "ops/singular/poles.h"

namespace gradops::ops::patch {
namespace eager {

using c10::DispatchKey, c10::DispatchKeySet;

// Where a kernel sits among the dispatch keys.
struct Interceptor {
  const Route& route;
  DispatchKey key;
  bool is_for_inference = key == DispatchKey::BackendSelect;  // which skips the autograd keys
  bool is_on_request = route.adapter && route.is_pointwise && table().ops[route.op].is_only_on_request;
  // torch registers one autograd kernel for all back ends, so it is still found under a key that the patch leaves
  // alone. The usual one is ambiguous for batch_norm, which has both an Mkldnn kernel and a decomposition in Python.
  DispatchKey spare_key = route.is_layer && route.aten.hasKernelForDispatchKey(DispatchKey::MkldnnCPU)
                              ? DispatchKey::AutogradNestedTensor
                              : DispatchKey::AutogradOther;
  // An op that is fused on one device and a composite on the others would be the composite under that key.
  std::shared_ptr<const c10::SafeKernelFunction> own_kernel =
      route.aten.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
              route.aten.hasKernelForDispatchKey(DispatchKey::Autograd) && !is_for_inference
          ? std::make_shared<c10::SafeKernelFunction>(route.aten.getComputedKernelForDispatchKey(key))
          : nullptr;

  bool is_on_duty() const { return !is_all_quiet() && (!is_for_inference || c10::InferenceMode::is_enabled()); }
  // offer() would say the same, but the call need not be boxed for that. y is the second argument, if it is a tensor.
  bool takes_call(const Tensor* x, const Tensor* y) const {
    if (!route.adapter || !may_route()) return false;
    if (route.only_if_broadcast) return (x && y && is_broadcast_in_short_runs(*x, *y)) || settings_in_force().is_named;
    return !is_on_request || settings_in_force().routes[route.op];
  }
  Following follows(bool has_record) const {
    const bool may_follow =
        route.reading && (has_record || stabilize::may_begin(*route.reading) || route.reading->of_square ||
                          (route.reading->may_complete && singular::is_watching()));
    const Following which = may_follow ? following() : Following::kNone;
    return which == Following::kDirect && !has_record ? Following::kNone : which;
  }
  DispatchKeySet onward(DispatchKeySet keys) const {
    constexpr DispatchKeySet kAfterSelect(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
    return is_for_inference ? keys & kAfterSelect : (keys & c10::after_autograd_keyset).add(spare_key);
  }
};

void note_pole(const Tensor& result) {
  if (result.requires_grad() && result.grad_fn()) return singular::note_pole(*result.grad_fn());
  if (may_route() && is_in_function() && is_readable(result) && result.is_floating_point() && result.itemsize() > 1 &&
      singular::has_entry(result, singular::kNotFinite) == true)
    singular::note_hidden_source();
}

// Runs a call on gradops or in torch, and then lets the formulas and the watches see it. `in_torch` gives torch's
// outputs.
Tensors run_call(const Route& route, Arguments arguments, bool is_offered, Following which,
                 c10::function_ref<Tensors()> in_torch) {
  if (which != Following::kNone && !can_follow(arguments)) which = Following::kNone;
  Tensors outputs;
  {
    // The calls within this one, and those for the outer levels of torch.func, are no part of a formula.
    const stabilize::Busy busy(which != Following::kNone);
    Outcome outcome = is_offered ? offer(route, arguments, Occasion::kCall, in_torch) : Outcome{};
    const Unrouted unrouted(outcome.suppress_inner_routing);
    outputs = outcome.outputs.empty() ? in_torch() : std::move(outcome.outputs);
  }
  if (outputs.empty() || !outputs[0].defined()) return outputs;
  if (is_watched()) watch(route, arguments, outputs[0]);
  if (which != Following::kNone) follow(route, arguments, which, outputs);
  return outputs;
}

void run_boxed(const Interceptor& interceptor, DispatchKeySet keys, Stack& stack) {
  const Route& route = interceptor.route;
  const auto pass_on = [&](Stack& given) {
    interceptor.own_kernel ? interceptor.own_kernel->callBoxed(route.aten, keys, &given)
                           : route.aten.redispatchBoxed(interceptor.onward(keys), &given);
    if (route.has_pole) note_pole(given.back().toTensor());
  };
  const size_t count = route.aten.schema().arguments().size();
  if (route.overwrites) copy_before_write(torch::jit::peek(stack, 0, count).toTensor());
  if (!interceptor.is_on_duty()) return pass_on(stack);
  const Arguments arguments = torch::jit::last(stack, count);
  const auto has_record = [](const IValue& x) { return x.isTensor() && stabilize::has_record(x.toTensor()); };
  const Following which = interceptor.follows(
      std::ranges::any_of(arguments[0].isTensorList() ? arguments[0].toListRef() : arguments, has_record));
  const bool is_offered = interceptor.takes_call(nullptr, nullptr);
  if (!is_offered && which == Following::kNone && !is_watched()) return pass_on(stack);

  Stack of_torch;
  Tensors outputs = run_call(route, arguments, is_offered, which, [&] {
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

template <class... Parameters> bool any_tensor(auto holds, const Parameters&... arguments) {
  const auto test = [&]<class T>(const T& x) {
    if constexpr (std::is_same_v<T, Tensor>) return x.defined() && holds(x);
    if constexpr (std::is_same_v<T, at::TensorList> || std::is_same_v<T, at::ITensorListRef>)
      return std::any_of(x.begin(), x.end(), holds);
    return false;
  };
  return (test(arguments) || ...);
}

template <size_t k> const Tensor* tensor_at(const auto&... arguments) {
  if constexpr (k < sizeof...(arguments)) {
    const auto& x = std::get<k>(std::tie(arguments...));
    if constexpr (std::is_same_v<decltype(x), const Tensor&>) return &x;
  }
  return nullptr;
}

// Boxing the arguments would slow a cheap op, even with no patch on. So that waits until there is something to do.
template <class Result, class... Parameters> torch::CppFunction unboxed_as(Interceptor interceptor) {
  const auto aten = interceptor.route.aten.typed<Result(Parameters...)>();
  return torch::CppFunction([interceptor, aten](DispatchKeySet keys, Parameters... arguments) -> Result {
    const Route& route = interceptor.route;
    const auto pass_on = [&]() -> Result {
      Result result = aten.redispatch(interceptor.onward(keys), arguments...);
      if constexpr (std::is_convertible_v<Result, Tensor>) {
        if (route.has_pole) note_pole(result);
      }
      return result;
    };
    if constexpr (std::is_reference_v<Result>) copy_before_write(std::get<0>(std::tie(arguments...)));
    if (!interceptor.is_on_duty()) return pass_on();
    // offer() would say the same, but most calls come from a backward pass.
    const auto is_differentiated = [](const Tensor& x) { return is_recorded(x) || has_tangent(x); };
    const bool is_offered =
        interceptor.takes_call(tensor_at<0>(arguments...), tensor_at<1>(arguments...)) &&
        (route.changes != Changes::kGradients || route.is_layer || any_tensor(is_differentiated, arguments...));
    const Following which = interceptor.follows(any_tensor(stabilize::has_record, arguments...));
    if (!is_offered && which == Following::kNone && !is_watched()) return pass_on();
    if constexpr (std::is_convertible_v<Result, Tensor>) {
      Tensors outputs = run_call(route, {IValue(arguments)...}, is_offered, which, [&] { return Tensors{pass_on()}; });
      if constexpr (std::is_reference_v<Result>) {
        return std::get<0>(std::tie(arguments...));
      } else {
        return std::move(outputs[0]);
      }
    } else {
      Stack stack{IValue(arguments)...};
      run_boxed(interceptor, keys, stack);
      return c10::impl::PopResult<Result>::call(stack);
    }
  });
}

template <class... Rest> torch::CppFunction unboxed(Interceptor interceptor) {
  return interceptor.route.overwrites ? unboxed_as<Tensor&, Tensor&, const Rest&...>(interceptor)
                                      : unboxed_as<Tensor, const Tensor&, const Rest&...>(interceptor);
}

// The kernel for the one of these ops that the route has, if any.
template <class... Ops> std::optional<torch::CppFunction> unboxed_among(Interceptor interceptor) {
  std::optional<torch::CppFunction> kernel;
  const auto make = [&]<class Result, class... Parameters>(Result (*)(Parameters...)) {
    kernel = unboxed_as<Result, Parameters...>(interceptor);
  };
  ((interceptor.route.aten.operator_name() == c10::OperatorName(Ops::name, Ops::overload_name) ? make(&Ops::call)
                                                                                               : void()),
   ...);
  return kernel;
}

torch::CppFunction kernel_for(Interceptor interceptor) {
  const c10::FunctionSchema& schema = interceptor.route.aten.schema();
  std::string types = schema.returns().size() == 1 ? "" : "several:";
  for (const c10::Argument& argument : schema.arguments()) types += argument.type()->str() + " ";
  if (types == "Tensor ") return unboxed<>(interceptor);
  if (types == "Tensor Tensor ") return unboxed<Tensor>(interceptor);
  if (types == "Tensor Scalar ") return unboxed<c10::Scalar>(interceptor);
  if (types == "Tensor Tensor Scalar ") return unboxed<Tensor, c10::Scalar>(interceptor);
  if (types == "Tensor Scalar Scalar ") return unboxed<c10::Scalar, c10::Scalar>(interceptor);
  using namespace at::_ops;
  std::optional<torch::CppFunction> common =
      unboxed_among<select_int, slice_Tensor, diagonal, view, _unsafe_view, _reshape_alias, unsqueeze, squeeze_dim,
                    squeeze_dims, expand, transpose_int, permute, split_Tensor, split_with_sizes, unbind_int, cat,
                    stack, index_select, gather, at::_ops::clone, _to_copy, sum, sum_dim_IntList, mean, mean_dim,
                    where_self, clamp, gelu, _softmax, _log_softmax, linalg_vector_norm, mse_loss, cross_entropy_loss,
                    scaled_dot_product_attention, linalg_cholesky_ex, cholesky_solve>(interceptor);
  return common ? std::move(*common) : boxed(interceptor.key, std::bind_front(run_boxed, interceptor));
}

}  // namespace eager

void push_outputs(const Route& route, Tensors outputs, Stack& stack) {
  auto next = outputs.begin();
  for (const c10::Argument& declared : route.aten.schema().returns()) {
    declared.type()->kind() == c10::TypeKind::IntType ? stack.emplace_back(next->item<int64_t>())
                                                      : stack.emplace_back(std::move(*next));
    ++next;
  }
}

torch::CppFunction eager_kernel(c10::DispatchKey key, const Route& route) {
  return torch::dispatch(key, eager::kernel_for({route, key}));
}

}  // namespace gradops::ops::patch
