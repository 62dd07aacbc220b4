// Linear systems. docs/linalg.md has the formulas.
#include "ops/matrices/solve.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/linalg_lu_factor_ex.h>

#include "ops/matrices/lu.h"
#include "ops/matrices/zero_rule.h"

namespace gradops::ops::matrices::solve {

using namespace kernels::matrices;

// The formulas take b, x and their like as matrices. A vector is one column.
struct Columns {
  explicit Columns(const Op& op) : is_vector(op.outputs[0].shape[1] == 0) {}
  Tensor operator()(const Tensor& x) const { return is_vector && x.defined() ? x.unsqueeze(-1) : x; }
  Tensor undo(const Tensor& x) const { return is_vector ? x.squeeze(-1) : x; }
  bool is_vector;
};

Tensors large(const Call& call) {
  const Columns columns(call.op);
  const LargeLu lu = LargeLu::computed(call, call["a"]);
  return {columns.undo(lu.solve(columns(call["b"]))), lu.stored[0], lu.stored[1], lu.stored[2]};
}

Tensors large_backward(const Call& call) {
  const Columns columns(call.op);
  const Tensor grad = columns(call["grad"]);
  Tensor x = columns(call["x"]), by_b = LargeLu::given(call).solve(grad, /*transposed=*/true);
  if (!zero_rule_is_idle(grad, by_b) || !zero_rule_is_idle(grad, x)) {
    const Tensor live = has_nonzero(grad);
    by_b = at::where(live, by_b, 0);
    x = at::where(live, x, 0);
  }
  if (call.op.outputs.size() == 1) return {columns.undo(by_b)};
  if (x.dim() > 2 || by_b.dim() > 2) return {columns.undo(by_b), by_b.neg().matmul(x.mT())};
  return {columns.undo(by_b), at::addmm(call["lu"], by_b, x.t(), /*beta=*/0, /*alpha=*/-1)};
}

Tensors backward(const Tensors& grads, const Context& c) {
  const Columns columns(c.op);
  // The fused kernel sums over the columns, so it cannot spread many right-hand sides over lanes and threads.
  const bool is_wide = !columns.is_vector && less(31, grads[0].sym_size(-1)) && is_small(c["lu"]);
  if (is_final_backward({grads[0], c["x"]}) && !is_wide) {
    const auto name =
        std::string(columns.is_vector ? "solve_vector" : "solve") + (c.wants(0) ? "_backward" : "_backward_b");
    const Tensors results = call(name, {c["a"], c["lu"], c["pivots"], grads[0], c["x"]});
    return {c.wants(0) ? results[1] : Tensor(), results[0]};
  }
  const Tensor grad = columns(grads[0]), x = columns(c["x"]);
  const ZeroRule finite(grad, x);
  const Tensor by_b = call("solve", {finite(c["a"]).mT(), grad})[0];
  return {c.wants(0) ? by_b.neg().matmul(finite(x).mT()) : Tensor(), columns.undo(by_b)};
}

Tensors tangent(const Tensors& tangents, const Context& c) {
  const Columns columns(c.op);
  const Tensor x = columns(c["x"]);
  Tensor change = columns(tangents[1]);
  if (tangents[0].defined()) {
    const Tensor from_a = tangents[0].matmul(ZeroRule(tangents[0], x)(x));
    change = change.defined() ? change - from_a : from_a.neg();
  }
  return {columns.undo(call("solve", {ZeroRule(change, x)(c["a"]), change})[0])};
}

KernelCall private_call(const Call& call, bool raises) {
  const Tensor &a = call["a"], &b = call["b"];
  const std::string name = op_for(a, b);
  const int64_t rank_of_b = rank_of(b, a);
  const size_t b_at = call.op.slot_named("b");
  call.require(b.dim() >= 1 && b.sym_size(-rank_of_b) == a.sym_size(-1), b_at,
               "a vector or matrix with as many rows as a");
  call.broadcast([&](size_t k) {
    return c10::SymDimVector(call.operand(k).sym_sizes().slice(0, call.operand(k).dim() - (k == b_at ? rank_of_b : 2)));
  });
  return fallible_call(call, raises, name, {a, b});
}

// A public op that returns x and optionally one output of `lu`. That output has a's batch shape, however b broadcasts.
Function function(bool raises, std::optional<size_t> output_of_lu) {
  const auto forward = [=](const Call& caller) {
    const Tensors solved = private_call(caller, raises).outputs();
    if (!output_of_lu) return solved;
    if (output_of_lu == 0 && caller.device.is_cuda() && !is_small(caller["a"]))  // ours may be of a scaled matrix
      return Tensors{solved[0], std::get<0>(at::linalg_lu_factor_ex(caller["a"].detach()))};
    const bool was_broadcast = solved[1].sym_sizes() != caller["a"].sym_sizes();
    return Tensors{solved[0], was_broadcast ? call("lu", {caller["a"]})[*output_of_lu] : solved[1 + *output_of_lu]};
  };
  return {forward, [=](const Call& caller, const Tensors& grads) {
            const Tensors gradients = private_call(caller, raises).gradients(caller, grads);
            return Tensors{gradients[caller.op.slot_named("a")], gradients[caller.op.slot_named("b")]};
          }};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot a{"a", "nn"};
  for (const auto& [name, shape] : {std::pair<std::string, const char*>{"solve", "nk"}, {"solve_vector", "n"}}) {
    const Slot x{"x", shape, {}, Slot::kAsOptionSays}, by_b{"by_b", shape};
    define(library,
           {.name = name,
            .operands = {a, {"b", shape}},
            .outputs = {x, kLu, kPivots, kInfo},
            .options = "bool by_columns=False"},
           by<Solve>(large, kSingular), {{{"a", "x", "lu", "pivots"}, {"a", "x", "lu", "pivots"}}, backward, tangent});
    const std::vector<Slot> operands{a, kLu, kPivots, {"grad", shape}, x};
    define(library, {.name = name + "_backward", .operands = operands, .outputs = {by_b, {"by_a", "nn"}}},
           by<SolveBackward>(large_backward));
    define(library, {.name = name + "_backward_b", .operands = operands, .outputs = {by_b}},
           by<SolveBackward>(large_backward));
  }

  const Slot b{"b", nullptr}, x{"x"};
  const Autocast autocast = Autocast::kFloat32OnCpu;
  define_public(
      library,
      {.name = "solve", .operands = {a, b}, .outputs = {x}, .autocast = autocast, .for_complex = "aten::linalg_solve"},
      function(true, {}));
  define_public(library,
                {.name = "solve_ex",
                 .operands = {a, b},
                 .outputs = {x, kInfo},
                 .autocast = autocast,
                 .for_complex = "aten::linalg_solve_ex"},
                function(false, 2));
  define_public(library, {.name = "gesv", .operands = {b, a}, .outputs = {x, kLu}, .autocast = autocast},
                function(true, 0));
}

}  // namespace gradops::ops::matrices::solve
