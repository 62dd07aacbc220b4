#include "ops/patch/stabilize/readings.h"

#include <ATen/core/Reduction.h>

#include <sstream>

#include "ops/rows/row_op.h"

namespace gradops::ops::stabilize {
namespace reading {

using enum Reading::Role;
using heads::square, heads::sqrt, heads::sum;

template <const Head& kHead> Term elementwise(const Site& x) { return kHead(x[0]); }
template <const Head& kHead> Term along(const Site& x) { return apply(kHead, {x[0]}, x.along()); }
template <const Head& kHead> Term call(const Site& x) { return apply(kHead, x.operands, {}, &x.record); }
template <const Head& kHead> Term call_along(const Site& x) { return apply(kHead, x.operands, x.along(), &x.record); }

Term mean(const Site& x, const Term& terms) {
  Dims along = x.along();
  along.is_mean = true;
  return apply(sum, {terms}, along);
}

Term power(const Site& x) {
  const double p = x[1]->number;
  return p == 0.5 ? sqrt(x[0]) : p == -0.5 ? 1 / sqrt(x[0]) : p == -1 ? 1 / x[0] : heads::pow(x[0], p);
}

Term squared_error(const Site& x) {
  const Term squares = square(x[0] - x[1]);
  const int64_t reduction = x.find("reduction").toInt();
  return reduction == at::Reduction::None   ? squares
         : reduction == at::Reduction::Mean ? mean(x, squares)
                                            : apply(sum, {squares}, x.along());
}

Term factor(const Site& x) {
  return apply(x.record.output == 0 ? heads::left_vectors : heads::right_vectors, x.operands, {}, &x.record);
}

bool is_number(const IValue& x) { return x.isDouble() || x.isInt(); }

bool keeps_type(const c10::OperatorHandle& op, Arguments x) {
  const IValue type = argument_named(op, x, "dtype");
  return type.isNone() || (at::isFloatingType(type.toScalarType()) && c10::elementSize(type.toScalarType()) > 1);
}

bool only_casts(const c10::OperatorHandle& op, Arguments x) {
  const IValue device = argument_named(op, x, "device"), layout = argument_named(op, x, "layout");
  return keeps_type(op, x) && (device.isNone() || device.toDevice() == x[0].toTensor().device()) &&
         (layout.isNone() || layout.toLayout() == at::kStrided);
}

bool is_euclidean(const c10::OperatorHandle& op, Arguments x) {
  return (x[1].isNone() || (is_number(x[1]) && x[1].toScalar().equal(2))) && keeps_type(op, x);
}

bool has_thin_factors(const c10::OperatorHandle&, Arguments x) {
  const Tensor& a = x[0].toTensor();
  return x[2].toBool() && a.dim() >= 2 && a.element_size() > 2 &&
         (!x[1].toBool() || equal(a.sym_size(-2), a.sym_size(-1)));
}

std::map<std::string, Reading> make_all() {
  std::map<std::string, Reading> all;
  const auto add = [&](const char* overloads, Reading reading) {
    std::istringstream words(overloads);
    for (std::string word; words >> word;) all.emplace(word, reading);
  };
  const auto function = [](auto term, bool saves) { return Reading{.term = term, .role = kFunction, .saves = saves}; };
  const auto completing = [](auto term, Reading::Role role = kContinues) {
    return Reading{.term = term, .role = role, .may_complete = true};
  };
  const auto arithmetic = [](auto term, bool (*accepts)(const c10::OperatorHandle&, Arguments) = nullptr) {
    return Reading{.term = term, .role = kScales, .may_complete = true, .takes_numbers = true, .accepts = accepts};
  };

  add("exp", function(elementwise<heads::exp>, false));
  add("expm1", function(elementwise<heads::expm1>, false));
  add("sigmoid", function(elementwise<heads::sigmoid>, false));
  add("tanh", function(elementwise<heads::tanh>, false));
  all.at("exp").inverse = &heads::log, all.at("expm1").inverse = &heads::log1p;
  all.at("sigmoid").inverse = &heads::logit, all.at("tanh").inverse = &heads::atanh;
  add("special_ndtr", function(elementwise<heads::ndtr>, false));
  add("cosh", function(elementwise<heads::cosh>, true));
  add("erf", function(elementwise<heads::erf>, true));
  add("erfc", function(elementwise<heads::erfc>, true));
  add("cos", function(elementwise<heads::cos>, true));
  add("sin", function(elementwise<heads::sin>, true));
  add("pow.Scalar", {.term = [](const Site& x) { return heads::exp(x[1] * heads::log(x[0])); },
                     .role = kFunction,
                     .saves = true,
                     .accepts = [](auto&, Arguments x) { return is_number(x[0]) && x[0].toScalar().toDouble() > 0; }});

  const auto has_alpha = [](auto&, Arguments x) { return is_number(x[2]); };
  add("add.Tensor add.Scalar", arithmetic([](const Site& x) { return x[0] + x[2] * x[1]; }, has_alpha));
  add("sub.Tensor sub.Scalar", arithmetic([](const Site& x) { return x[0] - x[2] * x[1]; }, has_alpha));
  add("rsub.Tensor rsub.Scalar", arithmetic([](const Site& x) { return x[1] - x[2] * x[0]; }, has_alpha));
  add("mul.Tensor mul.Scalar", arithmetic([](const Site& x) { return x[0] * x[1]; }));
  add("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode",
      arithmetic([](const Site& x) { return x[0] / x[1]; },
                 [](auto&, Arguments x) { return x.size() == 2 || x[2].isNone(); }));
  add("neg", {[](const Site& x) { return -x[0]; }, kScales});
  add("abs", {elementwise<heads::abs>});
  add("where.self", {.term = [](const Site& x) { return heads::where(x[0], x[1], x[2]); }, .takes_numbers = true});
  add("masked_fill.Scalar", {[](const Site& x) { return heads::where(x[1], x[2], x[0]); }});

  add("square", {.term = elementwise<square>, .role = kFunction, .may_complete = true, .saves = true});
  add("sqrt", completing(elementwise<sqrt>));
  add("rsqrt", completing([](const Site& x) { return 1 / sqrt(x[0]); }));
  add("reciprocal", completing([](const Site& x) { return 1 / x[0]; }));
  add("pow.Tensor_Scalar",
      {.term = power, .may_complete = true, .accepts = [](auto&, Arguments x) { return is_number(x[1]); }});
  all.at("mul.Tensor").of_square = all.at("pow.Tensor_Scalar").of_square = &all.at("square");

  const auto logarithm = [](auto term) {
    return Reading{.term = term, .role = kFunction, .may_complete = true, .saves = true};
  };
  add("log", logarithm(elementwise<heads::log>));
  add("log2", logarithm([](const Site& x) { return heads::log(x[0]) * math::kLog2E; }));
  add("log10", logarithm([](const Site& x) { return heads::log(x[0]) * math::kLog10E; }));
  add("log1p", completing([](const Site& x) { return heads::log1p(x[0]); }, kEnds));
  add("acos", completing(elementwise<heads::acos>, kEnds));
  add("atanh", completing(elementwise<heads::atanh>, kEnds));
  add("logit", completing(elementwise<heads::logit>, kEnds));
  all.at("logit").accepts = [](auto&, Arguments x) { return x[1].isNone(); };
  add("binary_cross_entropy", completing(call<heads::bce>, kEnds));
  all.at("binary_cross_entropy").saves = true;
  add("logsumexp", completing(along<heads::logsumexp>, kEnds));
  add("mm bmm", completing(call<heads::matrix_product>, kEnds));

  add("sum sum.dim_IntList", {.term = along<sum>, .takes_products = true, .accepts = keeps_type});
  add("mean mean.dim", {.term = [](const Site& x) { return mean(x, x[0]); }, .accepts = keeps_type});
  add("cumsum", {.term = along<heads::cumsum>, .accepts = keeps_type});
  add("_softmax", {.term = along<heads::softmax>, .role = kFunction, .may_complete = true});
  add("_log_softmax", {along<heads::log_softmax>, kMarks});
  add("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim",
      {.term = [](const Site& x) { return sqrt(apply(sum, {square(x[0])}, x.along())); },
       .role = kFunction,
       .saves = true,
       .accepts = is_euclidean});
  add("dot", function([](const Site& x) { return apply(sum, {x[0] * x[1]}, x.along()); }, false));
  add("_square_of_vector", function([](const Site& x) { return apply(sum, {square(x[0])}, x.along()); }, true));
  all.at("dot").of_square = &all.at("_square_of_vector");
  add("mse_loss", {.term = squared_error, .role = kFunction, .saves = true, .accepts = [](auto&, Arguments x) {
                     return std::ranges::equal(x[0].toTensor().sym_sizes(), x[1].toTensor().sym_sizes(), equal);
                   }});
  add("var.correction", function(call_along<heads::var>, true));
  add("cosine_similarity", {.term = call_along<heads::cosine_similarity>,
                            .role = kFunction,
                            .saves = true,
                            .accepts = [](auto&, Arguments x) {
                              return x[0].toTensor().dim() >= x[1].toTensor().dim() || x[2].toInt() < 0;
                            }});
  add("_linalg_det", function(call<heads::det>, true));
  add("_linalg_svd", {.term = factor, .role = kFunction, .has_outputs = true, .accepts = has_thin_factors});

  add("select.int slice.Tensor index.Tensor index_select gather take masked_select permute transpose.int t diagonal "
      "diagonal_copy flip repeat unsqueeze squeeze squeeze.dim squeeze.dims expand unbind.int split.Tensor "
      "split_with_sizes",
      {.term = call<heads::move>, .only_moves_first = true, .has_outputs = true});
  add("view _unsafe_view _reshape_alias", {.term = call<heads::move>, .only_moves_first = true, .is_view = true});
  add("cat stack", {.term = call<heads::move>, .joins = true});
  add("clone alias _to_copy", {.term = [](const Site& x) { return x[0]; }, .accepts = only_casts});

  for (auto& [name, reading] : all) {
    reading.only_scales = name.starts_with("mul.") || name.starts_with("div.");
    reading.is_sum = name.starts_with("sum") || name.starts_with("mean");
    reading.has_pole = name == "binary_cross_entropy";
    reading.is_square = name == "square" || name == "_square_of_vector";
    reading.reduces =
        name == "binary_cross_entropy" || name == "logsumexp" || name == "_softmax" || name.ends_with("mm");
  }

  // gradops' own ops. Those with exact slopes begin a formula even without a patch, since it could misuse them.
  for (const std::string name : {"sigmoid", "tanh", "expm1"})
    add(("gradops::" + name).c_str(), function(all.at(name).term, true));
  add("gradops::_rows_softmax gradops::_rows_softmax_of_halves", function(along<heads::softmax>, false));
  add("gradops::_rows_normalize gradops::_rows_normalize_from_output",
      {.term = along<heads::normalize>, .role = kFunction, .saves = true, .needs_patch = true});
  return all;
}

}  // namespace reading

IValue argument_named(const c10::OperatorHandle& op, Arguments arguments, std::string_view name) {
  const std::optional<int> index = op.schema().argumentIndexWithName(name);
  return index ? arguments[*index] : IValue();
}

Term Site::operator[](size_t position) const {
  const auto found = std::ranges::find(record.operands, position, &Operand::position);
  return found != record.operands.end() ? operands[found - record.operands.begin()]
                                        : Term(record.arguments[position].toScalar().toDouble());
}

Dims Site::along() const {
  const IValue own = find("dims");
  return {rows::read_dims("", own.isNone() ? find("dim") : own, record.rank), find("keepdim") == true, false,
          record.rank};
}

const std::map<std::string, Reading>& readings() {
  static const auto* all = new std::map(reading::make_all());
  return *all;
}

bool looks_behind(const Record& record, const Operand& operand, bool is_held, Depth depth) {
  const bool stops =
      depth == Depth::kShallow && is_held && record.reading->role == Reading::kFunction && !record.is_last;
  return operand.origin && !stops &&
         (depth == Depth::kHopeful || (!operand.origin->was_overwritten() && operand.origin->is_alive()));
}

Term term_of(const Record& record, const Operand& operand, c10::function_ref<bool(const Operand&)> keeps, Depth depth) {
  const bool is_hopeful = depth == Depth::kHopeful;
  const bool is_held = is_hopeful ? operand.held.bytes() > 0 : operand.held.is_intact();
  const bool is_known = looks_behind(record, operand, is_held, depth);
  TermNode node = is_known ? *term_of(*operand.origin, keeps, depth) : TermNode{&heads::tensor};
  // A term that lacks a tensor is of no use where this one can stand in. The result of a kMarks op is all that a
  // pattern takes.
  const auto is_lost = [](const Term& x) { return x.is(heads::tensor) && !x->is_held; };
  const bool is_whole = is_hopeful || !is_known || node.is_held ||
                        (node.head != &heads::tensor &&
                         std::ranges::none_of(node.arguments, [&](const Term& x) { return x.has(is_lost); }));
  if (is_held && !is_whole && operand.origin->reading->role != Reading::kMarks) node = {&heads::tensor};
  if (is_held && (!is_known || !is_whole || keeps(operand))) {
    node.operand = &operand, node.is_held = true, node.is_saved = record.has_saved();
  } else if (!node.is_held) {
    node.operand = &operand;
  }
  return Term(std::move(node));
}

Term term_of(const Record& record, c10::function_ref<bool(const Operand&)> keeps, Depth depth) {
  Site site{record};
  for (const Operand& operand : record.operands) site.operands.push_back(term_of(record, operand, keeps, depth));
  return record.reading->term(site);
}

}  // namespace gradops::ops::stabilize
