#include "ops/patch/intercept/products.h"

#include <ATen/Parallel.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/mm.h>
#include <torch/csrc/autograd/function.h>

#include <chrono>
#include <set>
#include <shared_mutex>

#include "ops/autograd/modes.h"
#include "ops/patch/intercept/offer.h"

namespace gradops::ops::patch {
namespace products {

using c10::DispatchKey, c10::DispatchKeySet;

// In multiplications for each thread. Below the first, oneDNN's 10 us of overhead undo its gain. Above the second, one
// call gains the millisecond that oneDNN takes to generate the code for a new shape.
constexpr int64_t kLeastWork = 1 << 21, kWorkThatPaysAtOnce = 1 << 27;
// Thinner products are bound by memory. Each operand is packed or transposed first, and must be used often enough.
constexpr int64_t kLeastSize = 16;
// The libraries either tie, or one has vectors twice as wide. The margin keeps noise from deciding.
constexpr double kLeastGain = 1.3;

// torch's copy of a transposed matrix takes as long as the product of a thin one.
Tensor row_major(const Tensor& x) {
  if (x.is_contiguous()) return x;
  static const auto& times = pointwise::rule_op(pointwise::rule_named("mul"), rules::kForward, pointwise::kScalarY);
  Tensors copy{at::empty(x.sizes(), x.options())};
  times.run(Call(times, {x, 1}), copy);
  return copy[0];
}

// Null if torch was built without oneDNN.
const std::optional<c10::OperatorHandle>& linear_op() {
  static const auto op = c10::Dispatcher::singleton().findSchema({"mkldnn::_linear_pointwise", ""});
  return op;
}

Tensor in_onednn(const Tensor& a, const Tensor& b, const IValue& bias) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  Stack stack{row_major(a), b.t(), bias, "none", c10::List<std::optional<c10::Scalar>>(), ""};
  linear_op()->redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
  return std::move(stack[0]).toTensor();
}

// Measured once. oneDNN's environment variables can lower its precision, so the results are compared too.
bool is_onednn_better() {
  static const bool is_better = [] {
    if (!linear_op()) return false;
    const at::AutoDispatchBelowADInplaceOrView guard;
    const c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks);
    constexpr int64_t n = 256;
    const Tensor b = at::linspace(1, 2, n * n, at::kFloat).view({n, n}), a = b.repeat({at::get_num_threads(), 1});
    Tensor results[2];
    double least[2] = {math::kInfinity, math::kInfinity};
    for (int run = 0; run < 12; ++run) {
      const auto start = std::chrono::steady_clock::now();
      results[run % 2] = run % 2 ? in_onednn(a, b, {}) : at::_ops::mm::redispatch(DispatchKeySet(DispatchKey::CPU), a, b);
      least[run % 2] = std::min(least[run % 2], std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return least[0] > kLeastGain * least[1] && at::allclose(results[0], results[1], /*rtol=*/n * 0x1p-26, /*atol=*/0);
  }();
  return is_better;
}

// The smaller shapes for which oneDNN may generate code. A shape keeps its verdict, since the list only grows, and so a
// product gives the same bits each time. Many shapes that have sizes in common come from a size that changes.
class Shapes {
 public:
  using Shape = std::array<int64_t, 4>;  // the three sizes, and the form of the call

  bool admits(const Shape& shape) {
    if (const std::shared_lock lock(mutex_); known_.contains(shape) || !has_room_for(shape)) return known_.contains(shape);
    const std::lock_guard lock(mutex_);
    return known_.insert(shape), true;
  }

 private:
  bool has_room_for(const Shape& shape) const {
    if (known_.size() >= kMost) return false;
    for (int k = 0; k < 3; ++k) {
      int with_it = 0, with_the_others = 0;
      for (const Shape& other : known_) {
        if (other[3] != shape[3]) continue;
        with_it += other[k] == shape[k];
        with_the_others += other[(k + 1) % 3] == shape[(k + 1) % 3] && other[(k + 2) % 3] == shape[(k + 2) % 3];
      }
      if (with_it >= kMostWithOneSize || with_the_others >= kMostWithTwoSizes) return false;
    }
    return true;
  }

  // Half of oneDNN's cache; more layers than a model has kinds of; and the batch sizes of training and validation.
  static constexpr int kMost = 512, kMostWithOneSize = 24, kMostWithTwoSizes = 6;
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

bool is_large(const Tensor& a, const Tensor& b) {
  return a.dim() == 2 && b.dim() == 2 && a.size(1) == b.size(0) && std::min({a.size(0), a.size(1), b.size(1)}) >= kLeastSize &&
         a.numel() >= kLeastWork * at::get_num_threads() / b.size(1);
}

bool is_plain_float(const Tensor& x) { return x.scalar_type() == at::kFloat && x.is_cpu() && is_dense(x) && !is_wrapped(x) && has_memory(x); }

// At a lower precision torch itself calls oneDNN.
bool settings_allow() {
  const at::Context& torch = at::globalContext();
  const at::Float32Precision precision = torch.float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL);
  return torch.userEnabledMkldnn() && !torch.deterministicAlgorithms() && !torch.deterministicMkldnn() &&
         (precision == at::Float32Precision::NONE || precision == at::Float32Precision::IEEE);
}

// Undefined if the product is left to torch. `bias` is null, or is added.
Tensor try_product(const Tensor& a, const Tensor& b, const Tensor* bias) {
  static Shapes& shapes = *new Shapes;
  static const size_t op = std::ranges::find(table().ops, "mm", &RoutedOp::name) - table().ops.begin();
  const bool is_patched = !is_idle.load(std::memory_order_relaxed) && !settings_in_force().words.empty();
  const auto left = [&](Fate fate) { return is_patched ? count_call(op, fate) : void(), Tensor(); };
  if (is_patched ? !settings_in_force().routes[op] : !routed_nodes.has_running()) return left(Fate::kNotChosen);
  if (!is_plain_float(a) || !is_plain_float(b) || (bias && !is_plain_float(*bias))) return left(Fate::kOtherTensors);
  if (!is_large(a, b) || !(b.is_contiguous() || (b.stride(0) == 1 && b.stride(1) == b.size(0))) ||
      (bias && (bias->sizes() != c10::IntArrayRef{b.size(1)} || !bias->is_contiguous())) || !settings_allow() || !is_onednn_better())
    return left(Fate::kOtherArguments);
  if (a.numel() < kWorkThatPaysAtOnce * at::get_num_threads() / b.size(1) &&
      !shapes.admits({a.size(0), a.size(1), b.size(1), b.is_contiguous() + 2 * !bias}))
    return left(Fate::kOtherArguments);
  if (at::GradMode::is_enabled() && (a.requires_grad() || b.requires_grad())) routed_nodes.add_latest();
  if (is_patched) count_call(op, Fate::kRouted);
  return in_onednn(a, b, bias ? IValue(*bias) : IValue());
}

constexpr DispatchKeySet kAfterSelect(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);

bool may_take(DispatchKeySet keys) { return (keys & kAfterSelect).highestPriorityTypeId() == DispatchKey::CPU; }

Tensor mm(DispatchKeySet keys, const Tensor& a, const Tensor& b) {
  Tensor result = may_take(keys) ? try_product(a, b, nullptr) : Tensor();
  return result.defined() ? result : at::_ops::mm::redispatch(keys & kAfterSelect, a, b);
}

Tensor addmm(DispatchKeySet keys, const Tensor& bias, const Tensor& a, const Tensor& b, const c10::Scalar& beta, const c10::Scalar& alpha) {
  const auto is_one = [](const c10::Scalar& x) { return !x.isSymbolic() && !x.isBoolean() && !x.isComplex() && x.equal(1); };
  Tensor result = may_take(keys) && is_one(beta) && is_one(alpha) ? try_product(a, b, &bias) : Tensor();
  return result.defined() ? result : at::_ops::addmm::redispatch(keys & kAfterSelect, bias, a, b, beta, alpha);
}

}  // namespace products

// Below autograd, modes and transforms, all of which still see torch's op.
void add_for_products(torch::Library& library) {
  library.impl("mm", torch::dispatch(c10::DispatchKey::BackendSelect, TORCH_FN(products::mm)));
  library.impl("addmm", torch::dispatch(c10::DispatchKey::BackendSelect, TORCH_FN(products::addmm)));
}

}  // namespace gradops::ops::patch
