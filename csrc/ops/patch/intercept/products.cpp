#include "ops/patch/intercept/products.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/mm.h>
#include <torch/csrc/autograd/function.h>

#include <chrono>
#include <numeric>
#include <set>
#include <shared_mutex>

#include "ops/autograd/modes.h"
#include "ops/patch/intercept/offer.h"

// torch exports this, and ships no header for it. It is null if a release drops it, and all products then stay in
// torch.
namespace at::native {
[[gnu::weak]] TORCH_API void mkldnn_matmul(const Tensor& a, const Tensor& b, const Tensor& result, float beta,
                                           float alpha);
}

namespace gradops::ops::patch {
namespace products {

using c10::DispatchKey, c10::DispatchKeySet;

// In multiplications for each thread. Below the first, oneDNN's 10 us of overhead undo its gain. Above the second, one
// call gains the millisecond that oneDNN takes to generate the code for a new shape.
constexpr int64_t kLeastWork = 1 << 21, kWorkThatPaysAtOnce = 1 << 27;
// The libraries either tie, or one has vectors twice as wide. The margin keeps noise from deciding.
constexpr double kLeastGain = 1.3;

// glibc asks a freed block for up to 96 bytes more than an aligned request takes. Without the spare bytes, the next
// layer's activation could not reuse a product's memory, and a deep network would take up to twice as much.
Tensor allocate(c10::IntArrayRef shape) {
  const int64_t count = c10::multiply_integers(shape);
  const Tensor result = at::detail::empty_cpu({count + 32}, at::kFloat);
  result.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  result.storage().set_nbytes(count * sizeof(float));
  return result;
}

// `addend` is null, or broadcasts to the result.
Tensor in_onednn(const Tensor& a, const Tensor& b, const Tensor* addend) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  c10::DimVector shape(a.sizes());
  shape.back() = b.size(-1);
  const Tensor result = allocate(shape);
  if (addend) result.copy_(*addend);
  at::native::mkldnn_matmul(a, b, result, /*beta=*/addend != nullptr, /*alpha=*/1);
  return result;
}

// Measured once. oneDNN's environment variables can lower its precision, so the results are compared too.
bool is_onednn_better() {
  static const bool is_better = [] {
    if (!at::native::mkldnn_matmul || !at::hasMKLDNN() || !at::hasMKL()) return false;
    const at::AutoDispatchBelowADInplaceOrView guard;
    const c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks);
    constexpr int64_t n = 256;
    const Tensor b = at::linspace(1, 2, n * n, at::kFloat).view({n, n}), a = b.repeat({at::get_num_threads(), 1});
    try {
      in_onednn(b, b, nullptr);
    } catch (const c10::Error&) {  // torch refuses on a CPU that lacks bfloat16, where the two libraries tie anyway
      return false;
    }
    Tensor results[2];
    double least[2] = {math::kInfinity, math::kInfinity};
    for (int run = 0; run < 12; ++run) {
      const auto start = std::chrono::steady_clock::now();
      results[run % 2] =
          run % 2 ? in_onednn(a, b, nullptr) : at::_ops::mm::redispatch(DispatchKeySet(DispatchKey::CPU), a, b);
      least[run % 2] =
          std::min(least[run % 2], std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return least[0] > kLeastGain * least[1] && at::allclose(results[0], results[1], /*rtol=*/n * 0x1p-26, /*atol=*/0);
  }();
  return is_better;
}

// The smaller shapes for which oneDNN may generate code. A shape keeps its verdict, since the list only grows, and so a
// product gives the same bits each time. Many shapes that have sizes in common come from a size that changes.
class Shapes {
 public:
  using Shape = std::array<int64_t, 5>;  // the batch, the three sizes, and the form of the call

  bool admits(const Shape& shape) {
    if (const std::shared_lock lock(mutex_); known_.contains(shape) || !has_room_for(shape))
      return known_.contains(shape);
    const std::lock_guard lock(mutex_);
    return known_.insert(shape), true;
  }

 private:
  bool has_room_for(const Shape& shape) const {
    if (known_.size() >= kMost) return false;
    int with_it[4] = {}, with_the_others[4] = {};
    for (const Shape& other : known_) {
      const int equal =
          std::transform_reduce(shape.begin(), shape.end(), other.begin(), 0, std::plus(), std::equal_to());
      for (int k = 0; k < 4 && other.back() == shape.back(); ++k) {
        with_it[k] += other[k] == shape[k] && shape[k] > 1, with_the_others[k] += other[k] != shape[k] && equal == 4;
        if (with_it[k] >= kMostWithOneSize || with_the_others[k] >= kMostButOneSize) return false;
      }
    }
    return true;
  }

  // Half of oneDNN's cache; more layers than a model has kinds of; and the batch sizes of training and validation.
  static constexpr int kMost = 512, kMostWithOneSize = 24, kMostButOneSize = 6;
  std::set<Shape> known_;
  std::shared_mutex mutex_;
};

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

// What MKL's time amounts to in multiplications, or 0 where oneDNN gains nothing. A product with a size under 16 is
// bound by memory, except where MKL has no vector code for it: in a batch, or for a narrow b in row-major order. Those
// take as long as a size of 32 would. Other strides than a matrix's two usual ones cost a copy.
int64_t work_of(const Tensor& a, const Tensor& b) {
  const int64_t batch = a.dim() > 2 ? a.size(0) : 1, m = a.size(-2), k = a.size(-1), n = b.size(-1);
  const auto is_usual = [](const Tensor& x) {
    return x.is_non_overlapping_and_dense() && (x.dim() == 2 || x.stride(0) == x.size(1) * x.size(2));
  };
  std::array sizes{m, k, n};
  std::ranges::sort(sizes);
  if (sizes[1] < 16 || (n < 64 && !is_usual(a)) || (m < 64 && !is_usual(b))) return 0;
  if (sizes[0] >= 16) return m * k * n >= 1 << 15 ? batch * m * k * n : 0;
  const bool lacks_vectors = batch > 1 ? sizes[0] == 1 && sizes[2] > 16 : n == sizes[0] && n > 1 && b.is_contiguous();
  return lacks_vectors ? batch * sizes[1] * sizes[2] * 32 : 0;
}

bool can_multiply(const Tensor& a, const Tensor& b, const Tensor* addend, int64_t rank) {
  return a.dim() == rank && b.dim() == rank && a.size(-1) == b.size(-2) && (rank == 2 || a.size(0) == b.size(0)) &&
         (!addend || at::is_expandable_to(addend->sizes(), {a.size(0), b.size(1)}));
}

bool is_plain_float(const Tensor& x) {
  return x.scalar_type() == at::kFloat && x.is_cpu() && is_dense(x) && !is_wrapped(x) && has_memory(x);
}

// At a lower precision torch itself calls oneDNN.
bool settings_allow() {
  const at::Context& torch = at::globalContext();
  const at::Float32Precision precision = torch.float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL);
  return torch.userEnabledMkldnn() && !torch.deterministicAlgorithms() && !torch.deterministicMkldnn() &&
         (precision == at::Float32Precision::NONE || precision == at::Float32Precision::IEEE);
}

// Undefined if the product is left to torch.
Tensor try_product(const Tensor& a, const Tensor& b, const Tensor* addend, int64_t rank) {
  static Shapes& shapes = *new Shapes;
  static const size_t op = std::ranges::find(table().ops, "mm", &RoutedOp::name) - table().ops.begin();
  const bool is_patched = !is_idle() && !settings_in_force().words.empty();
  const auto left = [&](Fate fate) { return is_patched ? count_call(op, fate) : void(), Tensor(); };
  if (is_patched ? !settings_in_force().routes[op] : !routed_nodes.has_running()) return left(Fate::kNotChosen);
  if (!is_plain_float(a) || !is_plain_float(b) || (addend && !is_plain_float(*addend)))
    return left(Fate::kOtherTensors);
  const int64_t work = can_multiply(a, b, addend, rank) ? work_of(a, b) / at::get_num_threads() : 0;
  if (work < kLeastWork || !settings_allow() || !is_onednn_better()) return left(Fate::kOtherArguments);
  const int form = (a.stride(-1) == 1) + 2 * (b.stride(-1) == 1) + 4 * !addend;
  if (work < kWorkThatPaysAtOnce &&
      !shapes.admits({rank > 2 ? a.size(0) : 1, a.size(-2), a.size(-1), b.size(-1), form}))
    return left(Fate::kOtherArguments);
  if (at::GradMode::is_enabled() && (a.requires_grad() || b.requires_grad())) routed_nodes.add_latest();
  if (is_patched) count_call(op, Fate::kRouted);
  return in_onednn(a, b, addend);
}

constexpr DispatchKeySet kAfterSelect(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);

bool may_take(DispatchKeySet keys) { return (keys & kAfterSelect).highestPriorityTypeId() == DispatchKey::CPU; }

Tensor mm(DispatchKeySet keys, const Tensor& a, const Tensor& b) {
  Tensor result = may_take(keys) ? try_product(a, b, nullptr, 2) : Tensor();
  return result.defined() ? result : at::_ops::mm::redispatch(keys & kAfterSelect, a, b);
}

// It takes the place of the kernel that routes small matrices in inference mode.
torch::CppFunction bmm_kernel() {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::bmm", "");
  const auto for_inference =
      std::make_shared<c10::SafeKernelFunction>(op.getComputedKernelForDispatchKey(DispatchKey::BackendSelect));
  return torch::CppFunction([=](DispatchKeySet keys, const Tensor& a, const Tensor& b) -> Tensor {
    if (Tensor result = may_take(keys) ? try_product(a, b, nullptr, 3) : Tensor(); result.defined()) return result;
    if (!c10::InferenceMode::is_enabled()) return at::_ops::bmm::redispatch(keys & kAfterSelect, a, b);
    Stack stack{a, b};
    return for_inference->callBoxed(op, keys, &stack), std::move(stack[0]).toTensor();
  });
}

Tensor addmm(DispatchKeySet keys, const Tensor& bias, const Tensor& a, const Tensor& b, const c10::Scalar& beta,
             const c10::Scalar& alpha) {
  const auto is_one = [](const c10::Scalar& x) {
    return !x.isSymbolic() && !x.isBoolean() && !x.isComplex() && x.equal(1);
  };
  Tensor result = may_take(keys) && is_one(beta) && is_one(alpha) ? try_product(a, b, &bias, 2) : Tensor();
  return result.defined() ? result : at::_ops::addmm::redispatch(keys & kAfterSelect, bias, a, b, beta, alpha);
}

}  // namespace products

// Below autograd, modes and transforms, all of which still see torch's op.
void add_for_products(torch::Library& library) {
  library.impl("mm", torch::dispatch(c10::DispatchKey::BackendSelect, TORCH_FN(products::mm)));
  library.impl("bmm", torch::dispatch(c10::DispatchKey::BackendSelect, products::bmm_kernel()));
  library.impl("addmm", torch::dispatch(c10::DispatchKey::BackendSelect, TORCH_FN(products::addmm)));
}

}  // namespace gradops::ops::patch
