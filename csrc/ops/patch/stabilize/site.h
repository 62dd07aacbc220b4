// One call of an ATen op, as the steps see it. A step may give its result forms, and may complete a formula.
#pragma once

#include <map>

#include "ops/patch/stabilize/form.h"

namespace gradops::ops::stabilize {

// None if this overload has no argument of that name.
IValue argument_named(const c10::OperatorHandle& op, Arguments arguments, std::string_view name);

// The words for a formula, and the op of gradops that computes it.
struct Name {
  const char *formula, *cure;
};

// A form of the argument at some position.
struct Part {
  size_t position;
  const Form& form;
};
using Parts = std::initializer_list<Part>;

struct Completion {
  Name name;
  Lazy value;
  std::shared_ptr<const Provenance> provenance;
};

struct StepsOfOp;

class Site {
 public:
  Site(const c10::OperatorHandle& op, const StepsOfOp& steps, Arguments arguments, bool is_ordinary, bool keeps_calls)
      : op(op), steps(steps), arguments(arguments), is_ordinary(is_ordinary), keeps_calls_(keeps_calls) {}

  const Tensor& tensor(size_t k) const { return arguments[k].toTensor(); }
  IValue find(std::string_view name) const { return argument_named(op, arguments, name); }
  // A finite Python number, or a 0-d tensor that acts as one.
  std::optional<double> number(size_t k) const;
  // The argument itself, as an input of the formula. Ask before the form that uses it is given.
  Lazy input(size_t k, bool copies = false);

  // The result has this form. It was made of these parts, and of the other arguments as inputs.
  void give(Form form, Parts parts = {}, size_t output = 0);
  // The result is this value, unless one of the parts may not be gone round. Returns whether it is.
  bool complete(Name name, Lazy value, Parts parts);

  const c10::OperatorHandle& op;
  const StepsOfOp& steps;
  const Arguments arguments;
  const bool is_ordinary;  // no subclass, transform, mode or tracer has to see the ops

  // What the steps have found.
  struct Output {
    std::shared_ptr<Mark> mark;
    Forms forms;
  };
  c10::SmallVector<Output, 1> outputs;
  std::optional<Completion> completion;
  std::optional<TensorIdentity> multiple;
  int depth = 0;

 private:
  std::shared_ptr<const Input> hold(const Tensor& x);
  std::shared_ptr<const Provenance> provenance_from(Parts parts, size_t output, bool holds_inputs);

  const bool keeps_calls_;
  c10::SmallVector<std::pair<const void*, std::shared_ptr<const Input>>, 2> held_;
};

using Step = void (*)(Site&);

struct StepsOfOp {
  std::vector<Step> all;
  bool has_source = false;
  bool is_mean = false, is_matrix_product = false;
  std::optional<double> exponent;  // of a power that has it in its name
};

// By the overloads of ATen's ops, as "name" or "name.overload". Each file of steps adds its own.
class Steps {
 public:
  // The step is skipped unless one of the first two arguments has a form.
  void add(std::initializer_list<const char*> overloads, Step step);
  // This one may also begin a formula.
  void add_source(std::initializer_list<const char*> overloads, Step step);

  std::map<std::string, StepsOfOp> of_overload;
};

void add_sources(Steps& steps);
void add_moves(Steps& steps);
void add_affine_steps(Steps& steps);
void add_log_space_steps(Steps& steps);
void add_square_steps(Steps& steps);
void add_quotient_steps(Steps& steps);
void add_geometry_steps(Steps& steps);

// The overloads that several files have steps for.
#define GRADOPS_SUMS "sum", "sum.dim_IntList", "mean", "mean.dim"
#define GRADOPS_POWERS "pow.Tensor_Scalar", "square", "sqrt", "rsqrt", "reciprocal"

// Of one of GRADOPS_POWERS.
std::optional<double> exponent_of(const Site& site);

// The dimensions of a call that reduces its first argument.
struct Reduction {
  explicit Reduction(const Site& site);
  // Runs a row op of gradops along them.
  E operator()(const char* name, const E& x, bool keeps_dimensions) const;

  c10::DimVector dims;  // from the end, rising
  bool keepdim;
  c10::SymDimVector sizes, kept_sizes;  // of the argument, and of the result if it keeps its dimensions
  c10::SymInt divisor = 1;              // of a mean

  // The divisor to the power p, or its logarithm, for use with `like`.
  E power_of_divisor(double p, const E& like) const;
  E log_of_divisor(const E& like) const;
};

inline E rule(const char* name, std::vector<E> arguments) { return E::value(name, std::move(arguments)); }
inline Lazy lazy_rule(const char* name, Lazy x) {
  return lazily([name](const E& y) { return rule(name, {y}); }, std::move(x));
}
inline E times(double factor, const E& x) { return factor == 1 ? x : x * factor; }

}  // namespace gradops::ops::stabilize
