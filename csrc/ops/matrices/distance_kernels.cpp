#include "ops/matrices/distance_kernels.h"

#include <ATen/ExpandUtils.h>

#include "kernels/pairs/plan.h"
#include "ops/rows/row_op.h"

namespace gradops::ops::matrices::distances {
namespace {

using kernels::pairs::PairPlan, kernels::pairs::kPadding;

// The tensors of a call with one batch dimension.
class Batch {
 public:
  explicit Batch(const Call& call) {
    for (const IValue& x : call.operands()) {
      sizes_ = at::infer_size_dimvector(sizes_, x.toTensor().sizes().slice(0, x.toTensor().dim() - 2));
    }
  }
  Tensor flat(const Tensor& x) const {
    return x.expand(sizes_with(x)).reshape({c10::multiply_integers(sizes_), x.size(-2), x.size(-1)});
  }
  Tensor restored(const Tensor& x) const { return x.contiguous().view(sizes_with(x)); }

 private:
  c10::DimVector sizes_with(const Tensor& x) const {
    c10::DimVector sizes = sizes_;
    sizes.append({x.size(-2), x.size(-1)});
    return sizes;
  }
  c10::DimVector sizes_;
};

// Zeros for so many rows of a number for each point. The spare cache line keeps the rows in different sets of the
// cache.
Tensor padded_like(const Tensor& points, int64_t rows) {
  const int64_t count = points.size(1), pitch = (count + kPadding - 1) / kPadding * kPadding + 16;
  return points.new_zeros({points.size(0), rows, pitch}).narrow(2, 0, count);
}

Tensor transposed(const Tensor& points) { return padded_like(points, points.size(2)).copy_(points.mT()); }

void run(PairPlan plan, std::initializer_list<Tensor> operands) {
  const Tensor& first = *operands.begin();
  plan.is_double = first.scalar_type() == at::kDouble;
  plan.batch = first.size(0);
  for (int k = 0; const Tensor& x : operands) {
    if (x.defined()) plan.operands[k] = {const_cast<void*>(x.const_data_ptr()), x.stride(0), x.stride(1), x.stride(2)};
    ++k;
  }
  if (plan.batch * plan.rows * plan.columns > 0) launch(plan, first.device());
}

PairPlan over_pairs(PairPlan::Algorithm algorithm, const Tensor& x, const Tensor& y) {
  const int64_t depth = algorithm == PairPlan::kWeights ? 0 : x.size(2);
  return {.algorithm = algorithm, .rows = x.size(1), .columns = y.size(1), .depth = depth, .steps_of_task = depth + 1};
}

// The points as seen from the mean of y, and their lengths from there. All are undefined where a matrix product would
// not pay: it halves the work of each coordinate, and costs some passes over the points and the pairs.
struct Centred {
  Centred(const Tensor& given_x, const Tensor& given_y) {
    if (given_x.size(2) < 32 || std::min(given_x.size(1), given_y.size(1)) < 16) return;
    // Any centre is right, and some points tell one that is near enough.
    const Tensor some = given_y.slice(1, 0, {}, given_y.size(1) / 16),
                 centre = some.mean(1, /*keepdim=*/true).nan_to_num_(0, 0, 0);
    // Sixteen points around the origin have a mean of a quarter of their length.
    const bool is_centred =
        some.is_cpu() && centre.square().mean().item<double>() < some.square().mean().item<double>() / 8;
    x = is_centred ? given_x : given_x - centre, y = is_centred ? given_y : given_y - centre;
    const auto lengths = [](const Tensor& points) {
      return rows::op_named("norm").call({points, std::vector<int64_t>{-1}, true})[0];
    };
    x_lengths = lengths(x), y_lengths = lengths(y).mT();
  }
  Tensor x, y, x_lengths, y_lengths;
};

// A GPU is not waited for.
bool may_have(const Tensor& x) { return !x.is_cpu() || x.count_nonzero().item<int64_t>() > 0; }
// A point that is not finite has NaN or zeros as its weights, and must not spoil the zeros of the others.
Tensor finite(const Tensor& x) {
  return x.is_cpu() && std::isfinite(x.sum().item<double>()) ? x : x.nan_to_num(0, 0, 0);
}

// The sum over i of weights(i, j) (y(j) - x(i)).
Tensor exact_pulls(const Tensor& weights, const Tensor& x, const Tensor& y) {
  const int64_t depth = x.size(2), others = x.size(1), tile = 8;  // a GPU shares the coordinates among threads
  const Tensor sums = padded_like(y, 2 * depth),
               padded_x = x.new_zeros({x.size(0), (others + tile - 1) / tile * tile, depth});
  padded_x.narrow(1, 0, others).copy_(finite(x));
  const int64_t rows = x.is_cpu() ? 1 : (depth + 3) / 4;
  run({PairPlan::kPulls, {}, {}, rows, y.size(1), depth, others, others * depth + 1},
      {weights, padded_x, transposed(finite(y)), sums});
  return (sums.narrow(1, 0, depth) + sums.narrow(1, depth, depth).nan_to_num_(0, 0, 0)).mT();
}

}  // namespace

Tensors compute_distances(const Call& call) {
  const Batch batch(call);
  Tensor x = batch.flat(call["x"]), y = batch.flat(call["y"]);
  const Centred centred(x, y);
  const Tensor products = centred.x.defined() ? centred.x.bmm(centred.y.mT()) : Tensor();
  const bool may_skip_near =
      products.defined() && x.is_cpu() && 4 * x.size(2) > x.size(1);  // transposing y costs more than a try
  const Tensor result =
      products.defined() && !may_skip_near ? products : x.new_empty({x.size(0), x.size(1), y.size(1)});
  const bool swaps = y.size(1) < std::min<int64_t>(x.size(1), 8);  // so that the lanes have columns
  if (swaps) std::swap(x, y);
  const auto run_with = [&](const Tensor& columns) {
    run(over_pairs(PairPlan::kDistances, x, y),
        {x, columns, swaps ? result.mT() : result, centred.x_lengths, centred.y_lengths, products});
  };
  if (may_skip_near) run_with({});
  if (!may_skip_near || std::isnan(result.sum().item<double>())) run_with(transposed(y));
  return {batch.restored(result)};
}

Tensors compute_gradients(const Call& call) {
  const Batch batch(call);
  const Tensor x = batch.flat(call["x"]), y = batch.flat(call["y"]), distances = batch.flat(call["distances"]);
  const Centred centred(x, y);
  const Tensor near = distances.new_empty(distances.sizes()),
               far = centred.x.defined() ? near.new_empty(near.sizes()) : Tensor();
  run(over_pairs(PairPlan::kWeights, x, y),
      {batch.flat(call["grad"]), distances, near, centred.x_lengths, centred.y_lengths, far});
  const bool has_near = !far.defined() || may_have(near);
  const bool is_finite =
      !far.defined() ||
      (x.is_cpu() && std::isfinite((centred.x_lengths.sum() + centred.y_lengths.sum()).item<double>()));
  const auto gradient = [&](bool of_x) {
    const Tensor &own = of_x ? x : y, &other = of_x ? y : x;
    if (!call.option(of_x ? "for_x" : "for_y").toBool()) return own.new_zeros(own.sizes());
    const Tensor of_near = has_near ? exact_pulls(of_x ? near.mT() : near, other, own) : Tensor();
    if (!far.defined()) return of_near;
    const auto points = [&](bool is_x) {
      return is_finite ? (is_x ? centred.x : centred.y) : finite(is_x ? centred.x : centred.y);
    };
    const Tensor weights = of_x ? far : far.mT();
    const Tensor of_far = (points(of_x) * weights.sum(2, /*keepdim=*/true)).baddbmm_(weights, points(!of_x), 1, -1);
    return has_near ? of_far.add_(of_near) : of_far;
  };
  return {batch.restored(gradient(true)), batch.restored(gradient(false))};
}

Tensors compute_products(const Call& call) {
  const Batch batch(call);
  const Tensor x = batch.flat(call["x"]), y = batch.flat(call["y"]),
               result = x.new_empty({x.size(0), x.size(1), y.size(1)});
  run(over_pairs(PairPlan::kProducts, x, y),
      {x, transposed(y), result, batch.flat(call["dx"]), transposed(batch.flat(call["dy"]))});
  return {batch.restored(result)};
}

}  // namespace gradops::ops::matrices::distances
