#include "ops/pairs/distance_kernels.h"

#include <ATen/ExpandUtils.h>

#include "kernels/pairs/plan.h"
#include "ops/rows/row_op.h"

namespace gradops::ops::pairs {
namespace {

using kernels::pairs::PairPlan, kernels::pairs::kPadding;

// The batch of a call, as one dimension.
class Batch {
 public:
  explicit Batch(const Call& call) {
    for (const IValue& x : call.operands()) {
      sizes_ = at::infer_size_dimvector(sizes_, x.toTensor().sizes().slice(0, x.toTensor().dim() - 2));
    }
  }
  // Skips the views when there is no batch, since they would be much of a small call's time.
  Tensor flat(const Tensor& x) const {
    if (sizes_.empty()) return x;
    return x.expand(sizes_with(x)).reshape({c10::multiply_integers(sizes_), x.size(-2), x.size(-1)});
  }
  Tensor restored(const Tensor& x) const { return sizes_.size() <= 1 ? x : x.view(sizes_with(x)); }

 private:
  c10::DimVector sizes_with(const Tensor& x) const {
    c10::DimVector sizes = sizes_;
    sizes.append({x.size(-2), x.size(-1)});
    return sizes;
  }
  c10::DimVector sizes_;
};

Tensor allocate_like(const Tensor& x, int64_t rows, int64_t columns) {
  c10::SymDimVector sizes(x.sym_sizes());
  sizes.end()[-2] = rows, sizes.back() = columns;
  return Layout::dense(std::move(sizes), contiguous_order(x.dim())).allocate(x.scalar_type(), x.device());
}

// A flattened batch, which the kernel may read as transposed.
struct Operand {
  Operand(const Tensor& x = {}, bool is_transposed = false) : x(x), is_transposed(is_transposed) {}
  kernels::pairs::PairOperand described() const {
    return {const_cast<void*>(x.const_data_ptr()), x.dim() > 2 ? x.stride(0) : 0, x.stride(is_transposed ? -1 : -2),
            x.stride(is_transposed ? -2 : -1)};
  }
  Tensor x;
  bool is_transposed;
};

void run(PairPlan plan, std::initializer_list<Operand> operands) {
  const Tensor& first = operands.begin()->x;
  plan.is_double = first.scalar_type() == at::kDouble;
  plan.batch = first.dim() > 2 ? first.size(0) : 1;
  for (int k = 0; const Operand& operand : operands) {
    if (operand.x.defined()) plan.operands[k] = operand.described();
    ++k;
  }
  if (plan.batch * plan.rows * plan.columns > 0) launch(plan, first.device());
}

PairPlan over_pairs(PairPlan::Algorithm algorithm, const Tensor& x, const Tensor& y) {
  const int64_t depth = algorithm == PairPlan::kWeights ? 0 : x.size(-1);
  return {algorithm, {}, {}, x.size(-2), y.size(-2), depth, 0, depth + 1};
}

PairPlan over_coordinates(PairPlan::Algorithm algorithm, const Tensor& points) {
  return {.algorithm = algorithm, .rows = points.size(-1), .columns = points.size(-2), .steps_of_task = 4};
}

// Zeros with `rows` rows and a column for each point, padded to kPadding. One extra cache line per row keeps the rows
// in different cache sets.
Tensor padded_like(const Tensor& points, int64_t rows) {
  return allocate_like(points, rows, (points.size(-2) + kPadding - 1) / kPadding * kPadding + 16).zero_();
}

Tensor transposed(const Tensor& points, PairPlan::Algorithm copy = PairPlan::kCopy) {
  const Tensor result = padded_like(points, points.size(-1));
  run(over_coordinates(copy, points), {{points, /*is_transposed=*/true}, result});
  return result;
}

// The points minus the mean of y, and their norms. All are undefined where a matmul would not be faster: it halves the
// work per coordinate, but adds passes over the points and the pairs, and the overhead of more calls.
struct Centred {
  Centred(const Tensor& given_x, const Tensor& given_y) {
    const int64_t depth = given_x.size(-1), rows = given_x.size(-2), columns = given_y.size(-2);
    if (depth < 32 || std::min(rows, columns) < 16 || depth * rows * columns < 1 << 19) return;
    // The result is correct for any centre, so the mean of a sample of the points is good enough.
    const Tensor some = given_y.slice(-2, 0, {}, columns / 16),
                 centre = some.mean(-2, /*keepdim=*/true).nan_to_num_(0, 0, 0);
    // If the data is already centred, the mean of 16 points has about a quarter of their norm.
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

// Whether x may have a non-zero entry. Always true on a GPU, to avoid a synchronisation.
bool may_have(const Tensor& x) { return !x.is_cpu() || x.count_nonzero().item<int64_t>() > 0; }

// What Pulls reads of each pair.
struct Pairs {
  Tensor weights, grad, distances;
};

// The sum over i of weights(i, j) (y(j) - x(i)). of_x and of_y are x and y transposed, with non-finite entries zeroed.
Tensor exact_pulls(const Pairs& pairs, bool is_transposed, const Tensor& x, const Tensor& y, const Tensor& of_x,
                   const Tensor& of_y) {
  const int64_t depth = x.size(-1), others = x.size(-2), count = y.size(-2);
  // A GPU splits the i into parts, for up to 2^18 threads. The partial sums take at most twice the weights' memory.
  const int64_t most_parts = std::min(others / std::max<int64_t>(depth, 32), (1 << 18) / std::max<int64_t>(count, 1));
  const int64_t parts = x.is_cpu() ? 1 : std::clamp<int64_t>(most_parts, 1, 256);
  const Tensor sums = padded_like(y, 2 * parts * depth), result = allocate_like(y, count, depth);
  run({PairPlan::kPulls, {}, {}, parts, count, depth, others, others * depth + 1}, {{pairs.weights, is_transposed},
                                                                                    of_x,
                                                                                    of_y,
                                                                                    sums,
                                                                                    {pairs.grad, is_transposed},
                                                                                    {pairs.distances, is_transposed}});
  PairPlan join = over_coordinates(PairPlan::kJoin, y);
  join.others = parts;
  run(join, {sums, {result, /*is_transposed=*/true}});
  return result;
}

}  // namespace

Tensors compute_distances(const Call& call) {
  const Batch batch(call);
  Tensor x = batch.flat(call["x"]), y = batch.flat(call["y"]);
  const Centred centred(x, y);
  const Tensor products = centred.x.defined() ? centred.x.matmul(centred.y.mT()) : Tensor();
  // Try first without y's costly transpose, which only near pairs need. If x is y, there are always near pairs.
  const bool may_skip_near =
      products.defined() && x.is_cpu() && 4 * x.size(-1) > x.size(-2) && !call["x"].is_same(call["y"]);
  const Tensor result = products.defined() && !may_skip_near ? products : allocate_like(x, x.size(-2), y.size(-2));
  const bool swaps = y.size(-2) < std::min<int64_t>(x.size(-2), 8);  // the lanes run over y, so avoid a short y
  if (swaps) std::swap(x, y);
  const auto run_with = [&](const Tensor& columns) {
    run(over_pairs(PairPlan::kDistances, x, y),
        {x, columns, {result, swaps}, centred.x_lengths, centred.y_lengths, products});
  };
  if (may_skip_near) run_with({});
  if (!may_skip_near || std::isnan(result.sum().item<double>())) run_with(transposed(y));
  return {batch.restored(result)};
}

Tensors compute_gradients(const Call& call) {
  const Batch batch(call);
  const Tensor points[] = {batch.flat(call["x"]), batch.flat(call["y"])};
  const auto& [x, y] = points;
  const Centred centred(x, y);
  const bool has_far = centred.x.defined();
  const Tensor near = allocate_like(x, x.size(-2), y.size(-2)), far = has_far ? near.new_empty(near.sizes()) : Tensor();
  const Pairs pairs{near, batch.flat(call["grad"]), batch.flat(call["distances"])};
  run(over_pairs(PairPlan::kWeights, x, y),
      {pairs.grad, pairs.distances, near, centred.x_lengths, centred.y_lengths, far});
  const bool has_near = !has_far || may_have(near);
  const bool is_finite =
      has_far && x.is_cpu() && std::isfinite((centred.x_lengths.sum() + centred.y_lengths.sum()).item<double>());
  Tensor transposes[2], finite[] = {centred.x, centred.y};
  for (int k = 0; k < 2; ++k) {
    if (has_near) transposes[k] = transposed(points[k], PairPlan::kFiniteCopy);
    if (has_far && !is_finite) finite[k] = finite[k].nan_to_num(0, 0, 0);
  }
  const auto gradient = [&](int own, int other) {
    if (!call.option(own == 0 ? "for_x" : "for_y").toBool()) return points[own].new_zeros(points[own].sizes());
    const Tensor of_near =
        has_near ? exact_pulls(pairs, own == 0, points[other], points[own], transposes[other], transposes[own])
                 : Tensor();
    if (!has_far) return of_near;
    const Tensor weights = own == 0 ? far : far.mT(), of_far = finite[own] * weights.sum(-1, /*keepdim=*/true);
    points[0].dim() > 2 ? of_far.baddbmm_(weights, finite[other], 1, -1) : of_far.addmm_(weights, finite[other], 1, -1);
    return has_near ? of_far.add_(of_near) : of_far;
  };
  return {batch.restored(gradient(0, 1).contiguous()), batch.restored(gradient(1, 0).contiguous())};
}

Tensors compute_products(const Call& call) {
  const Batch batch(call);
  const Tensor x = batch.flat(call["x"]), y = batch.flat(call["y"]), result = allocate_like(x, x.size(-2), y.size(-2));
  run(over_pairs(PairPlan::kProducts, x, y),
      {x, transposed(y), result, batch.flat(call["dx"]), transposed(batch.flat(call["dy"]))});
  return {batch.restored(result)};
}

}  // namespace gradops::ops::pairs
