// Elementwise functions that are made of rules. The derivative of one is another.
//
// An op names a formula by its text, which stored programs may therefore hold:
//   2; tanh 0 $1; tanh 1 $0 $1; mul 0 $2 $3; return $3 $4
// That is the count of inputs, the steps, and the outputs. A step is a rule, a pass, and the arguments of that pass.
// The inputs and then the steps are numbered from $0.
#pragma once

#include <map>
#include <mutex>

#include "ops/pointwise/symbol.h"

namespace gradops::ops::pointwise {

class Formula {
 public:
  // A derivative takes some of the directions, numbered from 0, and some of the formula's inputs, numbered from here.
  static constexpr size_t kFirstInput = 32;

  struct Derived {
    std::shared_ptr<const Formula> formula;
    std::vector<size_t> sources;
  };

  // Raises for a bad text. Recent formulas are remembered.
  static std::shared_ptr<const Formula> parse(const std::string& text);
  explicit Formula(const std::string& text);

  // `given` has a bit for each output with a gradient. The result has an output for each bit of `wanted`.
  const Derived& gradients(int given, int wanted) const { return derived(given, wanted); }
  // `given` has a bit for each input with a tangent.
  const Derived& tangents(int given) const { return derived(given, 0); }

  // A bit for each input that these outputs read. The others get no gradient from them, and not one of zeros.
  int read_by(int given) const;

  IValue text;
  std::vector<Symbol> inputs, steps, outputs;  // each output is a step of its own
  // None if it is too long for one.
  std::optional<kernels::pointwise::Program> program;
  bool needs_double = false;

 private:
  const Derived& derived(int given, int wanted) const;

  std::vector<int> read_by_output_;
  mutable std::mutex mutex_;
  mutable std::map<std::pair<int, int>, Derived> derived_;
};

// Appends a space and a number, as a formula's text has it.
void append_number(std::string& text, double number);

}  // namespace gradops::ops::pointwise
