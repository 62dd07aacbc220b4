// Questions about the state of autograd, and the state in which derivatives run.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/edge.h>
#include <torch/csrc/autograd/variable.h>

#include "ops/core/batched_tensors.h"
#include "ops/core/layout.h"

namespace gradops::ops::inline autograd {

// The only level of forward mode: torch.func nests it by wrapping tensors instead.
constexpr uint64_t kLevel = 0;

inline bool has_tangent(const Tensor& x) { return x._fw_grad(kLevel).defined(); }
inline bool is_recorded(const Tensor& x) { return x.requires_grad() && at::GradMode::is_enabled(); }

// Whether this is the forward pass of a custom Function, which turns forward mode off.
inline bool is_in_function() {
  return !c10::AutogradState::get_tls_state().get_fw_grad_mode() && !c10::InferenceMode::is_enabled();
}

inline bool is_within_transform() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode) ||
         c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

// Whether torch.compile, or the like, is tracing a graph for its back end.
inline bool is_compiling() {
  return c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FUNCTIONAL).has_value();
}

// Whether a dispatch mode is on, other than those with which torch traces.
inline bool has_user_mode() {
  using Modes = c10::impl::TorchDispatchModeTLS;
  using enum c10::impl::TorchDispatchModeKey;
  if (!c10::impl::dispatch_mode_enabled()) return false;
  const auto is_on = [](auto key) { return Modes::get_mode(key).has_value(); };
  return Modes::stack_len() > is_on(FAKE) + is_on(PROXY) + is_on(FUNCTIONAL);
}

// Whether x is a subclass or a wrapper, whose memory is not its value.
inline bool is_wrapped(const Tensor& x) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kWrappers{Python,  Functionalize, FuncTorchBatched, FuncTorchGradWrapper,
                                          Batched, Negative,      ZeroTensor};
  return x.key_set().has_any(kWrappers);
}

// Whether code may use the memory of x directly: no subclass, transform, mode or tracer has to see an op on it.
inline bool is_plain(const Tensor& x) {
  return is_dense(x) && !is_wrapped(x) && !c10::impl::dispatch_mode_enabled() && !is_within_transform() &&
         !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
}

// So that a machine without a GPU can test what the patch does on one.
inline std::atomic<bool> takes_all_devices_for_gpus = false;

inline bool is_on_gpu(const Tensor& x) {
  return x.is_cuda() || takes_all_devices_for_gpus.load(std::memory_order_relaxed);
}

// Whether its numbers can also be read now, with no wait for a device.
inline bool is_readable(const Tensor& x) { return x.is_cpu() && !is_on_gpu(x) && is_plain(x); }

// Whether nothing will differentiate a backward pass on these tensors, so that a kernel with no derivative may do it.
inline bool is_final_backward(std::initializer_list<Tensor> tensors) {
  return !is_within_transform() && std::none_of(tensors.begin(), tensors.end(), [](const Tensor& x) {
    const bool may_need_grad = x.requires_grad() || at::isBatchedTensor(x);  // which hides it
    return (may_need_grad && at::GradMode::is_enabled()) || has_tangent(x);
  });
}

// Gives `copy` the gradient of x, with no node between them. x has no tangent.
inline Tensor with_history_of(const Tensor& x, Tensor copy) {
  if (is_recorded(x)) torch::autograd::impl::set_gradient_edge(copy, torch::autograd::impl::gradient_edge(x));
  return copy;
}

inline Tensor copy_without_node(const Tensor& x) {
  if (has_tangent(x)) return x.clone();
  return with_history_of(x, [&] {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return x.clone();
  }());
}

// While it lives, ops keep all digits of their type, whatever the model has asked for.
struct FullPrecision {
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
  at::NoTF32Guard no_tf32;
};

}  // namespace gradops::ops::inline autograd
