// A formula as a tree. It is elementwise in most places, but may also have sums, views and matrix functions, which a
// graph cannot. The patterns of the identities are terms too.
#pragma once

#include "ops/graph/symbol.h"
#include "ops/patch/stabilize/record.h"

namespace gradops::ops::stabilize {

class Term;
struct TermNode;
using Terms = std::vector<Term>;

// What a node computes. Without `compute` or `expansion`, that is the rule of its name.
struct Head {
  template <class... Rest> Term operator()(const Rest&... arguments) const;

  const char* name;
  Tensor (*compute)(const Tensors& arguments, const TermNode& node) = nullptr;
  // It is made only when a graph is built, and must use all its arguments whole.
  Term (*expansion)(const Terms& arguments) = nullptr;
};

// The dimensions of a reduction.
struct Dims {
  c10::DimVector dims;  // from the end, rising
  bool keepdim = true, is_mean = false;
  int64_t rank = 0;  // of the operand
};

struct TermNode {
  const Head* head;
  Terms arguments;
  double number = 0;  // of a number, or which variable of a pattern it is
  Dims along;
  const Record* call = nullptr;  // of a head that needs the call's other arguments
  // The tensor that has this value. Evaluation takes it, and does not look at the arguments, if it is `is_held`.
  const Operand* operand = nullptr;
  bool is_held = false, is_saved = false;  // the latter by torch's own op, so that no model may overwrite it
  bool (*accepts)(const Term&) = nullptr;  // of a variable
};

// Its constructors move numeric factors outwards, so that one pattern matches all multiples of a formula.
class Term {
 public:
  Term(double number);
  explicit Term(TermNode node) : node_(std::make_shared<TermNode>(std::move(node))) {}

  const TermNode* operator->() const { return node_.get(); }
  const TermNode& operator*() const { return *node_; }
  const Term& operator[](size_t k) const { return node_->arguments[k]; }
  bool is(const Head& head) const { return node_->head == &head; }
  bool is_number() const;

  // The same call on other arguments.
  Term with(Terms arguments) const;
  // c and x, for c x. The factor is 1 for any other term.
  std::pair<double, Term> factored() const;
  // Whether `holds` for it or for a term within it, not counting those within a held one.
  bool has(c10::function_ref<bool(const Term&)> holds) const;

 private:
  std::shared_ptr<const TermNode> node_;
};

Term apply(const Head& head, Terms arguments, Dims along = {}, const Record* call = nullptr);
template <class... Rest> Term Head::operator()(const Rest&... arguments) const {
  return apply(*this, {Term(arguments)...});
}

Term operator+(const Term& a, const Term& b);
Term operator*(const Term& a, const Term& b);
Term operator/(const Term& a, const Term& b);
inline Term operator-(const Term& a) { return -1 * a; }
inline Term operator-(const Term& a, const Term& b) { return a + -b; }

// Decides whether two terms have the same value.
struct Comparison {
  bool operator()(const Term& a, const Term& b);

  bool is_hopeful = false;  // takes any two tensors for the same, to learn whether a formula can ever match
  std::vector<Edge> twins;  // the histories of different tensors that it has found equal
};

namespace heads {

// Leaves.
inline const Head number{"number"}, tensor{"tensor"}, variable{"variable"};
// Rules.
inline const Head abs{"abs"}, acos{"acos"}, add{"add"}, atanh{"atanh"}, cos{"cos"}, cosh{"cosh"}, div{"div"},
    equals{"_equal"}, erf{"erf"}, erfc{"erfc"}, exp{"exp"}, expm1{"expm1"}, flat{"_flat"}, hypot{"hypot"},
    is_less{"_less"}, log{"log"}, log1mexp{"log1mexp"}, log1p{"log1p"}, log_cosh{"log_cosh"}, log_ndtr{"log_ndtr"},
    log_sigmoid{"log_sigmoid"}, logaddexp{"logaddexp"}, logit{"logit"}, mul{"mul"}, ndtr{"ndtr"}, pow{"pow"},
    sigmoid{"sigmoid"}, sin{"sin"}, sinc{"sinc"}, softplus{"softplus"}, sqrt{"sqrt"}, square{"square"}, tanh{"tanh"},
    to_half{"_to_float16"}, where{"_select"}, xlogy{"xlogy"};
// The value of its argument, with no derivative.
inline const Head detach{"detach"};
// Of a formula as written, a mask, the stable form and a weight. It has that form's value where the mask holds, and
// everywhere its slope times the weight.
inline const Head rescued{"rescued"};
// Its argument, which no identity may rewrite again.
extern const Head as_is;
// The slope of tanh.
inline const Head sech_squared{"sech_squared"};
// (e^x - 1) / x, e^x - 1 - x and sin(x) / x.
extern const Head exprel, exp_remainder, sine_ratio;
// Along dimensions. Those that reduce also take means.
extern const Head sum, logsumexp, norm, cumsum, logcumsumexp, softmax, log_softmax, normalize, angle_between;
// The recorded call again: an op that only selects, repeats or reorders entries, and any other.
extern const Head move, var, cosine_similarity, det, bce, left_vectors, right_vectors, matrix_product;
extern const Head std_of_var, log_abs_det, sign_of_det, bce_with_logits, polar_factor;

}  // namespace heads

// An elementwise term, in the current Builder. `input` gives the symbols of the parts that it is not to look into.
graph::Symbol symbol_of(const Term& term, c10::function_ref<std::optional<graph::Symbol>(const Term&)> input);

// Fuses each run of elementwise nodes into one graph. `input` gives the tensor of a held node.
Tensor evaluate(const Term& term, at::ScalarType type, c10::function_ref<Tensor(const TermNode&)> input);

// The recorded call, on these operands.
Tensor run_again(const Record& call, const Tensors& operands);

}  // namespace gradops::ops::stabilize
