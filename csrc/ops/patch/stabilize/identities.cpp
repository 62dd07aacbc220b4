// Each identity is a pattern, its result, and the symptom at which the result is taken. The first that matches wins.
#include "ops/patch/stabilize/identities.h"

#include "ops/patch/stabilize/readings.h"

namespace gradops::ops::stabilize {
namespace heads {  // whose names hide those of <cmath>
namespace {

using enum Symptom;
using enum Identity::Flags;

Term variable_for(int place, bool (*accepts)(const Term&) = nullptr) {
  return Term(TermNode{.head = &variable, .number = double(place), .accepts = accepts});
}

bool is_any(const Term& term, std::initializer_list<const Head*> heads) {
  return std::ranges::count(heads, term->head) > 0;
}

bool is_factor(const Term& term) {
  return is_positive(term) || is_weight(term) || (term.is_number() && term->number >= 0);
}

bool may_overflow(const Term& term) {
  return is_any(term, {&exp, &cosh}) || (!is_any(term, {&sigmoid, &softmax, &ndtr, &erfc, &sech_squared}) &&
                                         std::ranges::any_of(term->arguments, may_overflow));
}

const Term x = variable_for(0), y = variable_for(1), u = variable_for(2), v = variable_for(3);
const Term p = variable_for(4, is_positive), q = variable_for(5, is_factor);
const Term s = variable_for(6, is_sum_of_squares), t = variable_for(7, is_sum_of_squares);
const Term c = variable_for(8, [](const Term& term) { return term.is_number() && term->number > 0; });
const Term k = variable_for(9, [](const Term& term) { return term.is_number() && std::isfinite(term->number); });

// Within a norm the sign does not matter, and abs would hide the curvature at 0.
const Head signed_root{"signed_root", nullptr, [](const Terms& of) { return sqrt(of[0]); }};

Term log_erfc(const Term& z) {
  return where(is_less(z, 0.5), log1p(-erf(z)), log_ndtr(-std::sqrt(2) * z) + std::log(2));
}

// log(erfc(a) - erfc(b)). In the tail where both are near 2, erfc(-b) - erfc(-a) is the same.
Term log_erfc_between(const Term& from, const Term& to) {
  // The tangent of an infinite edge would meet an infinite slope.
  const auto edge = [](const Term& z) { return where(equals(abs(z), math::kInfinity), detach(as_is(z)), z); };
  const Term a = edge(from), b = edge(to);
  const Term reflects = is_less(as_is(a) + as_is(b), 0);
  const Term larger = log_erfc(where(reflects, -b, a)), smaller = log_erfc(where(reflects, -a, b));
  return as_is(larger + log1mexp(smaller - larger));
}

const Term& beneath_moves(const Term& term) {
  return term.is(move) && term->arguments.size() == 1 ? beneath_moves(term[0]) : term;
}

bool have_same_dims(Match& match) {
  const Dims& first = match.calls[0]->along;
  return match.same.is_hopeful || std::ranges::all_of(match.calls, [&](const Term& call) {
           return call->along.dims == first.dims && !call->along.is_mean;
         });
}

// Broadcasting lines each total up with its own row.
bool is_aligned(const Term& total) {
  const c10::DimVector& dims = total->along.dims;
  return total->along.keepdim || dims.empty() ||
         (dims.front() == -total->along.rank && dims.back() - dims.front() + 1 == std::ssize(dims));
}

bool is_cosine(Match& match) {
  return have_same_dims(match) && (match.same.is_hopeful || std::ranges::all_of(match.calls, [&](const Term& call) {
                                     return call->along.keepdim == match.calls[0]->along.keepdim;
                                   }));
}

bool has_unit_vectors(Match& match) {
  return have_same_dims(match) &&
         (match.same.is_hopeful || std::all_of(match.calls.begin() + 1, match.calls.end(), [](const Term& call) {
            return call.is(normalize) || is_aligned(call);
          }));
}

// y is a length, and x one of the things whose squares it sums.
bool is_own_length(Match& match) {
  const Term& length = beneath_moves(match[y]);
  const std::function<bool(const Term&)> has_x = [&](const Term& term) {
    return is_any(term, {&square, &norm, &hypot, &abs}) &&
                   std::ranges::any_of(term->arguments,
                                       [&](const Term& z) { return match.same(z.factored().second, match[x]); })
               ? true
               : std::ranges::any_of(term->arguments, has_x);
  };
  return (is_any(length, {&norm, &hypot, &abs}) || (length.is(sqrt) && is_sum_of_squares(length[0]))) && has_x(length);
}

// The SVD of which the term is a whole factor, with 1 for U or V^T and -1 for its transpose. matmul reshapes the batch.
std::pair<const Term*, int> whole_factor(const Term& term) {
  if (is_any(term, {&left_vectors, &right_vectors})) return {&term, 1};
  if (!term.is(move)) return {};
  const auto [factor, sign] = whole_factor(term[0]);
  const int change = term->call->matrix_change;
  return {change ? factor : nullptr, sign * change};
}

bool are_factors(Match& match) {
  const auto [first, first_sign] = whole_factor(match[u]);
  const auto [second, second_sign] = whole_factor(match[v]);
  if (!first || !second || (*first)->head == (*second)->head || first_sign != second_sign ||
      first->is(right_vectors) != (first_sign < 0) ||
      (!match.same.is_hopeful && (*first)->call->serial != (*second)->call->serial))
    return false;
  const auto given = [](const Term& factor) { return detach(factor); };
  match.bind(x, Term(TermNode{.head = &polar_factor,
                              .arguments = {(*first)[0], given(match[u]), given(match[v])},
                              .number = double(first_sign < 0)}));
  return true;
}

bool passes_weights(Match& match) {
  Terms arguments = match.calls[0]->arguments;
  // An infinite logit, as from a mask, still has the loss 100, where torch's clamps.
  arguments[0] = as_is(where(equals(abs(match[x]), math::kInfinity), where(is_less(match[x], 0), -100, 100), match[x]));
  return match.bind(y, apply(bce_with_logits, std::move(arguments), {}, match.calls[0]->call)), true;
}

// The sum of w e^(y - m), for m the logarithm of the total.
bool has_weights(Match& match) {
  const bool is_sum = match[u].is(add);
  for (size_t side = 0; side < (is_sum ? 2 : 1); ++side) {
    const Term &own = is_sum ? match[u][side] : match[u], &weights = beneath_moves(own);
    if (!weights.is(log)) continue;
    const std::function<Term(const Term&)> moved = [&](const Term& z) {
      return z.is(log) ? z[0] : z.with({moved(z[0])});
    };
    Dims along = match.calls[0]->along;
    along.keepdim = true;
    const Term total = detach(as_is(apply(logsumexp, {match[u]}, along)));
    const Term terms = as_is(moved(own) * exp((is_sum ? match[u][1 - side] : 0) - total));
    match.bind(x, terms), match.bind(y, apply(sum, {terms}, along));
    return true;
  }
  return false;
}

std::vector<Identity> make_identities() {
  const char *of_sums = "a logarithm of sums and products of exponentials",
             *in_log_space = "logsumexp, logaddexp or log_softmax";
  const char *of_squares = "a root of a sum of squares", *as_length = "norm or hypot, or torch.std";
  const char *of_cosine = "acos(cosine_similarity(u, v))", *of_cdf = "log(cdf(b) - cdf(a))";
  const Term length_u = sqrt(sum(square(u))), length_v = sqrt(sum(square(v))), angle = angle_between(u, v);
  constexpr int kRoot = kOnlyAtSymptoms | kIsLength;
  const double root_half = std::sqrt(0.5);
  return {
      {"1 - sigmoid(x)", "sigmoid(-x)", 1 - sigmoid(x), sigmoid(-x), kCancelled},
      {"1 - ndtr(x)", "ndtr(-x)", 1 - ndtr(x), ndtr(-x), kCancelled, kOnlyValue},
      {"1 - erf(x)", "erfc", 1 - erf(x), erfc(x), kCancelled, kOnlyValue},
      {"1 + erf(x)", "erfc(-x)", 1 + erf(x), erfc(-x), kCancelled, kOnlyValue},
      {"1 - ndtr(x)", "ndtr(-x)", 2 - erfc(x), erfc(-x), kCancelled, kOnlyValue},
      {"exp(x) - 1", "expm1", 1 - exp(x), -expm1(x), kCancelled, kOnlyValue},
      {"1 + expm1(x)", "exp", 1 + expm1(x), exp(x), kCancelled},
      {"1 - tanh(x)^2", "tanh_backward(1, x)", 1 - square(tanh(x)), sech_squared(x), kCancelled},
      {"1 - cos(x)", "sin(x / 2), squared and doubled", 1 - cos(x), 2 * square(sin(0.5 * x)), kCancelled, kOnlyValue},
      {"exp(x) - 1 - x", "expm1, or a series near 0", expm1(x) + y, exp_remainder(x), kCancelled, 0,
       [](Match& m) { return m.same(m[y], -m[x]); }},
      {"exp(x) - 1 - x", "expm1, or a series near 0", x - expm1(x), -exp_remainder(x), kCancelled},
      {"exp(x) - 1 - x", "expm1, or a series near 0", 1 - (exp(x) + y), -exp_remainder(x), kCancelled, 0,
       [](Match& m) { return m.same(m[y], -m[x]); }},

      {"log(1 + exp(x))", "softplus", log(1 + exp(x)), softplus(x), kLogOfTail},
      // Near 0, a difference of logarithms has cancelled more than the quotient did.
      {"log(exp(x))", "logaddexp", log(exp(x)), x, kLogOutOfRange, 0,
       [](Match& m) { return m[x].has([](const Term& z) { return is_any(z, {&logaddexp, &logsumexp}); }); }},
      {"log(exp(x))", "logaddexp", log(exp(x)), x, kLogOutOrCancelled, kOnlyValueInRange},
      {"log(sigmoid(x))", "log_sigmoid", log(sigmoid(x)), log_sigmoid(x), kLogOfTail},
      {"log(cosh(x))", "log_cosh", log(cosh(x)), log_cosh(x), kLogOfTail},
      {"log(1 - tanh(x)^2)", "log_cosh, times -2", log(sech_squared(x)), -2 * log_cosh(x), kLogOfTail},
      {"log(ndtr(x))", "log_ndtr", log(ndtr(x)), log_ndtr(x), kLogOfTail},
      {"log(1 - erf(x))", "log_ndtr", log(erfc(x)), log_erfc(x), kLogOfTail},
      {"log(1 - exp(x))", "log1mexp", log(-expm1(x)), log1mexp(x), kLogOfTail},
      {"log(exp(x) - 1)", "log1mexp(-x), plus x", log(expm1(x)), as_is(x) + log1mexp(-x), kLogOutOfRange},
      {"log(1 - cos(x))", "sin(x / 2), and twice the log of its size", log(square(sin(x))), 2 * log(abs(sin(x))),
       kLogOutOfRange},
      {"log(det(a))", "linalg.slogdet", log(det(x)), log_abs_det(x) + log(sign_of_det(x)), kLogOutOfRange},
      {"log(abs(det(a)))", "linalg.slogdet", log(abs(det(x))), log_abs_det(x), kLogOutOfRange},
      {of_cdf, "log_sigmoid and log1mexp", log(sigmoid(x) - sigmoid(y)),
       log_sigmoid(x) + log_sigmoid(-y) + log1mexp(as_is(y) - as_is(x)), kOperandSmall},
      {of_cdf, "log_ndtr and log1mexp", log(erfc(x) - erfc(y)), log_erfc_between(x, y), kOperandSmall, kNeedsDouble},
      {of_cdf, "log_ndtr and log1mexp", log(ndtr(x) - ndtr(y)),
       log_erfc_between(-root_half * x, -root_half * y) - std::log(2), kOperandSmall, kNeedsDouble},
      {of_sums, in_log_space, log(softmax(x)), log_softmax(x), kLogOutOrCancelled},
      {of_sums, in_log_space, log(1 + p), softplus(log(p)), kLogOutOrCancelled, 0,
       [](Match& m) { return may_overflow(m[p]); }},
      // An epsilon keeps the operand from underflowing.
      {of_sums, in_log_space, log(c + p), logaddexp(log(p), log(c)), kLogOutOfRange, 0,
       [](Match& m) { return may_overflow(m[p]); }},
      {of_sums, in_log_space, log(p + q), logaddexp(log(p), log(q)), kLogOutOfRange, 0,
       [](Match& m) { return is_positive(m[q]); }},
      {of_sums, in_log_space, log(p * q), log(p) + log(q), kLogOutOfRange},
      {of_sums, in_log_space, log(q / p), log(q) - log(p), kLogOutOfRange},
      {of_sums, in_log_space, log(p / q), log(p) - log(q), kLogOutOfRange},
      {of_sums, in_log_space, log(pow(p, k)), k * log(p), kLogOutOfRange},
      {of_sums, in_log_space, log(square(p)), 2 * log(p), kLogOutOfRange},
      {of_sums, in_log_space, log(sqrt(p)), 0.5 * log(p), kLogOutOfRange},
      {of_sums, in_log_space, log(sum(p)), logsumexp(log(p)), kLogOutOfRange},
      {of_sums, in_log_space, log(cumsum(p)), logcumsumexp(log(p)), kLogOutOfRange},
      {of_sums, in_log_space, log(where(y, p, q)), where(y, log(p), log(q)), kLogOutOfRange},
      {of_sums, in_log_space, log(where(y, q, p)), where(y, log(q), log(p)), kLogOutOfRange},
      {"log(1 + x)", "log1p", log(1 + x), log1p(x), kCancelled, kOnlyValue},
      {"logit(sigmoid(x))", "x itself", logit(sigmoid(x)), x, kOperandSaturated},
      {"atanh(tanh(x))", "x itself", atanh(tanh(x)), x, kOperandNearOne},

      {"x * log(x)", "xlogy", p * log(p), p * where(equals(p, 0), 0, log(p)), kNan},
      {"x * log(x)", "xlogy", x * log(y), xlogy(x, y), kNan, 0,
       [](Match& m) { return m.same(m[x], m[y].factored().second); }},
      {"softmax(x) * log_softmax(x)", "xlogy", p * y, p * where(equals(p, 0), 0, y), kNan, 0,
       [](Match& m) { return beneath_moves(m[y]).is(log_softmax) && is_any(beneath_moves(m[p]), {&softmax, &exp}); }},
      {"binary_cross_entropy(sigmoid(x), t)", "binary_cross_entropy_with_logits", bce(sigmoid(x)), y, kOperandSaturated,
       0, passes_weights},
      {"logsumexp(log(w) + x)", "the logarithm of a weighted sum", logsumexp(u),
       detach(as_is(logsumexp(u))) + as_is(log(sum(x))), kOperandInfinite, kOnlyIfSeen, has_weights},
      {"softmax(log(w) + x)", "a weighted share", softmax(u), x / as_is(y), kOperandInfinite, kOnlyIfSeen, has_weights},

      {"1 / (1 + exp(-x))", "sigmoid", 1 / (1 + exp(x)), sigmoid(-x), kDivisorOutOfRange},
      {"exp(x) / (1 + exp(x))", "sigmoid", exp(x) / (1 + exp(x)), sigmoid(x), kDivisorLarge},
      {"exp(x) / sum(exp(x))", "softmax", exp(x) / sum(exp(x)), softmax(x), kDivisorOutOfRange, 0,
       [](Match& m) { return m.same.is_hopeful || is_aligned(m.calls[0]); }},
      {"a quotient of sums of exponentials", "softmax, or exp of a difference of logsumexp", p / u,
       exp(log(p) - log(u)), kDivisorOutOfRange, kOnlyAtSymptoms | kNeedsDouble,
       [](Match& m) { return is_positive(m[u]) && may_overflow(m[u]) && may_overflow(m[p]); }},
      {"y / (1 + exp(-x))", "sigmoid", y / (1 + exp(x)), y * sigmoid(-x), kDivisorOutOfRange},
      {"sin(x) / x", "sinc(x / pi)", sin(x) / x, sine_ratio(x), kNumeratorSmall, kOnlyAtSymptoms},
      {"sin(x) / x", "sinc(x / pi)", sin(u * x) / x, u * sine_ratio(u * x), kNumeratorSmall, kOnlyAtSymptoms},
      {"(exp(x) - 1) / x", "expm1, or a series near 0", expm1(x) / x, exprel(x), kNumeratorSmall},
      {"(exp(x) - 1) / x", "expm1, or a series near 0", expm1(u * x) / x, u * exprel(u * x), kNumeratorSmall},
      {"(exp(x) - 1) / x", "expm1, or a series near 0", y * expm1(x) / x, y * exprel(x), kNumeratorSmall},
      {"x / norm(x)", "normalize", x / y, flat(x), kNan, kOnlyAtSymptoms | kIsDirection | kUnchecked, is_own_length},

      {"sqrt(x^2)", "abs", sqrt(square(x)), abs(x), kRootOutOfRange, kRoot},
      {of_squares, as_length, sqrt(s + t), hypot(signed_root(s), signed_root(t)), kRootOutOfRange, kRoot},
      {of_squares, as_length, sqrt(sum(s)), norm(signed_root(s)), kRootOutOfRange, kRoot},
      {of_squares, as_length, sqrt(var(x)), std_of_var(x), kRootOutOfRange, kRoot},
      {of_squares, as_length, signed_root(square(x)), x, kRootOutOfRange},
      {of_squares, as_length, signed_root(c * s), sqrt(c) * signed_root(s), kRootOutOfRange},
      {of_squares, as_length, signed_root(s), sqrt(s), kRootOutOfRange},
      {"norm(x)^2", "square, summed", square(sqrt(s)), s, kRootOutOfRange},

      {of_cosine, "angle_between", acos(cosine_similarity(u, v)), angle, kOperandNearOne, kOnlyAtSymptoms},
      {of_cosine, "angle_between", acos(sum(u * v) / (length_u * length_v)), angle, kOperandNearOne, kOnlyAtSymptoms,
       is_cosine},
      {of_cosine, "angle_between", acos(sum(u * v) / length_u / length_v), angle, kOperandNearOne, kOnlyAtSymptoms,
       is_cosine},
      {of_cosine, "angle_between", acos(sum(u * v) / length_v / length_u), angle, kOperandNearOne, kOnlyAtSymptoms,
       is_cosine},
      {of_cosine, "angle_between", acos(sum(u * v) / sqrt(sum(square(u)) * sum(square(v)))), angle, kOperandNearOne,
       kOnlyAtSymptoms, is_cosine},
      {of_cosine, "angle_between", acos(sum((u / length_u) * (v / length_v))), angle, kOperandNearOne, kOnlyAtSymptoms,
       has_unit_vectors},
      {of_cosine, "angle_between", acos(sum(normalize(u) * normalize(v))), angle, kOperandNearOne, kOnlyAtSymptoms,
       has_unit_vectors},
      {"U @ Vh of one svd", "linalg.polar", matrix_product(u, v), x, kAlways, kUnchecked, are_factors},
  };
}

}  // namespace
}  // namespace heads

bool is_weight(const Term& x) { return x->is_held && x->operand->kind != Operand::kDifferentiable && !is_positive(x); }

bool is_positive(const Term& x) {
  using heads::is_any, heads::is_factor;
  if (is_any(x, {&heads::exp, &heads::sigmoid, &heads::cosh, &heads::sech_squared, &heads::ndtr, &heads::erfc,
                 &heads::softmax}))
    return true;
  if (x.is(heads::pow)) return is_positive(x[0]);
  const c10::ArrayRef<Term> parts = c10::ArrayRef(x->arguments).slice(x.is(heads::where));
  const auto is_addend = [](const Term& y) { return is_positive(y) || (y.is_number() && y->number >= 0); };
  if (is_any(x, {&heads::mul, &heads::div}))
    return std::ranges::all_of(parts, is_factor) && std::ranges::any_of(parts, is_positive);
  return is_any(x, {&heads::add, &heads::sum, &heads::cumsum, &heads::move, &heads::where, &heads::square,
                    &heads::sqrt}) &&
         std::ranges::all_of(parts, is_addend) && std::ranges::any_of(parts, is_positive);
}

bool is_sum_of_squares(const Term& x) {
  if (x.is(heads::square) || x.is(heads::var)) return true;
  if (const auto [factor, core] = x.factored(); factor != 1) return factor > 0 && is_sum_of_squares(core);
  return heads::is_any(x, {&heads::add, &heads::sum, &heads::move}) &&
         std::ranges::all_of(x->arguments, is_sum_of_squares);
}

const std::vector<Identity>& identities() {
  static const auto* all = new std::vector(heads::make_identities());
  return *all;
}

}  // namespace gradops::ops::stabilize
