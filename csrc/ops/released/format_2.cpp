// The private ops of format 2, which stored programs name. Each is made of today's ops.
#include "ops/core/registration.h"
#include "ops/pointwise/graph_op.h"
#include "ops/pointwise/parameters.h"

namespace gradops::ops::released {
namespace {

// Its text began with the count of its inputs, where today's has the version and a letter for each.
void define_fused_alias(torch::Library& library, size_t inputs, size_t outputs) {
  static constexpr const char* kNames[] = {"a", "b", "c", "d", "e", "f", "g", "h"};
  Op op{.name = c10::str("_fused_", inputs, "_to_", outputs),
        .outputs = std::vector<Slot>(outputs),
        .options = "str formula",
        .title = "gradops.graph"};
  for (const char* name : c10::ArrayRef(kNames, inputs)) op.operands.push_back({name});
  define_composite(library, op.name + op.signature(), [=](Stack given) {
    for (size_t k = 0; k < inputs; ++k) check_storage(op, kNames[k], given[k].toTensor());
    const std::string text = torch::jit::pop(given).toStringRef(), count = std::to_string(inputs);
    const auto graph = pointwise::GraphOp::of_text(
        text.starts_with(count + ";") ? "v1 " + std::string(inputs, 't') + text.substr(count.size()) : "");
    TORCH_CHECK_VALUE(graph->outputs.size() == outputs, graph->title, ": the graph does not suit ", op.name);
    const Tensors results = graph->call(std::move(given));
    return Stack(results.begin(), results.end());
  });
}

// A backward op, of which `summed` had a bit for each output that is summed to `shape`.
Stack summed_gradients(Stack given) {
  const auto* op = dynamic_cast<const pointwise::RuleOp*>(&kernel_op(given[0].toStringRef()));
  Stack arguments = given[1].toListRef().vec();
  TORCH_CHECK_VALUE(op && op->scalars == pointwise::kTensors && arguments.size() == op->operands.size() &&
                        arguments.size() + given[2].toListRef().size() == op->arity(),
                    "gradops.summed_gradients: the arguments do not suit ", given[0]);
  for (const IValue& x : given[2].toListRef()) {
    const rules::Parameter& parameter = op->rule.info.parameters[arguments.size() - op->operands.size()];
    arguments.push_back(pointwise::box_parameter(parameter, x.toDouble()));
  }
  Tensors results = op->call(std::move(arguments));
  for (size_t k = 0; k < results.size(); ++k) {
    if (given[4].toInt() >> k & 1) results[k] = results[k].sum_to_size(given[3].toDimVector());
  }
  return {at::TensorList(results)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  for (size_t inputs = 1; inputs <= 8; ++inputs) {
    for (size_t outputs = 1; outputs <= std::min<size_t>(inputs + 1, 5); ++outputs)
      define_fused_alias(library, inputs, outputs);
  }
  define_composite(
      library, "_summed_gradients(str op, Tensor[] operands, float[] parameters, int[] shape, int summed) -> Tensor[]",
      summed_gradients);
}

}  // namespace gradops::ops::released
