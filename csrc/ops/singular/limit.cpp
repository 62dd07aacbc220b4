// The elementwise calls that follow the source run again in float64, with their tangents, at points that approach the
// singular one. Where a call's tangent settles, the singularity has healed: the limit of that tangent times the call's
// own incoming gradient is its part of the result. An entry has a limit only if every live path heals.
#include "ops/singular/limit.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/nonzero.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/take.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include <map>

#include "ops/autograd/modes.h"
#include "ops/core/types.h"
#include "ops/pointwise/graph_op.h"
#include "ops/pointwise/live.h"
#include "ops/singular/peek.h"

namespace gradops::ops::singular {
namespace {

// The distances are 2^-8, 2^-12 and so on. The last, 2^-100, suits a formula whose own scale is 1e-20.
constexpr int64_t kPoints = 24;
constexpr int64_t kEntriesTogether = 1024;  // so that the points of each call stay in the cache

// The limit of a sequence of tangents, if its values approach `value`. Aitken's extrapolation removes the leading power
// of the distance, whatever that is.
std::optional<double> limit_of(const double* tangents, const double* values, int64_t stride, double value, double eps) {
  const auto t = [&](int k) { return tangents[k * stride]; };
  const auto extrapolated = [&](int k) {
    const double first = t(k + 1) - t(k), second = t(k + 2) - t(k + 1);
    if (std::abs(second) <= 0x1p-48 * std::abs(t(k + 2))) return t(k + 2);
    return std::abs(second) < 0.9 * std::abs(first) ? t(k + 2) - second * second / (second - first) : math::kNan;
  };
  // A tangent can also settle far from the point, where a steep function has saturated.
  double farthest = 0, scale = 0, best = math::kNan, least_error = math::kInfinity;
  for (int k = 0; k + 3 < kPoints && std::isfinite(value); ++k) {
    const double gap = std::abs(values[k * stride] - value);
    if (std::isfinite(gap)) farthest = std::max(farthest, gap);
    if (!(gap <= std::max(0x1p-10, 8 * eps) * std::max(std::abs(value), farthest))) continue;
    if (scale == 0) scale = std::max(std::abs(t(k)), std::abs(t(k + 1)));
    const double estimate = extrapolated(k + 1), error = std::abs(estimate - extrapolated(k));
    if (error < least_error) {
      best = estimate, least_error = error;
    } else if (least_error <= 0x1p-20 * scale || !std::isfinite(t(k + 3))) {
      break;  // rounding has taken over
    }
    if (least_error <= 0x1p-44 * scale) break;
    if (std::abs(t(k + 3)) > 4 * scale) return std::nullopt;  // before rounding makes a diverging tangent look settled
  }
  if (!(least_error <= 0x1p-20 * scale)) return std::nullopt;
  return std::abs(best) <= 4 * least_error + 0x1p-44 * scale ? 0 : best;
}

// The calls after a source, at some of its entries. A row of each tensor is a point, and a column is an entry.
class Approach {
 public:
  Approach(const Visit& source, const Tensor& entries) : source_(source), entries_(entries) {}

  // For the source's operand of that number. NaN where there is none.
  Tensor limits(int operand) {
    const Watch& watch = source_.watch;
    Tensor total = at::zeros_like(entries_, at::kDouble);
    choose_points();
    std::map<uint64_t, const Visit*> visits;  // in the order of the forward pass
    collect(source_, visits);
    std::map<const Watch*, Tensor> tangents;
    for (const auto& [number, visit] : visits) {
      const Watch& own = visit->watch;
      Tensor tangent = &own == &watch ? times_slope(own, operand, at::ones_like(near_)) : at::zeros_like(near_);
      for (int k = 0; k < own.replay->rule->info.operand_count() && &own != &watch; ++k) {
        const auto found = tangents.find(producer_of(own, k));
        if (found != tangents.end()) tangent = tangent + times_slope(own, k, found->second);
      }
      heal(*visit, tangent, total);
      tangents[&own] = tangent;
    }
    // An infinite operand comes from another source, which decides, or from a mask.
    return total.masked_fill_(point_.isinf(), 0);
  }

 private:
  Tensor at_entries(const Tensor& x) const {
    return at::take(x.detach().expand(source_.grad.sizes()), entries_).to(at::kDouble);
  }

  static const Watch* producer_of(const Watch& watch, int operand) {
    const int edge = watch.replay->edges[operand];
    return edge >= 0 && std::cmp_less(edge, watch.producers.size()) ? watch.producers[edge] : nullptr;
  }

  bool fits(const Watch* watch) const {
    return watch && watch->replay && watch->replay->value.sizes() == source_.grad.sizes();
  }

  void collect(const Visit& visit, std::map<uint64_t, const Visit*>& visits) const {
    if (!visits.emplace(visit.watch.node.sequence_nr(), &visit).second) return;
    for (const Flow& flow : visit.inflows) {
      if (flow.from && fits(&flow.from->watch) && is_readable(flow.from->grad)) collect(*flow.from, visits);
    }
  }

  // An operand as the call got it. NaN if it has been overwritten.
  Tensor given(const Watch& watch, int operand) const {
    const IValue& x = watch.replay->arguments[operand];
    const bool is_intact =
        x.isTensor() && x.toTensor()._version() == watch.replay->versions[operand] && has_memory(x.toTensor());
    return is_intact ? at_entries(x.toTensor())
                     : at::full_like(entries_, x.isTensor() ? math::kNan : x.toScalar().toDouble(), at::kDouble);
  }

  // Chooses the points, on the side of the domain. An overflow is approached from where the value is still finite.
  void choose_points() {
    const Watch& watch = source_.watch;
    point_ = given(watch, watch.singularity->operand);
    const Tensor steps = at::arange(2, kPoints + 2, point_.options()).unsqueeze(1), distances = (-4 * steps).exp2();
    if (watch.singularity->sign == Singularity::kOverflow) {
      near_ = (12 * steps).copysign(point_);
      return;
    }
    const Tensor actual = actual_value(watch);
    near_ = point_ + distances;
    const Tensor above = value(watch)[0];
    values_.clear(), operands_.clear();
    near_ = point_ + at::where(above.isnan().logical_or((above * actual).lt(0)), -distances, distances);
  }

  Tensor actual_value(const Watch& watch) const {
    const Replay& replay = *watch.replay;
    const bool is_intact = replay.value._version() == replay.version_of_value && has_memory(replay.value);
    return is_intact ? at_entries(replay.value) : at::full_like(entries_, math::kNan, at::kDouble);
  }

  const Stack& operands(const Watch& watch) {
    if (const auto found = operands_.find(&watch); found != operands_.end()) return found->second;
    const Watch& source = source_.watch;
    const auto edge_of = [](const Watch& x, int k) {
      return x.replay->edges[k] < 0 ? Edge() : x.node.next_edge(x.replay->edges[k]);
    };
    const Edge moving = edge_of(source, source.singularity->operand);
    Stack arguments = watch.replay->arguments;
    for (int k = 0; k < watch.replay->rule->info.operand_count(); ++k) {
      const bool is_point = &watch == &source && k == source.singularity->operand;
      const bool is_twin = moving.is_valid() && edge_of(watch, k) == moving &&
                           (source.singularity->sign != Singularity::kOverflow || watch.singularity);
      const Watch* producer = &watch == &source ? nullptr : producer_of(watch, k);
      if (is_point || is_twin) {
        arguments[k] = near_;
      } else if (!producer) {
        arguments[k] = given(watch, k).expand_as(near_);
      } else {
        arguments[k] = fits(producer) && depth_ < 32 ? value(*producer) : at::full_like(near_, math::kNan);
      }
    }
    return operands_[&watch] = std::move(arguments);
  }

  Tensor value(const Watch& watch) {
    if (const auto found = values_.find(&watch); found != values_.end()) return found->second;
    ++depth_;
    Tensor result = pointwise::rule_op(*watch.replay->rule).call(operands(watch))[0];
    --depth_;
    // Another source may sit on its own singular point, and approach it at a rate that is not known.
    if (watch.singularity && &watch != &source_.watch)
      result = result + 0 * times_slope(watch, watch.singularity->operand, at::ones_like(near_));
    return values_[&watch] = result;
  }

  Tensor times_slope(const Watch& watch, int operand, const Tensor& tangent) {
    Stack arguments = operands(watch);
    arguments.insert(arguments.begin(), tangent);
    return pointwise::rule_op(*watch.replay->rule, graph::mask_of(operand)).call(std::move(arguments))[0].contiguous();
  }

  // Whether a gradient reaches the call, or would, other than through the calls that run again.
  Tensor is_live_outside(const Visit& visit) const {
    const Tensor grad = at_entries(visit.grad);
    Tensor rest = grad, size = grad.abs(), is_live = at::zeros_like(entries_, at::kBool);
    for (const Flow& flow : visit.inflows) {
      if (flow.from && fits(&flow.from->watch) && is_readable(flow.from->grad)) {
        rest = rest - at_entries(flow.gradient), size = size + at_entries(flow.gradient).abs();
      } else {
        for (const Tensor& witness : flow.witnesses) is_live.logical_or_(at_entries(witness));
      }
    }
    return is_live.logical_or_(rest.abs().le(2 * epsilon_of(visit.grad.scalar_type()) * size).logical_not());
  }

  // Adds the call's part to the total, and zeroes its tangent, at each entry where that settles.
  void heal(const Visit& visit, Tensor& tangent, const Tensor& total) {
    const Tensor values = value(visit.watch).contiguous(), actual = actual_value(visit.watch),
                 grad = at_entries(visit.grad);
    const Tensor is_open = is_live_outside(visit);
    const int64_t count = entries_.numel();
    double *tangents = tangent.data_ptr<double>(), *sums = total.data_ptr<double>();
    for (int64_t i = 0; i < count; ++i) {
      bool moves = false;
      for (int k = 0; k < kPoints; ++k) moves |= tangents[k * count + i] != 0;
      const std::optional<double> limit =
          !moves ? 0
                 : limit_of(tangents + i, values.data_ptr<double>() + i, count, actual.data_ptr<double>()[i],
                            epsilon_of(visit.watch.replay->value.scalar_type()));
      if (limit && moves) sums[i] += *limit * grad.data_ptr<double>()[i];
      if (!limit && is_open.data_ptr<bool>()[i]) sums[i] = math::kNan;
      for (int k = 0; k < kPoints && limit; ++k) tangents[k * count + i] = 0;
    }
  }

  const Visit& source_;
  const Tensor entries_;
  Tensor point_, near_;
  std::map<const Watch*, Stack> operands_;
  std::map<const Watch*, Tensor> values_;
  int depth_ = 0;
};

}  // namespace

Tensor with_values(const Tensor& x, const Tensor& values) {
  return (*pointwise::GraphOp::of_text("v1 tt; detach $1; custom $2 $0 1; return $3"))({x, values})[0];
}

void take_limits(const Visit& source, const Tensors& witnesses, Tensors& results) {
  if (!is_readable(source.grad) || !std::ranges::all_of(witnesses, is_readable)) return;
  for (size_t k = 0; k < results.size(); ++k) {
    Tensor& result = results[k];
    if (!result.defined() || result.sizes() != source.grad.sizes()) continue;
    if (!*has_entry(result, kNan)) continue;
    Tensor values;
    {
      const at::NoGradGuard no_grad;
      const Tensor is_live = pointwise::where_live(witnesses, 1, source.grad, at::kBool);
      const Tensor all =
          at::nonzero(is_live.logical_and(result.isnan()).logical_and(source.grad.eq(0)).flatten()).flatten();
      if (all.numel() == 0) continue;
      values = result.detach().clone(at::MemoryFormat::Contiguous);
      for (const Tensor& entries : all.split(kEntriesTogether))
        values.put_(entries, Approach(source, entries).limits(k).to(values.scalar_type()));
    }
    result = with_values(result, values);  // whose derivatives are NaN at a limit
  }
}

}  // namespace gradops::ops::singular
