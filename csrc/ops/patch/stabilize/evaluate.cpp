// Computes a term: its elementwise parts as graphs, and the rest with torch's ops and gradops'.
#include <ATen/ScalarOps.h>
#include <ATen/ops/broadcast_tensors.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/std.h>

#include <list>
#include <map>

#include "ops/autograd/modes.h"
#include "ops/graph/symbol.h"
#include "ops/patch/stabilize/readings.h"
#include "ops/pointwise/cache.h"
#include "ops/pointwise/expression.h"
#include "ops/pointwise/graph_op.h"
#include "ops/pointwise/rule_op.h"
#include "ops/rows/row_op.h"
#include "ops/singular/node_kinds.h"

namespace gradops::ops::stabilize {
namespace evaluation {

using graph::Symbol;

Tensor along_rows(const char* name, const Tensor& x, const TermNode& node, bool keepdim) {
  return rows::op_named(name).call({x, c10::IntArrayRef(node.along.dims), keepdim})[0];
}

// The number of terms of a mean, as a tensor: asking for a symbolic size would bind a compiled graph to it.
Tensor count_of(const Tensor& x, const TermNode& node) {
  c10::SymInt count = 1;
  for (const int64_t dim : node.along.dims) count *= x.sym_size(dim);
  return at::scalar_tensor(count, x.options());
}

// A compiler gets torch's op, which it fuses.
Tensor logsumexp(const Tensors& x, const TermNode& node) {
  if (node.along.dims.empty()) return x[0];
  const Tensor total = is_compiling() ? x[0].logsumexp(node.along.dims, node.along.keepdim)
                                      : along_rows("logsumexp", x[0], node, node.along.keepdim);
  return node.along.is_mean ? total.sub(count_of(x[0], node).log()) : total;
}

Tensor norm(const Tensors& x, const TermNode& node) {
  const Tensor length = along_rows("norm", x[0], node, node.along.keepdim);
  return node.along.is_mean ? length.mul(count_of(x[0], node).rsqrt()) : length;
}

Tensor softmax(const Tensors& x, const TermNode& node) {
  const Tensor shares = node.along.dims.size() == 1 && is_compiling()
                            ? x[0].softmax(node.along.dims[0])
                            : along_rows("softmax_from_output", x[0], node, true);
  return node.along.is_mean ? shares.mul(count_of(x[0], node)) : shares;
}

Tensor angle_between(const Tensors& x, const TermNode& node) {
  const std::vector both = at::broadcast_tensors({x[0], x[1]});
  return rows::op_named("angle_between")
      .call({both[0], both[1], c10::IntArrayRef(node.along.dims), node.along.keepdim})[0];
}

Tensor again(const Tensors& x, const TermNode& node) { return run_again(*node.call, x); }

Tensor bce_with_logits(const Tensors& x, const TermNode& node) {
  const char* reduction = std::array{"none", "mean", "sum"}.at(node.call->arguments[3].toInt());
  return call_public("gradops::binary_cross_entropy_with_logits",
                     {x[0], x[1], x.size() > 2 ? IValue(x[2]) : IValue(), {}, {}, reduction, {}})[0];
}

// From the matrix and the two factors, with a flag for V @ U^T. The value is the product of the given factors, since
// another SVD may choose another sign. Only the derivative changes.
Tensor polar_factor(const Tensors& x, const TermNode& node) {
  const Tensor &matrix = x[0], &a = x[1], &b = x[2];
  const bool is_wide = less(matrix.sym_size(-2), matrix.sym_size(-1)), is_turned = is_wide != (node.number != 0);
  c10::SymDimVector shape(a.sym_sizes());
  shape.end()[-2] = matrix.sym_size(is_wide ? -1 : -2), shape.back() = matrix.sym_size(is_wide ? -2 : -1);
  const Tensor tall = (is_wide ? matrix.mT() : matrix).reshape_symint(shape), product = a.matmul(b);
  const Tensor u = call_public("gradops::_matrices_polar_of_factors",
                               {tall, is_turned ? product.mT() : product, is_turned ? a : b.mT()})[0];
  return is_turned ? u.mT() : u;
}

Term is_near_zero(const Term& x) { return heads::is_less(heads::abs(x), 0.5); }
// Elsewhere a series would overflow, and its second derivative be NaN even if it is not selected.
Term only_near_zero(const Term& x) { return heads::where(is_near_zero(x), x, 0); }

// The sum of x^k / (k + first)!. Up to 1/2, what it leaves out is under 2^-15 / 16!, or 2e-18.
Term series(const Term& any, int first) {
  const Term x = only_near_zero(any);
  Term total = 1;
  for (int k = 14; k > 0; --k) total = heads::as_is(heads::as_is(total * x) * (1. / (k + first))) + 1;
  return total * (1 / std::tgamma(first + 1));
}

struct Translator {
  // It lives as long as its nodes are keys. A held multiple must not be taken apart.
  const Term& expanded(const Term& term) {
    if (term.is(heads::as_is)) return term[0];
    Terms arguments;
    for (const Term& x : term->arguments) arguments.push_back(x.is_number() ? x : heads::as_is(x));
    return expansions.emplace_back(term->head->expansion(arguments));
  }

  Symbol operator()(const Term& term) {
    if (const auto found = symbols.find(&*term); found != symbols.end()) return found->second;
    if (const std::optional<Symbol> given = input(term)) return *given;
    if (term.is_number()) return term->number;
    if (term->head->expansion) return symbols.emplace(&*term, (*this)(expanded(term))).first->second;
    graph::Symbols arguments;
    for (const Term& x : term->arguments) arguments.push_back((*this)(x));
    if (term.is(heads::detach)) return Symbol::like({.kind = graph::Node::kStopGradient}, arguments);
    if (term.is(heads::sech_squared)) return symbols.emplace(&*term, Symbol::slope("tanh", 0, arguments)).first->second;
    if (term.is(heads::rescued))
      return Symbol::like({.kind = graph::Node::kCustom},
                          {select(arguments[1], arguments[2], arguments[0]), arguments[2], arguments[3]});
    const graph::Rule& rule = graph::rule_named(term->head->name);
    arguments.insert(arguments.end(), rule.info.parameter_count(), 1);  // alpha and beta
    return symbols.emplace(&*term, Symbol::kernel(rule, rules::kForward, arguments)).first->second;
  }

  c10::function_ref<std::optional<Symbol>(const Term&)> input;
  std::map<const TermNode*, Symbol> symbols;
  std::list<Term> expansions;
};

class Evaluator {
 public:
  using Input = c10::function_ref<Tensor(const TermNode&)>;
  Evaluator(at::ScalarType opmath, Input input) : opmath_(opmath), input_(input) {}

  Tensor operator()(const Term& term, at::ScalarType type) {
    if (is_tensor(term)) return tensor_of(term).to(type);
    thread_local pointwise::CacheByWords<pointwise::GraphOp> graphs;
    Stack inputs;
    pointwise::Words key{uint64_t(type)};
    gather(term, inputs, key);
    const pointwise::GraphOp::Pointer op = graphs.find(key, [&] {
      graph::Builder builder(std::vector<bool>(inputs.size()));
      const Symbol result = symbol_of(term, [&](const Term& x) {
        return is_tensor(x) ? std::optional(Symbol::of_node(place_of(x, inputs))) : std::nullopt;
      });
      return pointwise::GraphOp::of(builder.finish({{result.node(), type}}));
    });
    // A rule has kernels of its own, and its limits can be found.
    const graph::Node& last = op->graph.nodes.back();
    if (inputs.size() == 1 && inputs[0].toTensor().scalar_type() == type && last.rule &&
        last.grad_mask == rules::kForward && last.rule->info.operand_count() == 1 && last.arguments[0] == 0 &&
        !last.rule->is_only_in_graphs)
      return pointwise::rule_op(*last.rule).call(std::move(inputs))[0];
    return (*op)(std::move(inputs))[0];
  }

 private:
  // A graph has the zero rule at all its entries. So where the program's own call may be singular, it stays a call.
  static bool is_source(const Term& term) {
    const graph::Rule* rule =
        term->operand && term->operand->kind == Operand::kDifferentiable ? graph::find_rule(term->head->name) : nullptr;
    const singular::Singularity* singularity = rule ? singular::singularity_of(*rule) : nullptr;
    return singularity && singularity->sign != singular::Singularity::kOverflow && at::GradMode::is_enabled();
  }

  static bool is_tensor(const Term& term) { return term->is_held || term->head->compute || is_source(term); }

  const Tensor& tensor_of(const Term& term) {
    if (const auto found = tensors_.find(&*term); found != tensors_.end()) return found->second;
    if (term->is_held) return tensors_[&*term] = input_(*term);
    if (!term->head->compute) {
      std::vector<pointwise::Expression> operands;
      for (const Term& x : term->arguments)
        operands.push_back(x.is_number() ? pointwise::Expression(x->number)
                                         : pointwise::Expression((*this)(x, opmath_)));
      return tensors_[&*term] = pointwise::Expression::value(term->head->name, std::move(operands)).tensor();
    }
    Tensors arguments;
    // A view of a held tensor needs no wider copy.
    for (const Term& x : term->arguments)
      arguments.push_back(term.is(heads::move) && term->arguments.size() == 1 && is_tensor(x) ? tensor_of(x)
                                                                                              : (*this)(x, opmath_));
    return tensors_[&*term] = term->head->compute(arguments, *term);
  }

  size_t place_of(const Term& term, Stack& inputs) {
    const Tensor& x = tensor_of(term);
    const auto found = std::ranges::find_if(inputs, [&](const IValue& y) { return y.toTensor().is_same(x); });
    return found != inputs.end() ? found - inputs.begin() : (inputs.emplace_back(x), inputs.size() - 1);
  }

  // Lists the inputs, and spells the term in prefix form. A head's address is never as small as a place.
  void gather(const Term& term, Stack& inputs, pointwise::Words& key) {
    if (is_tensor(term)) return key.push_back(place_of(term, inputs));
    key.push_back(reinterpret_cast<uintptr_t>(term->head));
    if (term.is_number()) key.push_back(std::bit_cast<uint64_t>(term->number));
    for (const Term& x : term->arguments) gather(x, inputs, key);
  }

  const at::ScalarType opmath_;
  const Input input_;
  std::map<const TermNode*, Tensor> tensors_;
};

}  // namespace evaluation

namespace heads {

using evaluation::again, evaluation::along_rows, evaluation::is_near_zero, evaluation::only_near_zero,
    evaluation::series;

const Head as_is{"as_is", nullptr, [](const Terms& x) { return x[0]; }};
const Head exprel{"exprel", nullptr,
                  [](const Terms& x) { return where(is_near_zero(x[0]), series(x[0], 1), expm1(x[0]) / as_is(x[0])); }};
const Head exp_remainder{"exp_remainder", nullptr, [](const Terms& x) {
                           return where(is_near_zero(x[0]), square(only_near_zero(x[0])) * series(x[0], 2),
                                        expm1(x[0]) - as_is(x[0]));
                         }};
const Head sine_ratio{"sine_ratio", nullptr, [](const Terms& x) {
                        return where(is_near_zero(x[0]), sinc(x[0] / math::kPi), sin(x[0]) / as_is(x[0]));
                      }};

const Head sum{"sum", [](const Tensors& x, const TermNode& node) {
                 const Dims& along = node.along;
                 return along.dims.empty() ? x[0]
                        : along.is_mean    ? x[0].mean(along.dims, along.keepdim)
                                           : x[0].sum(along.dims, along.keepdim);
               }};
const Head logsumexp{"logsumexp", evaluation::logsumexp}, norm{"norm", evaluation::norm};
const Head cumsum{"cumsum", [](const Tensors& x, const TermNode& node) {
                    return node.along.dims.empty() ? x[0] : x[0].cumsum(node.along.dims[0]);
                  }};
const Head logcumsumexp{"logcumsumexp", [](const Tensors& x, const TermNode& node) {
                          return along_rows("logcumsumexp", x[0], node, true);
                        }};
const Head softmax{"softmax", evaluation::softmax};
const Head log_softmax{"log_softmax", [](const Tensors& x, const TermNode& node) {
                         const Tensor logs = node.along.dims.size() == 1 && is_compiling()
                                                 ? x[0].log_softmax(node.along.dims[0])
                                                 : along_rows("log_softmax_from_output", x[0], node, true);
                         return node.along.is_mean ? logs.add(evaluation::count_of(x[0], node).log()) : logs;
                       }};
const Head normalize{"normalize",
                     [](const Tensors& x, const TermNode& node) { return along_rows("normalize", x[0], node, true); }};
const Head angle_between{"angle_between", evaluation::angle_between};

const Head move{"move", again}, var{"var", again}, cosine_similarity{"cosine_similarity", again}, det{"det", again},
    bce{"bce", again}, left_vectors{"left_vectors", again}, right_vectors{"right_vectors", again},
    matrix_product{"matrix_product", again};
const Head std_of_var{"std", [](const Tensors& x, const TermNode& node) {
                        return at::std(
                            x[0], c10::IntArrayRef(node.along.dims),
                            argument_named(node.call->op, node.call->arguments, "correction").toOptional<c10::Scalar>(),
                            node.along.keepdim);
                      }};
const Head log_abs_det{"log_abs_det",
                       [](const Tensors& x, const TermNode&) { return call_public("gradops::slogdet", {x[0]})[1]; }};
const Head sign_of_det{"sign_of_det", [](const Tensors& x, const TermNode&) {
                         return call_public("gradops::slogdet", {x[0].detach()})[0];
                       }};
const Head bce_with_logits{"bce_with_logits", evaluation::bce_with_logits},
    polar_factor{"polar_factor", evaluation::polar_factor};

}  // namespace heads

graph::Symbol symbol_of(const Term& term, c10::function_ref<std::optional<graph::Symbol>(const Term&)> input) {
  return evaluation::Translator{input}(term);
}

Tensor evaluate(const Term& term, at::ScalarType type, c10::function_ref<Tensor(const TermNode&)> input) {
  return evaluation::Evaluator(type == at::kDouble ? type : at::kFloat, input)(term, type);
}

Tensor run_again(const Record& call, const Tensors& operands) {
  // The operand may now have other strides.
  if (call.reading->is_view) return operands[0].reshape_symint(call.arguments[1].toSymIntVector());
  Stack stack(call.arguments.begin(), call.arguments.end());
  if (call.reading->joins) stack[0] = c10::List<Tensor>(operands);
  for (size_t k = 0; k < operands.size() && !call.reading->joins; ++k) stack[call.operands[k].position] = operands[k];
  for (size_t k = 0; k < stack.size(); ++k) {
    if (stack[k].isDouble() && call.op.schema().arguments()[k].type()->kind() == c10::TypeKind::TensorType)
      stack[k] = at::native::wrapped_scalar_tensor(stack[k].toScalar());
  }
  call.op.callBoxed(stack);
  return stack[0].isList() ? stack[0].toListRef()[call.output].toTensor() : stack[call.output].toTensor();
}

}  // namespace gradops::ops::stabilize
