// Looks at the numbers of a tensor, where that costs no wait for a device and no tracer would record the answer.
#pragma once

#include "ops/core/op.h"

namespace gradops::ops::singular {

// The tensor on the CPU that holds the numbers of x, beneath the wrappers of torch.func. Undefined if there is none.
// With `only_constant`, also if any transform differentiates or batches it.
Tensor peek(const Tensor& x, bool only_constant = false);

// From `from` up to `to`, both included. If `from` is the larger, the range goes on through NaN and 0.
struct Magnitudes {
  double from, to;
};
constexpr Magnitudes kZero{0, 0}, kInfinite{math::kInfinity, math::kInfinity}, kNotFinite{math::kInfinity, math::kNan},
    kNan{math::kNan, math::kNan}, kNotZero{0x1p-14, math::kNan};  // from the least number that every type holds

// Whether an entry of a float tensor has such a magnitude. None if it cannot be peeked at.
std::optional<bool> has_entry(const Tensor& x, Magnitudes range);

// The places of those entries in a readable, contiguous tensor. None if there are over `most`.
std::optional<std::vector<int64_t>> find_entries(const Tensor& x, Magnitudes range, size_t most);
// Between the entries of such a tensor and a vector. torch's ops would take microseconds to begin.
Tensor gather_entries(const Tensor& x, c10::IntArrayRef places);
void scatter_entries(const Tensor& vector, c10::IntArrayRef places, const Tensor& x);

}  // namespace gradops::ops::singular
