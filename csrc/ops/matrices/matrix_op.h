// Ops on batches of matrices, in float32 or float64. The batch dimensions broadcast.
//
// A slot's shape has a letter or a digit for each of its last dimensions: "nn" is a square matrix, "nk" any matrix, "n"
// and "3" are vectors, and "" is a number. A letter stands for the same size wherever it occurs. In an output,
// "<" is the lesser of m and n. So are "M" and "N", unless the option `full_matrices` makes them m and n.
#pragma once

#include "all_matrices.h"
#include "ops/autograd/function.h"

namespace gradops::ops::matrices {

inline const Slot kInfo{"info", "", at::kInt};
// As LAPACK packs and stores them.
inline const Slot kLu{"lu", "nn", {}, Slot::kByColumns}, kPivots{"pivots", "n", at::kInt};

struct Method {
  int algorithm;
  bool takes_any_size, takes_any_shape, runs_singly;
  int by_columns;
  // The ATen fallback for sizes over kLargestSize. If it returns no tensors, the kernel runs instead. If it is null,
  // such sizes are an error.
  Tensors (*large)(const Call&);
  // If the last output is kInfo: the error message for a non-zero info.
  const char* failure;
  // An extra shape check, for constraints that the slots' letters cannot express.
  void (*check)(const Call&);
};

inline Method checking(Method method, void (*check)(const Call&)) { return method.check = check, method; }

template <class Algorithm> Method by(Tensors (*large)(const Call&) = nullptr, const char* failure = nullptr) {
  Method method{kernels::matrices::AllAlgorithms::index_of<Algorithm>(),
                std::is_base_of_v<kernels::matrices::AnySize, Algorithm>,
                std::is_base_of_v<kernels::matrices::AnyShape, Algorithm>,
                std::is_base_of_v<kernels::matrices::RunsSingly, Algorithm>,
                0,
                large,
                failure};
  if constexpr (requires { Algorithm::kByColumns; }) method.by_columns = Algorithm::kByColumns;
  return method;
}

// For an op that only serves large sizes.
inline Method without_kernel(Tensors (*large)(const Call&)) { return {.algorithm = -1, .large = large}; }

// Defines the private op `_matrices_<name>(operands, options)`. An op that can fail also gets `<name>_or_raise`, which
// synchronises to check `info`. Its first option is the name to show in the error.
void define(torch::Library& library, Op op, Method method, Derivative derivative = {});

// Defines the public ops `<name>` and `<name>_backward`. They check each operand whose slot has a shape, and compute
// half types in float32. Without `function` they call the private op of that name, and copy its slots.
void define_public(torch::Library& library, Op op, Function function = {});

const KernelOp& op_named(std::string_view name);
inline Tensors call(const std::string& name, Stack arguments) { return op_named(name).call(std::move(arguments)); }

// A call of the private op `name`, or if `raises` of `<name>_or_raise`, with the caller's title for the error.
KernelCall fallible_call(const Call& caller, bool raises, const std::string& name, Stack arguments);

// Raises unless each operand has the shape of its slot.
void check_shapes(const Call& call);

inline bool is_small(const Tensor& x) {
  return x.sym_size(-2) <= kernels::matrices::kLargestSize && x.sym_size(-1) <= kernels::matrices::kLargestSize;
}

// Whether an algorithm of RunsSingly beats LAPACK on these square matrices, which are not small.
bool suits_single_kernel(const Tensor& x);

}  // namespace gradops::ops::matrices
