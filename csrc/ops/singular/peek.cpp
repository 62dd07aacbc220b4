#include "ops/singular/peek.h"

#include <ATen/EmptyTensor.h>

#include "backends/cpu/run.h"
#include "ops/autograd/modes.h"
#include "ops/core/call.h"
#include "ops/core/registration.h"

namespace gradops::ops::singular {
namespace {

template <class Float, class Bits> backends::cpu::MagnitudeRange range_in(Magnitudes range) {
  const auto shifted = [](double x) { return Bits(std::bit_cast<Bits>(Float(x)) << 1); };
  const Bits first = std::isnan(range.from) ? shifted(math::kInfinity) + 2 : shifted(range.from);
  return {sizeof(Bits), first, Bits((std::isnan(range.to) ? ~Bits{1} : shifted(range.to)) - first)};
}

backends::cpu::MagnitudeRange range_for(const Tensor& x, Magnitudes range) {
  const at::ScalarType type = x.scalar_type();
  return type == at::kFloat    ? range_in<float, uint32_t>(range)
         : type == at::kDouble ? range_in<double, uint64_t>(range)
         : type == at::kHalf   ? range_in<at::Half, uint16_t>(range)
                               : range_in<at::BFloat16, uint16_t>(range);
}

// Its elements, with no gaps between them.
GRADOPS_RARE Tensor packed(const Tensor& x) {
  const c10::impl::ForceDispatchKeyGuard no_modes(c10::default_included_set,
                                                  c10::autograd_dispatch_keyset | c10::autocast_dispatch_keyset);
  return x.contiguous();
}

bool is_traced() {
  using Modes = c10::impl::TorchDispatchModeTLS;
  using enum c10::impl::TorchDispatchModeKey;
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer) ||
         (c10::impl::dispatch_mode_enabled() && (Modes::get_mode(PROXY) || Modes::get_mode(FAKE)));
}

bool can_peek_directly(const Tensor& x) {
  return x.is_cpu() && (!is_on_gpu(x) || x.unsafeGetTensorImpl()->is_wrapped_number()) && !is_wrapped(x) &&
         is_dense(x) && has_memory(x) && !is_traced();
}

constexpr c10::DispatchKeySet kTransformed{c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper};

// Only an op sees through the wrappers of torch.func. Its result would be wrapped again, so it leaves that here.
std::optional<c10::OperatorHandle> unwrap_op;
thread_local Tensor unwrapped;
thread_local bool is_constant;

void unwrap(c10::DispatchKey key, Stack& stack) {
  using enum c10::DispatchKey;
  if (const auto* batched = at::functorch::maybeGetBatchedImpl(stack.back().toTensor()))
    stack.back() = Tensor(batched->value()), is_constant = false;
  const Tensor& x = stack.back().toTensor();
  is_constant &= !x.requires_grad() && !has_tangent(x);
  if (key == CompositeExplicitAutograd || !x.key_set().has_any(kTransformed)) {
    if (can_peek_directly(x)) unwrapped = x;
    return stack.pop_back();
  }
  const c10::impl::ExcludeDispatchKeyGuard below(key == Autograd ? c10::autograd_dispatch_keyset
                                                                 : c10::DispatchKeySet(key));
  unwrap_op->callBoxed(stack);
}

template <bool kGathers> void copy_entries(const Tensor& whole, c10::IntArrayRef places, const Tensor& vector) {
  const auto copy = [&]<class Word>(Word) {
    Word *const all = static_cast<Word*>(const_cast<void*>(whole.const_data_ptr())),
                *next = static_cast<Word*>(vector.data_ptr());
    for (const int64_t place : places) kGathers ? * next++ = all[place] : all[place] = *next++;
  };
  const int64_t size = whole.element_size();
  size == 4 ? copy(uint32_t{}) : size == 8 ? copy(uint64_t{}) : size == 2 ? copy(uint16_t{}) : copy(uint8_t{});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  using enum c10::DispatchKey;
  unwrap_op = declare(library, "_unwrap(Tensor x) -> ()");
  for (const c10::DispatchKey key : {CompositeExplicitAutograd, Autograd, FuncTorchBatched})
    library.impl("_unwrap", boxed(key, [key](c10::DispatchKeySet, Stack& stack) { unwrap(key, stack); }));
}

Tensor peek(const Tensor& x, bool only_constant) {
  if (can_peek_directly(x)) return x;
  if (!x.is_cpu() || !x.key_set().has_any(kTransformed) || c10::impl::dispatch_mode_enabled()) return {};
  const c10::impl::ExcludeDispatchKeyGuard no_subclass(c10::python_ks);
  Stack stack{x};
  is_constant = true;
  unwrap_op->callBoxed(stack);
  const Tensor inner = std::exchange(unwrapped, Tensor());
  return only_constant && !is_constant ? Tensor() : inner;
}

std::optional<bool> has_entry(const Tensor& x, Magnitudes range) {
  if (!can_peek_directly(x)) {
    const Tensor inner = peek(x);
    return inner.defined() ? has_entry(inner, range) : std::nullopt;
  }
  if (!x.is_non_overlapping_and_dense()) return has_entry(packed(x), range);
  return backends::cpu::has_magnitude(range_for(x, range), x.const_data_ptr(), x.numel());
}

std::optional<std::vector<int64_t>> find_entries(const Tensor& x, Magnitudes range, size_t most) {
  const backends::cpu::MagnitudeRange bits = range_for(x, range);
  constexpr int64_t kBlock = 2048;
  std::vector<int64_t> places;
  for (int64_t begin = 0, found[kBlock]; begin < x.numel(); begin += kBlock) {
    const int64_t end = std::min(begin + kBlock, x.numel());
    places.insert(places.end(), found,
                  found + backends::cpu::list_magnitudes(bits, x.const_data_ptr(), begin, end, found));
    if (places.size() > most) return std::nullopt;
  }
  return places;
}

Tensor gather_entries(const Tensor& x, c10::IntArrayRef places) {
  const Tensor vector = at::detail::empty_cpu({std::ssize(places)}, x.scalar_type());
  return copy_entries</*kGathers=*/true>(x, places, vector), vector;
}

void scatter_entries(const Tensor& vector, c10::IntArrayRef places, const Tensor& x) {
  copy_entries</*kGathers=*/false>(x, places, vector);
}

}  // namespace gradops::ops::singular
