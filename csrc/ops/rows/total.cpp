#include "ops/rows/total.h"

#include <ATen/Dispatch.h>

#include "kernels/rows/folds.h"
#include "ops/autograd/define.h"
#include "ops/pointwise/expression.h"

namespace gradops::ops::rows {
namespace {

// Its operands are those of the loss, and then the factor.
class TotalOp final : public KernelOp {
 public:
  TotalOp(Op op, Derivative derivative, const KernelOp& loss)
      : KernelOp(std::move(op), std::move(derivative)), loss(loss) {}

  const char* kind() const override { return "totals"; }
  c10::SymDimVector broadcast_shape(size_t, Arguments) const override {
    TORCH_CHECK(false, title, ": ", name, " takes no batch");
  }
  Layouts lay_out(const Call&) const override { return {Layout{}}; }

  void run(const Call& call, Tensors& results) const override {
    TORCH_CHECK(call.device.is_cpu(), title, ": ", name, " runs on the CPU");
    Stack stack = arguments_of_loss(call.arguments);
    compute(loss, stack);
    const Tensor &losses = stack[0].toTensor(), &factor = call.operand(operands.size() - 1);
    call.require(factor.dim() == 0 || (factor.sizes() == losses.sizes() && factor.is_contiguous()), operands.size() - 1,
                 "one number, or one for each loss");
    AT_DISPATCH_FLOATING_TYPES(call.type, "total", [&] {
      using kernels::rows::Sum;
      const scalar_t *terms = losses.const_data_ptr<scalar_t>(), *factors = factor.const_data_ptr<scalar_t>();
      math::Wide<math::Number<double>> total{0, 0};
      for (int64_t k = 0, count = losses.numel(), step = factor.dim() > 0; k < count; ++k) {
        if (const double by = factors[k * step]; by != 0) total = Sum::add<math::Number<double>>(total, by * terms[k]);
      }
      *results[0].mutable_data_ptr<scalar_t>() = static_cast<scalar_t>(Sum::result(total).uniform());
    });
  }

  Stack arguments_of_loss(Arguments arguments) const {
    Stack stack = arguments.vec();
    stack.erase(stack.begin() + loss.operands.size());
    return stack;
  }

  const KernelOp& loss;
};

Context context_of_loss(const Context& c) {
  const auto& op = static_cast<const TotalOp&>(c.op);
  return {op.loss, op.arguments_of_loss(c.arguments), Tensors(1), c.wanted};
}

Tensor times_factor(const Tensor& x, const Context& c) {
  return chain(pointwise::Expression(c["factor"]), pointwise::Expression(x)).tensor();
}

Tensors total_backward(const Tensors& grads, const Context& c) {
  const Context of_loss = context_of_loss(c);
  return static_cast<const KernelOp&>(of_loss.op).derivative.backward({times_factor(grads[0], c)}, of_loss);
}

Tensors total_tangent(const Tensors& tangents, const Context& c) {
  const Context of_loss = context_of_loss(c);
  return {times_factor(static_cast<const KernelOp&>(of_loss.op).derivative.tangents(tangents, of_loss)[0], c).sum()};
}

}  // namespace

void define_total(torch::Library& library, const KernelOp& loss) {
  Op op = loss;
  op.name = "_total" + op.name;
  op.operands.push_back({"factor"});
  Derivative derivative{loss.derivative.reads, total_backward, total_tangent};
  for (auto& reads : derivative.reads) reads.push_back("factor");
  define_kernels(library, *new TotalOp(std::move(op), std::move(derivative), loss));
}

Tensor total_of(KernelCall losses, const Tensor& factor) {
  losses.arguments.insert(losses.arguments.begin() + losses.op.operands.size(), factor);
  return kernel_op("_total" + losses.op.name).call(std::move(losses.arguments))[0];
}

}  // namespace gradops::ops::rows
