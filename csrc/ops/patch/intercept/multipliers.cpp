#include "ops/patch/intercept/multipliers.h"

#include <ATen/Parallel.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/mm.h>

#include <chrono>

#include "backends/cpu/run.h"
#include "ops/autograd/modes.h"
#include "ops/patch/routes/python.h"

// torch exports this, and ships no header for it. It is null if a release drops it, and large products then stay in
// torch.
namespace at::native {
[[gnu::weak]] TORCH_API void mkldnn_matmul(const Tensor& a, const Tensor& b, const Tensor& result, float beta,
                                           float alpha);
}

namespace gradops::ops::patch {
namespace multiplying {

// In multiplications for each thread. From here on oneDNN's blocking beats ours, and one call repays the millisecond
// that it takes to generate the code for a new shape.
constexpr int64_t kLargeWork = 1 << 27;
// MKL either nearly ties, or uses vectors half as wide. The margin keeps noise from deciding.
constexpr double kLeastGain = 1.5;

template <class T> void in_own_kernel(const Factors& x, const Tensor& result) {
  using Product = backends::cpu::Product<T>;
  const auto matrix = [](const Tensor& y) -> typename Product::Matrix {
    const auto step = [&](int64_t dim) { return y.dim() < -dim || y.size(dim) == 1 ? 0 : y.stride(dim); };
    return {y.const_data_ptr<T>(), step(-2), step(-1)};
  };
  const int64_t n = x.b.size(-1);
  backends::cpu::run(Product{matrix(x.a), matrix(x.b), x.addend ? matrix(*x.addend) : typename Product::Matrix{},
                             result.mutable_data_ptr<T>(), n, x.a.size(-2), x.a.size(-1), n},
                     x.a.dim() > 2 ? x.a.size(0) : 1, x.a.stride(0), x.b.stride(0));
}

void in_onednn(const Factors& x, const Tensor& result) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  if (x.addend) result.copy_(*x.addend);
  at::native::mkldnn_matmul(x.a, x.b, result, /*beta=*/x.addend != nullptr, /*alpha=*/1);
}

// On matrices of that size for each thread. oneDNN's environment variables can lower its precision, so the results are
// compared too.
bool beats_torch(Multiplier multiplier, int64_t n) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  const c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks);
  const Tensor b = at::linspace(1, 2, n * n, at::kFloat).view({n, n}), a = b.repeat({at::get_num_threads(), 1});
  const Tensor ours = at::empty_like(a);
  Tensor theirs = at::empty_like(a);
  double least[2] = {math::kInfinity, math::kInfinity};
  for (int run = 0; run < 16; ++run) {
    const auto start = std::chrono::steady_clock::now();
    run % 2 ? multiplier({a, b}, ours)
            : void(at::_ops::mm_out::redispatch(c10::DispatchKeySet(c10::DispatchKey::CPU), a, b, theirs));
    least[run % 2] =
        std::min(least[run % 2], std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return least[0] > kLeastGain * least[1] && at::allclose(theirs, ours, /*rtol=*/n * 0x1p-26, /*atol=*/0);
}

bool is_own_kernel_better() {
  static const bool is_better = at::hasMKL() && beats_torch(in_own_kernel<float>, 128);
  return is_better || multiplies_anywhere.load(std::memory_order_relaxed);
}

bool is_onednn_better() {
  static const bool is_better = [] {
    try {
      return at::native::mkldnn_matmul && at::hasMKLDNN() && at::hasMKL() && beats_torch(in_onednn, 256);
    } catch (const c10::Error&) {  // torch refuses on a CPU that lacks bfloat16, where the two libraries tie anyway
      return false;
    }
  }();
  return is_better;
}

// Any other strides than a matrix's two usual ones cost oneDNN a copy.
bool suits_onednn(const Factors& x, int64_t m, int64_t k, int64_t n) {
  const auto is_usual = [](const Tensor& y) {
    return y.is_non_overlapping_and_dense() && (y.dim() == 2 || y.stride(0) == y.size(1) * y.size(2));
  };
  return x.a.scalar_type() == at::kFloat && std::min({m, k, n}) >= 16 && m * k * n >= 1 << 21 &&
         (n >= 64 || is_usual(x.a)) && (m >= 64 || is_usual(x.b));
}

// benchmarks/products.py shows where these bounds lie.
bool suits_own_kernel(const Factors& x, int64_t m, int64_t k, int64_t n) {
  if (x.addend && n > 1 && (x.addend->dim() == 0 || x.addend->size(-1) == 1 || x.addend->stride(-1) != 1)) return false;
  if (x.a.dim() == 2 && m * k * n <= 1024 && n <= 64) return true;  // the call is most of the time
  if (m == 1 || n == 1 || m * k * n < 512) return false;            // BLAS has other code for those
  if (n > 64) return k >= (m >= 16 ? 8 : 16);  // or it would be bound by its writes, a panel at a time
  return n >= 16 || (m >= 16 && (n > 3 || k <= 64 || x.b.stride(-1) == 1));  // b is then padded one by one
}

// At a lower precision torch itself calls oneDNN.
bool settings_allow() {
  const at::Context& torch = at::globalContext();
  const at::Float32Precision precision = torch.float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL);
  return torch.userEnabledMkldnn() && !torch.deterministicAlgorithms() && !torch.deterministicMkldnn() &&
         (precision == at::Float32Precision::NONE || precision == at::Float32Precision::IEEE);
}

}  // namespace multiplying

Multiplier multiplier_for(const Factors& x) {
  using namespace multiplying;
  if (x.a.numel() == 0 || x.b.numel() == 0) return nullptr;
  const int64_t m = x.a.size(-2), k = x.a.size(-1), n = x.b.size(-1);
  if (double(x.a.numel()) * n >= double(kLargeWork) * at::get_num_threads() && suits_onednn(x, m, k, n))
    return settings_allow() && is_onednn_better() ? in_onednn : nullptr;
  if (!suits_own_kernel(x, m, k, n) || !settings_allow() || !is_own_kernel_better()) return nullptr;
  return x.a.scalar_type() == at::kFloat ? in_own_kernel<float> : in_own_kernel<double>;
}

}  // namespace gradops::ops::patch
