// Operators for a class E that is a constant or the result of rules. E::value(name, arguments) applies a rule.
#pragma once

#include <optional>

namespace gradops::ops::graph {

template <class E> class Arithmetic {
 public:
  bool is_constant() const { return constant_.has_value(); }
  bool is_zero() const { return constant_ == 0; }
  double constant() const { return constant_.value(); }

  friend E operator-(const E& a) { return a.is_constant() ? -a.constant() : E::value("neg", {a}); }
  friend E operator+(const E& a, const E& b) {
    if (a.is_zero() || b.is_zero()) return a.is_zero() ? b : a;
    return a.is_constant() && b.is_constant() ? a.constant() + b.constant() : E::value("add", {a, b, 1});
  }
  friend E operator-(const E& a, const E& b) {
    if (b.is_zero()) return a;
    return a.is_constant() && b.is_constant() ? a.constant() - b.constant() : E::value("sub", {a, b, 1});
  }
  friend E operator*(const E& a, const E& b) {
    if (a.is_constant() && b.is_constant()) return a.constant() * b.constant();
    const std::optional<E> merged = a.is_constant() ? E::merge_factor(a, b) : std::nullopt;
    return merged ? *merged : E::value("mul", {a, b});
  }
  friend E operator/(const E& a, const E& b) {
    return a.is_constant() && b.is_constant() ? a.constant() / b.constant() : E::value("div", {a, b});
  }
  // a b, and 0 wherever a is: the zero rule.
  friend E chain(const E& a, const E& b) {
    if (a.is_zero() || b.is_zero()) return 0;
    if (b.constant_ == 1) return a;
    if (a.constant_ == 1) return b;
    const std::optional<E> merged = E::merge_factor(a, b);
    return merged ? *merged : E::value("_times", {a, b});
  }

  // E may have a better way to compute a product with x.
  static std::optional<E> merge_factor(const E& /*factor*/, const E& /*x*/) { return std::nullopt; }

 protected:
  Arithmetic() = default;
  explicit Arithmetic(double constant) : constant_(constant) {}

 private:
  std::optional<double> constant_;
};

}  // namespace gradops::ops::graph
