// The private ops of format 1, which stored programs name. Each is an alias for today's op.
#include <ATen/ops/ones_like.h>

#include "ops/core/registration.h"
#include "ops/matrices/matrix_op.h"
#include "ops/rows/row_op.h"

namespace gradops::ops::released {
namespace {

std::string schema_of(const std::string& name, const std::vector<Slot>& operands, const char* option, size_t outputs) {
  return name + Op{.operands = operands, .outputs = std::vector<Slot>(outputs), .options = option}.signature();
}

// These always kept the reduced dimensions.
void define_row_alias(torch::Library& library, const std::string& name, const std::vector<Slot>& operands,
                      size_t outputs = 1) {
  define_composite(library, schema_of("_" + name, operands, "int[] dims", outputs), [name](Stack arguments) {
    arguments.emplace_back(true);
    const Tensors results = rows::op_named(name).call(std::move(arguments));
    return Stack(results.begin(), results.end());
  });
}

// Every tensor of these was a batch of matrices of one float type: a vector a column, a number 1 x 1, and LU factors
// transposed. Their last argument was the title of the error, and empty if `info` was not to be checked.
Tensor to_present(const Tensor& stored, const Slot& slot) {
  Tensor x = slot.storage == Slot::kByColumns ? stored.mT() : stored;
  for (size_t rank = std::strlen(slot.shape); rank < 2; ++rank) x = x.squeeze(-1);
  return slot.type ? x.to(*slot.type) : x;
}

Tensor to_stored(const Tensor& present, const Slot& slot, at::ScalarType type) {
  Tensor x = slot.storage == Slot::kByColumns ? present.mT() : present;
  for (size_t rank = std::strlen(slot.shape); rank < 2; ++rank) x = x.unsqueeze(-1);
  return x.to(type);
}

Stack call_as_stored(const std::string& name, Arguments operands, const Stack& options = {}) {
  const KernelOp& op = matrices::op_named(name);
  Stack arguments;
  for (const IValue& x : operands) {
    const Slot& slot = op.operands[arguments.size()];
    check_storage(op, slot.name, x.toTensor());
    arguments.emplace_back(to_present(x.toTensor(), slot));
  }
  arguments.insert(arguments.end(), options.begin(), options.end());
  Stack results;
  for (const Tensor& y : op.call(std::move(arguments))) {
    results.emplace_back(to_stored(y, op.outputs[results.size()], operands[0].toTensor().scalar_type()));
  }
  return results;
}

// These got only the factors. A matrix of ones is well scaled, and so leaves those as they are.
Stack without_matrix(Stack arguments) {
  arguments.pop_back();
  arguments.insert(arguments.begin(), at::ones_like(arguments[0].toTensor()));
  return arguments;
}

void define_matrix_alias(torch::Library& library, const std::string& name, const std::vector<Slot>& operands,
                         size_t outputs, const std::string& present, bool can_fail = false) {
  define_composite(library, schema_of(name, operands, "str title", outputs), [=](Stack arguments) {
    const IValue title = torch::jit::pop(arguments);
    const bool raises = can_fail && !title.toStringRef().empty();
    return raises ? call_as_stored(present + "_or_raise", arguments, {title}) : call_as_stored(present, arguments);
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot x{"x"}, y{"y"}, u{"u"}, v{"v"}, a{"a"}, grad{"grad"}, lu{"lu"}, pivots{"pivots"};
  for (const std::string name : {"norm", "normalize", "logsumexp"}) {
    define_row_alias(library, name, {x});
    define_row_alias(library, name + "_backward", {x, grad});
  }
  define_row_alias(library, "logsumexp_slope", {x});
  define_row_alias(library, "angle_between", {u, v});
  define_row_alias(library, "angle_between_backward", {u, v, grad}, 2);
  define_row_alias(library, "angle_between_slope", {u, v});

  for (const std::string suffix : {"", "_ex"}) {
    define_matrix_alias(library, "_inv" + suffix, {a}, 2, "inv", true);
    define_matrix_alias(library, "_solve" + suffix, {a, {"b"}}, 4, "solve", true);
    define_matrix_alias(library, "_cholesky" + suffix, {a}, 2, "cholesky", true);
  }
  define_matrix_alias(library, "_lu", {a}, 3, "lu");
  define_matrix_alias(library, "_inv_backward", {grad, {"inverse"}}, 1, "inv_backward");
  define_matrix_alias(library, "_cholesky_backward", {grad, {"lower"}}, 1, "cholesky_backward");
  define_matrix_alias(library, "_det", {a, lu, pivots}, 1, "det");
  define_matrix_alias(library, "_slogdet", {a, lu, pivots}, 2, "slogdet");
  define_matrix_alias(library, "_cofactors", {a, lu, pivots}, 1, "large_cofactors");
  define_matrix_alias(library, "_cofactors_ex", {a, lu, pivots}, 1, "cofactors");
  define_composite(library, schema_of("_inverse_transpose", {lu, pivots}, "str title", 1),
                   [](Stack given) { return call_as_stored("inverse_transpose", without_matrix(std::move(given))); });
  define_matrix_alias(library, "_trace", {x}, 1, "trace");
  define_matrix_alias(library, "_cross", {x, y}, 1, "cross");
  define_composite(library, schema_of("_solve_backward", {lu, pivots, grad, x}, "str title", 2), [](Stack given) {
    const Stack both = call_as_stored("solve_backward", without_matrix(std::move(given)));
    return Stack{both[1], both[0]};
  });
  define_composite(library, schema_of("_cross_backward", {grad, x, y}, "str title", 2), [](Stack given) {
    return Stack{call_as_stored("cross_backward", {given[0], given[2]}, {true})[0],
                 call_as_stored("cross_backward", {given[0], given[1]}, {false})[0]};
  });
}

}  // namespace gradops::ops::released
