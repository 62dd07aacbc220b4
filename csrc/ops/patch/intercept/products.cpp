#include "ops/patch/intercept/products.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>
#include <torch/csrc/autograd/function.h>

#include "ops/autograd/modes.h"
#include "ops/patch/intercept/multipliers.h"
#include "ops/patch/intercept/offer.h"
#include "ops/patch/routes/saved.h"

namespace gradops::ops::patch {
namespace products {

using c10::DispatchKey, c10::DispatchKeySet;

// glibc asks a freed block for up to 96 bytes more than an aligned request takes. Without the spare bytes, the next
// layer's activation could not reuse a product's memory, and a deep network would take up to twice as much.
Tensor allocate(c10::IntArrayRef shape, at::ScalarType type) {
  const int64_t count = c10::multiply_integers(shape);
  if (count < 1 << 12) return at::detail::empty_cpu(shape, type);
  const Tensor result = at::detail::empty_cpu({count + 32}, type);
  result.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  result.storage().set_nbytes(result.nbytes());
  return result;
}

// The latest nodes that a routed product has made, so that their backward passes are routed after the block too.
class RoutedNodes {
 public:
  void add_latest() {
    const uint64_t number = at::sequence_number::peek() - 1;
    slot(number) = key(at::RecordFunction::currentThreadId(), number);
  }
  bool has_running() {
    const auto node = torch::autograd::get_current_node();
    return node && slot(node->sequence_nr()) == key(node->thread_id(), node->sequence_nr());
  }

 private:
  static uint64_t key(uint64_t thread, uint64_t number) { return thread << 48 ^ number; }
  std::atomic<uint64_t>& slot(uint64_t number) { return keys_[number % keys_.size()]; }

  std::array<std::atomic<uint64_t>, 1 << 15> keys_;
};
RoutedNodes routed_nodes;

bool can_multiply(const Factors& x, int64_t rank) {
  const Tensor &a = x.a, &b = x.b;
  return a.dim() == rank && b.dim() == rank && a.size(-1) == b.size(-2) && (rank == 2 || a.size(0) == b.size(0)) &&
         (!x.addend || at::is_expandable_to(x.addend->sizes(), {a.size(0), b.size(1)}));
}

bool is_ordinary(const Tensor* x, at::ScalarType type) {
  return !x || (x->scalar_type() == type && x->is_cpu() && is_dense(*x) && !is_wrapped(*x) && has_memory(*x));
}

bool can_take_result(const Tensor& out, c10::IntArrayRef shape, const Factors& x) {
  return out.sizes() == shape && out.is_contiguous() && !out.is_alias_of(x.a) && !out.is_alias_of(x.b) &&
         !(x.addend && out.is_alias_of(*x.addend));
}

constexpr DispatchKeySet kAfterSelect(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);

// Undefined if the product is left to torch. Inductor's code passes `out`.
Tensor try_product(DispatchKeySet keys, const Factors& x, int64_t rank, const Tensor* out = nullptr) {
  static const size_t op = std::ranges::find(table().ops, "mm", &RoutedOp::name) - table().ops.begin();
  if (out) copy_before_write(*out);
  if ((keys & kAfterSelect).highestPriorityTypeId() != DispatchKey::CPU) return {};
  const Settings* settings = is_idle() ? nullptr : &settings_in_force();
  const bool is_patched = settings && !settings->words.empty();
  const auto left = [&](Fate fate) { return is_patched ? count_call(op, fate) : void(), Tensor(); };
  if (is_patched ? !settings->routes[op] : !routed_nodes.has_running()) return left(Fate::kNotChosen);
  const at::ScalarType type = x.a.scalar_type();
  if (!is_full_precision(x.a) || !is_ordinary(&x.a, type) || !is_ordinary(&x.b, type) || !is_ordinary(x.addend, type) ||
      !is_ordinary(out, type))
    return left(Fate::kOtherTensors);
  const Multiplier multiplier = can_multiply(x, rank) ? multiplier_for(x) : nullptr;
  if (!multiplier) return left(Fate::kOtherArguments);
  c10::DimVector shape(x.a.sizes());
  shape.back() = x.b.size(-1);
  if (out && !can_take_result(*out, shape, x)) return left(Fate::kOtherArguments);
  // Compiled code runs within an autograd.Function.
  if (out ? is_in_function() : is_recorded(x.a) || is_recorded(x.b)) routed_nodes.add_latest();
  if (is_patched) count_call(op, Fate::kRouted);
  const Tensor result = out ? *out : allocate(shape, type);
  multiplier(x, result);
  return result;
}

Tensor mm(DispatchKeySet keys, const Tensor& a, const Tensor& b) {
  Tensor result = try_product(keys, {a, b}, 2);
  return result.defined() ? result : at::_ops::mm::redispatch(keys & kAfterSelect, a, b);
}

template <class Op, int kRank> Tensor& into(DispatchKeySet keys, const Tensor& a, const Tensor& b, Tensor& out) {
  return try_product(keys, {a, b}, kRank, &out).defined() ? out : Op::redispatch(keys & kAfterSelect, a, b, out);
}

// It takes the place of the kernel that routes small matrices in inference mode.
torch::CppFunction bmm_kernel() {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::bmm", "");
  const auto for_inference =
      std::make_shared<c10::SafeKernelFunction>(op.getComputedKernelForDispatchKey(DispatchKey::BackendSelect));
  return torch::CppFunction([=](DispatchKeySet keys, const Tensor& a, const Tensor& b) -> Tensor {
    if (Tensor result = try_product(keys, {a, b}, 3); result.defined()) return result;
    if (!c10::InferenceMode::is_enabled()) return at::_ops::bmm::redispatch(keys & kAfterSelect, a, b);
    Stack stack{a, b};
    return for_inference->callBoxed(op, keys, &stack), std::move(stack[0]).toTensor();
  });
}

bool is_one(const c10::Scalar& x) { return !x.isSymbolic() && !x.isBoolean() && !x.isComplex() && x.equal(1); }

Tensor addmm(DispatchKeySet keys, const Tensor& bias, const Tensor& a, const Tensor& b, const c10::Scalar& beta,
             const c10::Scalar& alpha) {
  Tensor result = is_one(beta) && is_one(alpha) ? try_product(keys, {a, b, &bias}, 2) : Tensor();
  return result.defined() ? result : at::_ops::addmm::redispatch(keys & kAfterSelect, bias, a, b, beta, alpha);
}

Tensor& addmm_into(DispatchKeySet keys, const Tensor& bias, const Tensor& a, const Tensor& b, const c10::Scalar& beta,
                   const c10::Scalar& alpha, Tensor& out) {
  if (is_one(beta) && is_one(alpha) && try_product(keys, {a, b, &bias}, 2, &out).defined()) return out;
  return copy_before_write(out), at::_ops::addmm_out::redispatch(keys & kAfterSelect, bias, a, b, beta, alpha, out);
}

}  // namespace products

// Below autograd, modes and transforms, all of which still see torch's op.
void add_for_products(torch::Library& library) {
  using namespace products;
  const auto add = [&](const char* name, auto&& kernel) {
    library.impl(name, torch::dispatch(DispatchKey::BackendSelect, std::move(kernel)));
  };
  add("mm", TORCH_FN(products::mm)), add("mm.out", TORCH_FN((into<at::_ops::mm_out, 2>)));
  add("bmm", bmm_kernel()), add("bmm.out", TORCH_FN((into<at::_ops::bmm_out, 3>)));
  add("addmm", TORCH_FN(products::addmm)), add("addmm.out", TORCH_FN(addmm_into));
}

}  // namespace gradops::ops::patch
