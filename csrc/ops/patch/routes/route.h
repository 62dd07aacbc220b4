// A route leads from one overload of an ATen op to gradops. Its adapter speaks torch's conventions.
#pragma once

#include <torch/headeronly/version.h>

#include "ops/patch/routes/settings.h"
#include "ops/patch/stabilize/follow.h"
#include "ops/pointwise/rule_op.h"

namespace gradops::ops::patch {

// Up to 2.13, torch's clamp passed the whole gradient at a bound. Now it passes none at a number, and half at a tensor.
constexpr bool kClampIsFlatAtBounds = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14;
// Since 2.16, the other triangle of cholesky_solve's factor gets no gradient.
constexpr bool kFactorIsTriangular = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16;

struct Route;

// A rule, with the arguments of its op.
struct RuleCall {
  const pointwise::Rule* rule = nullptr;
  Stack arguments;
};

// A call of an ATen op whose tensors gradops can take.
struct Request {
  const Tensor& tensor(size_t k) const { return arguments[k].toTensor(); }
  // The argument of that name, or None if this overload has none.
  IValue find(std::string_view name) const;
  // A copy, for an op to save where torch's would not save x. The model may then still overwrite x.
  Tensor private_copy(const Tensor& x) const;

  // Whether a compiler is to get torch's own op, for rows of that length.
  bool leaves_rows_to_compiler(const c10::SymInt& length, int longest_routed) const;

  const Route& route;
  const Settings& settings;
  Arguments arguments;
  bool is_differentiated;  // now, or perhaps when a trace is run
  bool is_ordinary;        // no subclass, transform, mode or tracer has to see the ops
  bool is_traced = false;
  bool is_autocast = false;       // on the operands' device, so that it would reach the ops within this one
  RuleCall* only_asks = nullptr;  // if so, an elementwise route names its call here, and does not make it
};

// What an adapter returns to leave the call to torch. It must do so for every call that torch takes and gradops
// refuses.
inline Tensors declined() { return {}; }

// Returns the outputs. One that is an integer comes as a 0-d tensor.
using Adapter = Tensors (*)(const Request&);

// What gradops changes. Where nothing is differentiated, only a call whose values change is routed.
// The last is kGradients for a real operand, and kValues for a complex one, which no other route takes.
enum class Changes { kValues, kGradients, kComplexValues };

struct Route {
  size_t op;                        // among routed_ops()
  const pointwise::Rule* namesake;  // or null
  c10::OperatorHandle aten;
  Adapter adapter;
  Changes changes;
  bool is_pointwise;
  bool overwrites;              // its first argument
  bool is_made_of_pow = false;  // in torch, and so has the autocast policy of that
  bool has_pole = false;
  // Its tensors may come in lists, or be undefined. If it is declined, the calls within it are still routed.
  bool is_layer = false;
  bool lacks_batching_rule = false;             // so that it is offered under vmap too
  bool only_if_broadcast = false;               // unless its op is named
  const stabilize::Reading* reading = nullptr;  // if it may be a part of a formula
};

class Table {
 public:
  // Adds an op. Each overload is "name" or "name.overload", and a pointwise one brings its in-place form along.
  void add(RoutedOp op, const std::vector<std::string>& overloads, Adapter adapter, Changes changes = Changes::kValues);
  // Adds further overloads to the last op.
  void add_more(const std::vector<std::string>& overloads, Adapter adapter, Changes changes = Changes::kValues);

  // Of the last op.
  void mark(bool Route::* flag);

  std::vector<RoutedOp> ops;
  std::vector<Route> routes;
  std::vector<Route> only_of_formulas;  // these have no adapter
};

const Table& table();

// What an elementwise route with one output makes of a call on ordinary floats. It has no rule if it declines.
RuleCall rule_call_of(const Route& route, Arguments arguments, bool is_exact);

// Whether torch would combine x and y in many runs of a few entries, which take it 2 to 5 times as long as our kernel.
bool is_broadcast_in_short_runs(const Tensor& x, const Tensor& y);

inline bool is_full_precision(const Tensor& x) {
  return x.scalar_type() == at::kFloat || x.scalar_type() == at::kDouble;
}

void add_pointwise_routes(Table& table);
void add_row_routes(Table& table);
void add_matrix_routes(Table& table);
void add_spectral_routes(Table& table);
void add_loss_routes(Table& table);
void add_attention_routes(Table& table);
void add_normalisation_routes(Table& table);
void add_recurrent_routes(Table& table);
void add_ctc_routes(Table& table);

}  // namespace gradops::ops::patch
