#include "ops/pointwise/overlap.h"

#include "ops/core/layout.h"

namespace gradops::ops::pointwise {
namespace {

std::pair<const char*, const char*> bytes_spanned(const Tensor& x) {
  int64_t last = 0;
  for (int64_t d = 0; d < x.dim(); ++d) last += (x.size(d) - 1) * x.stride(d);
  const auto* first = static_cast<const char*>(x.const_data_ptr());
  return {first, first + (last + 1) * x.element_size()};
}

}  // namespace

// There is no overlap if each stride steps over all that the smaller ones span.
bool may_overlap_itself(const Tensor& x) {
  if (x.is_contiguous_or_false()) return false;
  const c10::SymIntArrayRef sizes = x.sym_sizes(), strides = x.sym_strides();
  for (int64_t d = 0; d < x.dim(); ++d) {
    if (equal(sizes[d], 1)) continue;
    c10::SymInt spanned = 0;
    for (int64_t other = 0; other < x.dim(); ++other) {
      if (other != d && !less(strides[d], strides[other])) spanned += (sizes[other] - 1) * strides[other];
    }
    if (!less(spanned, strides[d])) return true;
  }
  return false;
}

bool may_overlap_in_part(const Tensor& x, const Tensor& y) {
  if (x.device() != y.device() || x.numel() == 0) return false;
  const auto [x_begin, x_end] = bytes_spanned(x);
  const auto [y_begin, y_end] = bytes_spanned(y);
  if (x_end <= y_begin || y_end <= x_begin) return false;
  return x_begin != y_begin || x.sizes() != y.sizes() || x.strides() != y.strides() || x.dtype() != y.dtype();
}

}  // namespace gradops::ops::pointwise
