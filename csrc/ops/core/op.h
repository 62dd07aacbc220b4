// The descriptor that every op has. The generic code reads it, and never asks for an op by name.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string>
#include <vector>

#include "rules/rule.h"

// For the functions that every call passes. Between torch's ops they start with cold caches, so they are kept together,
// with their helpers inlined.
#define GRADOPS_HOT [[gnu::hot, gnu::flatten, gnu::noinline]]
// For a helper of theirs that few calls need.
#define GRADOPS_RARE [[gnu::noinline]]

namespace gradops::ops::inline core {

using at::Tensor;
using c10::IValue;
using rules::Autocast;
using torch::jit::Stack;
using Arguments = c10::ArrayRef<IValue>;  // an op's operands, and then its options
using Tensors = c10::SmallVector<Tensor, 4>;

// An operand or an output.
struct Slot {
  const char* name;
  // The dimensions that do not broadcast, a letter each. The kind of op says what they mean.
  const char* shape = "";
  std::optional<at::ScalarType> type;                                     // if it does not have the type of the call
  enum Storage { kByRows, kByColumns, kAsOptionSays } storage = kByRows;  // that option is `by_columns`
  bool is_python_number = false;

  bool has_gradient() const { return !type || at::isFloatingType(*type); }
};

struct Call;

struct Op {
  std::string name, overload;
  std::vector<Slot> operands, outputs;
  std::string options;  // as a schema spells them
  Autocast autocast = Autocast::kNone;
  // The op, usually of ATen, that takes complex operands. It gets the options that it has a name for.
  std::string for_complex;
  // Computes the one output with ATen's ops, while a user's dispatch mode is watching. The autograd node stays ours,
  // so a checkpoint saves the same tensors with the mode and without.
  Tensor (*for_modes)(const Call&) = nullptr;
  bool may_wait = false;  // for a GPU, so that a compiler must leave it out of its CUDA graphs
  bool promotes = true;   // else the operands must have one float type
  bool keeps_integers = false;
  bool takes_halves = true;
  bool is_linear_in_first = false;  // of its operands
  std::string title;                // every error starts with it
  std::optional<c10::OperatorHandle> handle;

  std::string full_name() const { return overload.empty() ? name : name + "." + overload; }
  // The part of the schema that follows the name.
  std::string signature() const;

  const std::vector<c10::Argument>& declared() const { return handle->schema().arguments(); }
  size_t arity() const { return options.empty() ? operands.size() : declared().size(); }
  Arguments arguments_on(const Stack& stack) const { return torch::jit::last(stack, arity()); }
  // Null if the op has no option of that name.
  const IValue* find_option(std::string_view wanted, Arguments arguments) const;
  // Counts the operands, and then the outputs.
  size_t slot_named(std::string_view wanted) const;

  // Adds the default of each option that is left out.
  void complete(Stack& arguments) const;
};

// Whether x is exactly a T, which must be a class of this library. Unlike == on types, it never compares their names.
template <class T> bool is_a(const auto& x) { return &typeid(x) == &typeid(T); }

Tensors tensors_of(Arguments values);
// Calls the op of gradops with that full name.
Tensors call_public(const char* name, Stack arguments);

}  // namespace gradops::ops::inline core
