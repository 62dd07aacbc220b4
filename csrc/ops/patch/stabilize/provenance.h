// The inputs of a formula, and the calls that lead from them to a tensor.
#pragma once

#include "ops/patch/stabilize/mark.h"
#include "ops/pointwise/expression.h"

namespace gradops::ops::stabilize {

using E = pointwise::Expression;

// Names a tensor, or a multiple of one, without holding it. Equal views of one tensor have the same identity.
struct TensorIdentity {
  uint64_t serial;
  int64_t version = 0;
  bool requires_grad = false;
  at::ScalarType type = at::kFloat;
  std::vector<c10::SymInt> place;  // of a view
  std::optional<double> factor;    // of a multiple

  bool is_multiple_of(const TensorIdentity& other) const;
  bool operator==(const TensorIdentity& other) const { return factor == other.factor && is_multiple_of(other); }
};

// A tensor as it was when a formula read it.
struct Input {
  Tensor held;
  int64_t version;
  bool is_ordinary;
  std::optional<TensorIdentity> identity;  // only for audit(), whose replay uses one leaf for equal views
};

// One evaluation of a formula, on its own inputs or on replacements for them.
struct Evaluation {
  // `copies`: the original op did not save this input, so the model may overwrite it. The stable op then saves a copy.
  Tensor operator()(const Input& input, bool copies) const;

  at::ScalarType type;
  std::function<Tensor(const Input&)> replacement;
};

// A tensor that is computed only once a formula is complete. Unlike a std::function, it is cheap to copy.
class Lazy {
 public:
  Lazy() = default;
  template <std::invocable<const Evaluation&> F>
    requires(!std::is_same_v<F, Lazy>)
  Lazy(F make)
      : make_(std::make_shared<F>(std::move(make))),
        call_([](const void* f, const Evaluation& at) { return E((*static_cast<const F*>(f))(at)); }) {}

  E operator()(const Evaluation& at) const { return call_(make_.get(), at); }
  explicit operator bool() const { return make_ != nullptr; }

 private:
  std::shared_ptr<const void> make_;
  E (*call_)(const void*, const Evaluation&) = nullptr;
};

// f of the values of some Lazys.
template <class F, class... Parts> Lazy lazily(F f, Parts... parts) {
  return [=](const Evaluation& at) { return f(parts(at)...); };
}

struct Provenance {
  // An argument of the call: the result of an earlier one, or an input.
  struct Link {
    size_t position;
    std::shared_ptr<const Provenance> earlier;
    std::shared_ptr<const Input> input;
  };

  // Whether none of its tensors has since been overwritten, or got a hook.
  bool is_intact() const;
  void visit(c10::function_ref<void(const Provenance&)> visitor) const;
  // Reruns the calls as written. Only for audit(), under which `op` and `arguments` are recorded.
  Tensor replay(const Evaluation& at) const;

  std::shared_ptr<Mark> mark;  // of the result
  c10::SmallVector<Link, 1> links;
  int size = 1;  // in calls
  std::optional<c10::OperatorHandle> op;
  Stack arguments;
  size_t output = 0;
};

}  // namespace gradops::ops::stabilize
