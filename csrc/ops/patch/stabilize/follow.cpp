#include "ops/patch/stabilize/follow.h"

#include <c10/util/hash.h>

#include "ops/autograd/modes.h"
#include "ops/core/types.h"
#include "ops/patch/stabilize/mend.h"
#include "ops/singular/peek.h"
#include "ops/singular/watch.h"

namespace gradops::ops::stabilize {
namespace following {

// In calls. A running sum would otherwise remember all its terms, and a loop all its states. Behind a function's
// operand, patterns look only a little way.
constexpr int kMostCalls = 48, kMostBehindFunction = 12, kMostWithoutFunction = 3;
constexpr size_t kMostParts = 8;  // of a cat or a split

// A Python number, or a tensor that acts as one beside a larger operand.
std::optional<double> number_in(const Tensor& x, bool has_larger) {
  if (x.dim() > 0 || x.requires_grad() || !x.is_cpu() || x.is_complex() || has_record(x)) return std::nullopt;
  const Tensor inner = is_wrapped(x) ? singular::peek(x, /*only_constant=*/true) : x;
  if (!inner.defined() || inner.dim() > 0) return std::nullopt;
  if (inner.unsafeGetTensorImpl()->is_wrapped_number()) return unwrap_number(inner).toDouble();
  if (!has_larger || has_tangent(x) || !singular::peek(inner).defined() || inner.element_size() < 4 ||
      !inner.is_floating_point())
    return std::nullopt;
  return inner.element_size() == 4 ? *static_cast<const float*>(inner.const_data_ptr())
                                   : *static_cast<const double*>(inner.const_data_ptr());
}

int matrix_change_of(const Followed& call, const Tensor& output) {
  const Tensor& x = call.arguments[0].toTensor();
  if (x.dim() < 2 || output.dim() < 2 || !equal(x.sym_numel(), output.sym_numel())) return 0;
  if (!output.is_view() && !call.reading.is_view) return 0;
  const auto is_axis = [&](int64_t to, int64_t from) {
    return equal(output.sym_size(to), x.sym_size(from)) &&
           (call.reading.is_view || equal(output.sym_stride(to), x.sym_stride(from)));
  };
  bool keeps_batch = call.reading.is_view || x.dim() == output.dim() || x.dim() == 2;
  for (int64_t d = -3; keeps_batch && !call.reading.is_view && -d <= x.dim(); --d)
    keeps_batch = is_axis(d, d) || equal(x.sym_size(d), 1);
  return !keeps_batch                                                  ? 0
         : is_axis(-1, -1) && is_axis(-2, -2)                          ? 1
         : !call.reading.is_view && is_axis(-1, -2) && is_axis(-2, -1) ? -1
                                                                       : 0;
}

bool is_square(const Followed& call) {
  const IValue& y = call.arguments[1];
  if (!y.isTensor()) return (y.isDouble() || y.isInt()) && y.toScalar().equal(2);
  const Tensor &a = call.arguments[0].toTensor(), &b = y.toTensor();
  return a.is_same(b) || (a.is_view() && b.is_view() && a._base().is_same(b._base()) && Held(a).is_same(Held(b)));
}

// torch.distributions expands each parameter, mostly to the shape that it has. Such a call is no move.
const Reading& reading_of(const Followed& call, const Tensor& output) {
  static const Reading &expand = readings().at("expand"), &alias = readings().at("alias");
  if (call.reading.of_square && is_square(call)) return *call.reading.of_square;
  return &call.reading == &expand && is_readable(output) && output.sizes() == call.arguments[0].toTensor().sizes()
             ? alias
             : call.reading;
}

struct Found {
  size_t position;
  const Tensor& tensor;
  Record* origin;
};

// The tensors among the arguments, and the numbers in place of those that act as one.
struct Operands {
  explicit Operands(const Followed& call) {
    const Arguments given = call.reading.joins ? call.arguments[0].toListRef() : call.arguments;
    for (size_t k = 0; k < given.size(); ++k) {
      if (!given[k].isTensor() || !given[k].toTensor().defined() || (k > 0 && call.reading.only_moves_first)) continue;
      const Tensor& x = given[k].toTensor();
      const auto is_larger = [](const IValue& y) { return y.isTensor() && y.toTensor().dim() > 0; };
      if (const std::optional<double> number = call.reading.takes_numbers && x.dim() == 0
                                                   ? number_in(x, std::ranges::any_of(given, is_larger))
                                                   : std::nullopt) {
        numbers.emplace_back(k, *number);
        continue;
      }
      Record* origin = record_of(x);
      tensors.push_back(
          {call.reading.joins ? 0 : k, x, origin && (call.begins || origin->is_direct) ? origin : nullptr});
      if (const Record* known = tensors.back().origin)
        has_origin = true, has_function |= known->has_function, is_direct |= known->is_direct;
    }
  }

  c10::SmallVector<Found, 3> tensors;
  c10::SmallVector<std::pair<size_t, double>, 2> numbers;
  bool has_origin = false, has_function = false, is_direct = false;
};

void mix(uint64_t& hash, uint64_t word) { hash = (std::rotl(hash, 23) ^ word) * 0x9e3779b97f4a7c15 + (hash >> 40); }

// With `holds_all`, it is the record of a formula's last call, which lives only while that is rescued.
RecordPointer make_record(const Followed& call, const Reading& reading, const Operands& given, size_t output,
                          bool holds_all) {
  RecordPointer record = c10::make_intrusive<Record>(call.op, reading, call.is_direct || given.is_direct);
  record->output = output, record->is_last = holds_all;
  const bool is_function = reading.role == Reading::kFunction;
  record->has_function = is_function || reading.role == Reading::kMarks || given.has_function;
  record->has_unsummed_function = is_function;
  mix(record->hash, uintptr_t(&reading) + output);
  for (const IValue& x : call.arguments)
    record->arguments.push_back(
        (x.isTensor() && !(reading.only_moves_first && !record->arguments.empty())) || x.isTensorList() ? IValue() : x);
  for (const auto& [position, number] : given.numbers) record->arguments[position] = number;
  for (size_t k = 0; k < record->arguments.size() && !reading.only_moves_first; ++k) {
    const IValue& x = record->arguments[k];
    if (x.isDouble() || x.isInt())
      mix(record->hash, k + std::bit_cast<uint64_t>(x.isInt() ? double(x.toInt()) : x.toDouble()));
  }
  for (const auto& [position, x, found] : given.tensors) {
    const int most = is_function && !reading.may_complete ? kMostBehindFunction
                     : found && found->has_function       ? kMostCalls - record->size
                                                          : kMostWithoutFunction;
    Record* origin = found && found->size <= most && reading.role != Reading::kMarks ? found : nullptr;
    const bool holds =
        reading.role != Reading::kMarks &&
        (holds_all || is_function || !origin || !origin->has_function || origin->reading->role == Reading::kMarks);
    const Operand::Kind kind = x.scalar_type() == at::kBool                                   ? Operand::kBool
                               : x.requires_grad() || has_tangent(x) || is_within_transform() ? Operand::kDifferentiable
                                                                                              : Operand::kConstant;
    record->operands.push_back({position, kind, RecordPointer::reclaim_copy(origin), holds ? Held(x) : Held()});
    record->has_unsummed_function |= origin && origin->has_unsummed_function && !reading.is_sum;
    record->size += origin ? origin->size : 0, record->rank = std::max(record->rank, x.dim());
    mix(record->hash, (origin ? origin->hash : 1) + 8 * position + kind);
  }
  return record;
}

bool can_follow(const Operands& given, const Tensor& output) {
  const auto is_fit = [](const Found& x) { return !x.tensor.is_complex(); };
  return output.is_floating_point() && output.element_size() > 1 && !equal(output.sym_numel(), 0) &&
         !given.tensors.empty() && given.tensors.size() <= kMostParts && std::ranges::all_of(given.tensors, is_fit);
}

GRADOPS_RARE void complete(const Followed& call, const Reading& reading, const Operands& given,
                           const Suspicion& suspicion, Tensor& output) {
  // With no patch, 1 - sigmoid(x) keeps its value. Only a tangent cannot wait to see whether a pole follows.
  const bool is_harmless =
      !call.is_patched && suspicion.identity->symptom == Symptom::kCancelled && !has_tangent(output);
  const bool may_rescue = call.rescues && !is_harmless;
  if (!may_rescue && !is_observed) return;
  const std::optional<bool> is_wrong = shows_symptom(suspicion, call.arguments, output);
  const bool tries = may_rescue && is_wrong.value_or(!(suspicion.identity->flags & Identity::kOnlyIfSeen));
  if (!tries && !is_observed) return;
  const Busy busy;
  const RecordPointer whole = make_record(call, reading, given, 0, /*holds_all=*/true);
  if (tries && mend(whole, suspicion, call.arguments, output)) {
    note_rewrite(suspicion.identity->formula, suspicion.identity->cure);
    return is_observed ? observe(whole, /*was_rescued=*/true, /*may_spoil_gradient=*/false) : void();
  }
  const Depth depth = suspicion.identity->flags & Identity::kOnlyValue ? Depth::kShallow : Depth::kFull;
  const std::shared_ptr<Formula> formula =
      tries ? Formula::of(whole, [](const Operand&) { return true; }, depth) : nullptr;
  const Tensor rescued = formula ? rescue(*formula, call.arguments, output) : Tensor();
  if (rescued.defined())
    output = rescued, note_rewrite(formula->rewrite.identity->formula, formula->rewrite.identity->cure);
  if (is_observed) observe(whole, rescued.defined(), is_wrong != false && !needs_only_value(suspicion, output));
}

}  // namespace following

[[gnu::hot]] void follow(const Followed& call, Tensors& outputs) {
  using namespace following;
  if (call.reading.accepts && !call.reading.accepts(call.op, call.arguments)) return;
  const Reading& reading = reading_of(call, outputs[0]);
  const Operands given(call);
  const bool is_product = reading.of_square && reading.role == Reading::kScales;
  const bool begins =
      call.begins && (reading.role == Reading::kScales ? given.tensors.size() == 1 || is_product : may_begin(reading));
  if (!(begins || given.has_function || (given.has_origin && reading.takes_products)) || outputs.size() > kMostParts ||
      !can_follow(given, outputs[0]))
    return;
  if (!reading.only_moves_first && std::ranges::any_of(call.arguments, [](const IValue& x) {
        return x.isSymFloat() || x.isSymInt() || x.isComplexDouble();
      }))
    return;

  thread_local uint64_t serial = 0;
  ++serial;
  for (size_t k = 0; k < (reading.has_outputs ? outputs.size() : 1); ++k) {
    if (k == 1 && reading.role == Reading::kFunction) continue;  // the singular values
    const RecordPointer record = make_record(call, reading, given, k, /*holds_all=*/false);
    if (reading.only_moves_first) mix(record->hash, record->matrix_change = matrix_change_of(call, outputs[k]));
    record->serial = serial;
    const bool is_futile = reading.only_scales ? given.tensors.size() == 1 && given.tensors[0].position == 0
                                               : reading.role == Reading::kScales && !record->has_unsummed_function;
    if (reading.may_complete && given.has_origin && !is_futile) {
      if (const Suspicion suspicion = suspicion_of(*record); suspicion.identity)
        complete(call, reading, given, suspicion, outputs[0]);
    }
    const auto is_operand = [&](const Found& x) { return x.tensor.is_same(outputs[k]); };
    if (reading.role != Reading::kEnds && std::ranges::none_of(given.tensors, is_operand)) record->describe(outputs[k]);
  }
}

}  // namespace gradops::ops::stabilize
