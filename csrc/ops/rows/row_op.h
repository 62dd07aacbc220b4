// Ops that work along some dimensions. A row is the elements that share their position in all other dimensions.
#pragma once

#include <torch/library.h>

#include "all_rows.h"
#include "ops/core/kernel_op.h"

namespace gradops::ops::rows {

// An operand or an output has rows, or one number for each row. The first operand has rows.
inline Slot row(const char* name) { return {name, "r"}; }
inline Slot number(const char* name, std::optional<at::ScalarType> type = {}) { return {name, "", type}; }

struct Method {
  int algorithm;
  bool scans = false;
  // Runs before the kernel, on real tensors. It may raise, or return the outputs in the kernel's place.
  Tensors (*first)(const Call&) = nullptr;
};

template <class Algorithm>
constexpr Method kAlgorithm{kernels::rows::AllAlgorithms::index_of<Algorithm>(),
                            std::is_base_of_v<kernels::rows::Scanning, Algorithm>};

// Defines the private op `_rows_<name>(operands, int[] dims, bool keepdim, options)`. `dims` are negative and
// ascending, so a leading batch dimension changes nothing. `keepdim` applies to every number() slot.
void define(torch::Library& library, Op op, Method method, Derivative derivative = {});

// Defines the public ops `<name>` and `<name>_backward`, with the operands and outputs of the private op of that name.
// The options are `dim` (an int or a list), perhaps `keepdim`, and any of the private op's. Another private op may
// serve the half types.
void define_public(torch::Library& library, Op op, const char* for_halves = nullptr);

const KernelOp& op_named(std::string_view name);

// A public op's `dim`, as the private op takes it. As in torch, None or an empty list means all dimensions.
c10::DimVector read_dims(const std::string& title, const IValue& dim, int64_t rank);

}  // namespace gradops::ops::rows
