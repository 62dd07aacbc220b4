#include "ops/fuse/formulas.h"

#include <map>
#include <numbers>

#include "ops/patch/stabilize/readings.h"
#include "ops/patch/stabilize/symptoms.h"
#include "ops/singular/poles.h"

namespace gradops::ops::fuse {
namespace matching {

using namespace stabilize;

constexpr int kMostNodes = 48;  // of a term, as for the patch's records

// A node of the tape that no pattern looks into. Its number tells it from the others.
const Head opaque{"opaque"};

// The rules that patterns are written in.
std::optional<Term> term_of_rule(const graph::Rule& rule, const Terms& x) {
  using namespace heads;
  static const auto* arithmetic = new std::map<std::string_view, Term (*)(const Terms&)>{
      {"add", [](const Terms& x) { return x[0] + x[2] * x[1]; }},
      {"sub", [](const Terms& x) { return x[0] - x[2] * x[1]; }},
      {"mul", [](const Terms& x) { return &*x[0] == &*x[1] ? square(x[0]) : x[0] * x[1]; }},
      {"neg", [](const Terms& x) { return -x[0]; }},
      {"reciprocal", [](const Terms& x) { return 1 / x[0]; }},
      {"rsqrt", [](const Terms& x) { return 1 / heads::sqrt(x[0]); }},
      {"log2", [](const Terms& x) { return heads::log(x[0]) * std::numbers::log2e; }},
      {"log10", [](const Terms& x) { return heads::log(x[0]) * std::numbers::log10e; }},
      {"_abs_flat_at_nan", [](const Terms& x) { return heads::abs(x[0]); }}};
  const std::string_view name = (rule.output_of ? *rule.output_of : rule).info.name;
  if (const auto found = arithmetic->find(name); found != arithmetic->end()) return found->second(x);
  for (const Head* head :
       {&heads::abs,  &heads::acos, &heads::atanh, &heads::cos, &heads::cosh,  &heads::div, &heads::erf,
        &heads::erfc, &heads::exp,  &heads::expm1, &heads::log, &heads::log1p, &logit,      &ndtr,
        &sigmoid,     &heads::sin,  &heads::sqrt,  &square,     &heads::tanh,  &where}) {
    if (head->name == name) return apply(*head, x);
  }
  return std::nullopt;
}

// Patterns take the operands of these as their variables.
bool begins_formula(const Term& x) {
  for (const Head* head : {&heads::exp, &heads::expm1, &heads::sigmoid, &heads::tanh, &heads::ndtr, &heads::cosh,
                           &heads::erf, &heads::erfc, &heads::cos, &heads::sin}) {
    if (x.is(*head)) return true;
  }
  return false;
}

bool has_function(const Term& x) {
  return begins_formula(x) || x.is(heads::square) || x.is(heads::log) ||
         std::ranges::any_of(x->arguments, has_function);
}

// Ordinary numbers do not show it.
bool is_rare(Symptom symptom) {
  using enum Symptom;
  return symptom == kLogOutOfRange || symptom == kRootOutOfRange || symptom == kDivisorOutOfRange || symptom == kNan;
}

}  // namespace matching

Formulas::Formulas(const Tape& tape, bool stabilizes)
    : tape_(tape),
      values_(tape.nodes.size(), -1),
      terms_(tape.nodes.size()),
      sizes_(tape.nodes.size()),
      treatments_(tape.values.size()) {
  using stabilize::Operand;
  for (size_t n = 0; n < tape.nodes.size(); ++n)
    operands_.push_back({n, is_number(tape.nodes[n]) ? Operand::kConstant : Operand::kDifferentiable});
  for (size_t k = 0; k < tape.values.size(); ++k) {
    const Value& value = tape.values[k];
    values_[value.node] = k;
    operands_[value.node].kind = value.type == at::kBool ? Operand::kBool
                                 : value.requires_grad   ? Operand::kDifferentiable
                                                         : Operand::kConstant;
  }
  for (size_t k = 0; k < tape.values.size(); ++k) {
    const Value& value = tape.values[k];
    const Term term = term_of(value.node, value.is_double);
    if (value.is_input) continue;
    guard_exact_slope(k);
    if (stabilizes && sizes_[value.node]) treat(k);
    if (stabilizes && value.is_passed_on && (is_positive(term) || is_sum_of_squares(term)))
      keep_formula(k, "a formula that may go on in the next op", /*is_last=*/false);
  }
}

Term Formulas::held(stabilize::TermNode term, int node) const {
  term.operand = &operands_[node], term.is_held = true;
  return Term(std::move(term));
}

Term Formulas::leaf(int node) const {
  const Node& own = tape_.nodes[node];
  return held({.head = &matching::opaque, .number = is_number(own) ? own.constant : node}, node);
}

Term Formulas::term_of(int node, bool is_double) {
  const Node& own = tape_.nodes[node];
  const Value* value = values_[node] >= 0 ? &tape_.values[values_[node]] : nullptr;
  if (value && !value->is_input && value->is_double != is_double) return leaf(node);
  if (terms_[node]) return *terms_[node];
  if (own.kind == Node::kConstant) return own.constant;

  std::optional<Term> term;
  int size = 1;
  if (const stabilize::Record* record = value && value->formula ? stabilize::record_of(value->tensor) : nullptr) {
    term = stabilize::term_of(*record, [](auto&) { return true; }, stabilize::Depth::kHopeful), size = record->size;
  } else if (own.rule) {
    stabilize::Terms arguments;
    for (const int argument : own.arguments)
      arguments.push_back(term_of(argument, is_double)), size += sizes_[argument];
    if (size > matching::kMostNodes) {  // a function may still begin a formula
      size = 1;
      for (size_t k = 0; k < arguments.size(); ++k)
        arguments[k] = arguments[k].is_number() ? arguments[k] : leaf(own.arguments[k]);
    }
    term = matching::term_of_rule(*own.rule, arguments);
    if (term && value && value->sum.summed) {
      stabilize::Dims along{.keepdim = !value->sum.dropped, .rank = value->rank};
      for (int64_t d = -value->rank; d < 0; ++d) {
        if (value->sum.summed >> (-1 - d) & 1) along.dims.push_back(d);
      }
      term = apply(stabilize::heads::sum, {arguments[0]}, along);  // a mean has the symptoms of a sum
    }
  } else if (own.kind == Node::kStopGradient && !value) {
    operands_[node].kind = stabilize::Operand::kConstant;
  }
  if (term && (*term).is_number()) term.reset();
  sizes_[node] = term ? size : 0;
  return *(terms_[node] = term ? held(**term, node) : leaf(node));
}

void Formulas::find_nodes(const Term& term, std::vector<int>& nodes) {
  if (term->is_held) return nodes.push_back(node_of(term));
  for (const Term& x : term->arguments) find_nodes(x, nodes);
}

void Formulas::treat(int k) {
  using namespace stabilize;
  const Value& value = tape_.values[k];
  const Node& own = tape_.nodes[value.node];
  const Term& written = *terms_[value.node];
  const auto only_scales = [&](int operand) { return tape_.scales(value.node, operand); };
  if (value.sum.summed || std::ranges::any_of(own.arguments, only_scales)) return;  // these complete nothing
  TermNode whole = *written;
  whole.operand = nullptr, whole.is_held = false;
  Comparison same;
  const std::optional<Rewrite> found = rewrite(Term(std::move(whole)), same);
  if (!found) return;

  const Identity& identity = *found->identity;
  bool has_leaf = false;
  const bool is_reachable = passes_wanted(value.node, {}, /*stops_at_leaves=*/false, has_leaf);
  const bool holds_everywhere =
      !(identity.flags & (Identity::kOnlyAtSymptoms | Identity::kOnlyIfSeen | Identity::kNeedsDouble));
  Treatment& treatment = treatments_[k];
  if (holds_everywhere && can_replace(value.node, found->result)) {
    treatment.stable = found->result;
  } else if (matching::is_rare(identity.symptom) && !value.is_blind && !is_reachable) {
    const auto [subject, range] = range_of(identity.symptom, found->scale, found->is_shifted, value.type);
    treatment.symptom =
        is_within(subject == Subject::kResult ? written : leaf(own.arguments[own.input_count() - 1]), range);
  } else {
    keep_formula(k, identity.formula, /*is_last=*/true);
  }
}

// Later code may divide by 1 - y, which an exact slope does not survive once y has lost many digits.
void Formulas::guard_exact_slope(int k) {
  const Value& value = tape_.values[k];
  const graph::Rule* rule = tape_.nodes[value.node].rule;
  if (!value.requires_grad || !rule || !rule->from_output || !singular::from_output_of(pointwise::rule_op(*rule)))
    return;
  if (value.is_blind || c10::elementSize(value.type) == 2) {
    treatments_[k].reason_to_keep = "its exact slope";
  } else {
    const double least = value.is_double ? 0x1p-26 : 0x1p-12;  // half of the digits
    treatments_[k].symptom = stabilize::is_within(leaf(value.node), {1 - least, 1});
  }
}

// Whether the formula of that node has a part whose gradient the program may ask for, and that a stable form with these
// leaves goes around. With no leaves, any such part counts.
bool Formulas::passes_wanted(int node, const std::vector<int>& leaves, bool stops_at_leaves, bool& has_leaf) const {
  bool passes = false;
  for (const int part : tape_.nodes[node].arguments) {
    const bool is_leaf = std::ranges::count(leaves, part) > 0;
    has_leaf |= is_leaf;
    if (!sizes_[part] || sizes_[part] >= sizes_[node] || (is_leaf && stops_at_leaves)) continue;
    if (leaves.empty() && !matching::has_function(*terms_[part])) continue;
    bool is_before_leaf = false;
    if (!leaves.empty() || !matching::begins_formula(*terms_[part]))
      passes |= passes_wanted(part, leaves, stops_at_leaves, is_before_leaf);
    const Value* value = values_[part] >= 0 ? &tape_.values[values_[part]] : nullptr;
    passes |= value && value->is_wanted && (value->requires_grad || leaves.empty()) &&
              (leaves.empty() || stops_at_leaves || is_before_leaf);
    has_leaf |= is_before_leaf;
  }
  return passes;
}

bool Formulas::can_replace(int node, const Term& stable) const {
  using namespace stabilize;
  // A weight may be negative.
  const auto is_unfit = [&](const Term& x) {
    if (x->is_held) return x->operand < operands_.data() || x->operand >= operands_.data() + operands_.size();
    return x->head->compute || x.is(heads::tensor) || (x.is(heads::log) && is_weight(x[0]));
  };
  if (stable.has(is_unfit) || stable.is_number()) return false;
  std::vector<int> leaves;
  find_nodes(stable, leaves);
  bool has_leaf = false;
  return !passes_wanted(node, leaves, true, has_leaf) && !passes_wanted(node, leaves, false, has_leaf);
}

void Formulas::keep_formula(int k, const char* reason, bool is_last) {
  const Value& value = tape_.values[k];
  treatments_[k] = {.reason_to_keep = reason};
  if (!is_last && matching::begins_formula(*terms_[value.node])) return;
  for (const auto& [position, operand] : value.operands) {
    const Value& part = tape_.values[operand];
    const bool belongs = value.sum.summed || matching::has_function(*terms_[part.node]);
    if (!part.is_input && sizes_[part.node] && sizes_[part.node] < sizes_[value.node] && belongs)
      keep_formula(operand, reason, false);
  }
}

}  // namespace gradops::ops::fuse
