#include "ops/patch/routes/route.h"

#include "ops/autograd/modes.h"
#include "ops/singular/node_kinds.h"

namespace gradops::ops::patch {

namespace {

c10::OperatorName aten_name(const std::string& full_name) {
  const size_t dot = std::min(full_name.find('.'), full_name.size());
  return {"aten::" + full_name.substr(0, dot), full_name.substr(std::min(dot + 1, full_name.size()))};
}

void add_readings(Table& table) {
  for (const auto& [full_name, reading] : stabilize::readings()) {
    const auto aten = c10::Dispatcher::singleton().findSchema(aten_name(full_name));
    if (!aten) continue;
    const auto routed = std::ranges::find(table.routes, *aten, &Route::aten);
    (routed != table.routes.end() ? *routed : table.only_of_formulas.emplace_back(Route{.aten = *aten})).reading =
        &reading;
  }
}

}  // namespace

IValue Request::find(std::string_view name) const { return stabilize::argument_named(route.aten, arguments, name); }

Tensor Request::private_copy(const Tensor& x) const {
  if (!is_ordinary) return x.clone();
  return is_differentiated ? copy_without_node(x) : x;
}

bool is_compiler_tracing() { return is_compiling(); }
bool has_dispatch_mode() { return c10::impl::dispatch_mode_enabled(); }

// Inductor fuses torch's op with its neighbours, saves less for it, and finds attention by it. Our kernel is faster
// only where the CPU's vectors are longer than the rows, which Inductor then takes element by element.
bool Request::leaves_rows_to_compiler(const c10::SymInt& length, int longest_routed) const {
  if (is_ordinary || is_traced || settings.is_named || settings.is_exact || !is_compiling()) return false;
  return !tensor(0).is_cpu() || !TORCH_STATICALLY_KNOWN_TRUE(length.sym_le(longest_routed));
}

void Table::add(RoutedOp op, const std::vector<std::string>& overloads, Adapter adapter, Changes changes) {
  if (const graph::Rule* rule = op.is_pointwise ? graph::find_rule(op.name) : nullptr) {
    for (const char* alias : rule->info.aliases) op.spellings += alias ? c10::str(" ", alias, " special_", alias) : "";
  }
  if (op.is_pointwise) op.spellings += " special_" + op.name;
  ops.push_back(std::move(op));
  add_more(overloads, adapter, changes);
}

void Table::add_more(const std::vector<std::string>& overloads, Adapter adapter, Changes changes) {
  const bool is_pointwise = ops.back().is_pointwise;
  for (const std::string& full_name : overloads) {
    const auto [name, overload] = aten_name(full_name);
    for (const bool overwrites : {false, true}) {
      // Few ops have every form, and releases of torch differ in them.
      const auto aten = c10::Dispatcher::singleton().findSchema({overwrites ? name + "_" : name, overload});
      if (aten && (is_pointwise || !overwrites))
        routes.push_back(
            {ops.size() - 1, pointwise::find_rule(ops.back().name), *aten, adapter, changes, is_pointwise, overwrites});
    }
  }
}

void Table::mark(bool Route::* flag) {
  for (Route& route : routes) route.*flag |= route.op + 1 == ops.size();
}

const Table& table() {
  static const Table* all = [] {
    auto* table = new Table;
    add_pointwise_routes(*table);
    add_row_routes(*table);
    add_matrix_routes(*table);
    add_spectral_routes(*table);
    add_loss_routes(*table);
    add_attention_routes(*table);
    add_normalisation_routes(*table);
    add_recurrent_routes(*table);
    add_ctc_routes(*table);
    add_readings(*table);
    for (auto* routes : {&table->routes, &table->only_of_formulas}) {
      for (Route& route : *routes) {
        const singular::Singularity* singularity = route.namesake ? singular::singularity_of(*route.namesake) : nullptr;
        route.has_pole = singularity ? singularity->sign != singular::Singularity::kOverflow
                                     : route.reading && route.reading->has_pole;
      }
    }
    return table;
  }();
  return *all;
}

std::vector<RoutedOp> routed_ops() { return table().ops; }

}  // namespace gradops::ops::patch
