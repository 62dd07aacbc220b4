// The Python module. Loading it registers the ops; its functions describe them, and steer the build and the patch.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "audit/audit.h"
#include "backends/cpu/targets.h"
#include "backends/simulator/grid.h"
#include "ops/core/python.h"
#include "ops/fuse/python.h"
#include "ops/patch/routes/python.h"
#include "ops/patch/stabilize/python.h"
#include "ops/pointwise/python.h"
#include "passes/passes.h"

namespace {

namespace py = pybind11;
namespace patch = gradops::ops::patch;

// Functions of the package, which live as long as the process.
py::handle vmap_level, find_settings, accepts, on_rewrite;

constexpr patch::Interpreter kInterpreter{
    // Only this thread writes these two fields, so it needs no GIL to read them.
    []() -> std::pair<uint64_t, uint64_t> {
      const PyThreadState* thread = PyGILState_GetThisThreadState();
      return {thread ? thread->id : 0, thread ? thread->context_ver : 0};
    },
    [](bool may_inherit) -> patch::Answer {
      const py::gil_scoped_acquire gil;
      auto [settings, may_be_cached, tally] =
          find_settings(may_inherit)
              .cast<std::tuple<std::optional<std::string>, bool, std::shared_ptr<patch::Tally>>>();
      return {std::move(settings), may_be_cached, std::move(tally)};
    },
    [](const std::vector<PyObject*>& tensors, bool may_be_sharded) {
      const py::gil_scoped_acquire gil;
      return accepts(std::vector<py::handle>(tensors.begin(), tensors.end()), may_be_sharded).cast<bool>();
    },
    [](const char* formula, const char* cure) {
      const py::gil_scoped_acquire gil;
      on_rewrite(formula, cure, patch::has_dispatch_mode());
    }};

void add_patch(py::module_& module) {
  py::class_<patch::RoutedOp>(module, "RoutedOp")
      .def_readonly("name", &patch::RoutedOp::name)
      .def_readonly("spellings", &patch::RoutedOp::spellings)
      .def_readonly("is_pointwise", &patch::RoutedOp::is_pointwise)
      .def_readonly("is_only_on_request", &patch::RoutedOp::is_only_on_request);
  py::class_<patch::GpuClass>(module, "GpuClass")
      .def_readonly("name", &patch::GpuClass::name)
      .def_readonly("ops", &patch::GpuClass::ops)
      .def_readonly("is_routed", &patch::GpuClass::is_routed)
      .def_readonly("speedup", &patch::GpuClass::speedup)
      .def_readonly("has_better_gradient", &patch::GpuClass::has_better_gradient);
  module.def("take_gpu_class", &patch::take_gpu_class);
  module.def("multiply_anywhere", [](bool is_on) { patch::multiplies_anywhere = is_on; });
  module.def("gpu_classes", &patch::gpu_classes);
  module.def("is_routed_on_device", &patch::is_routed_on_device);
  module.def("override_gpu_classes", &patch::override_gpu_classes, py::arg("routes_all") = false,
             py::arg("holds_for_all_devices") = false);
  py::class_<patch::Tally, std::shared_ptr<patch::Tally>>(module, "Tally")
      .def(py::init())
      .def("counts", [](const patch::Tally& tally) {
        std::vector<std::vector<uint64_t>> rows;
        for (const auto& row : tally.counts) rows.emplace_back(row.begin(), row.end());
        return rows;
      });
  module.def("count_python_call", &patch::count_python_call);
  module.def("routed_ops", &patch::routed_ops);
  module.def("start_routing", [](py::function find, py::function accept, py::function note) {
    on_rewrite = note.release();
    find_settings = find.release();
    accepts = accept.release();
    return patch::start_routing(kInterpreter);
  });
  module.attr("LONGEST_COMPILED_NORM") = patch::kLongestCompiledNorm;
  module.def("is_compiling", &patch::is_compiler_tracing);
  module.def("settings_changed", &patch::settings_changed);
  module.def("count_recomputation", &patch::count_recomputation);
  module.def("settings_in_force", &patch::words_in_force);
}

void add_formulas(py::module_& module) {
  using namespace gradops::ops::stabilize;
  py::class_<Observed, std::shared_ptr<Observed>>(module, "ObservedFormula")
      .def_readonly("formula", &Observed::formula)
      .def_readonly("cure", &Observed::cure)
      .def_readonly("was_rewritten", &Observed::was_rewritten)
      .def_readonly("may_spoil_gradient", &Observed::may_spoil_gradient)
      .def_readonly("nodes", &Observed::nodes)
      .def("select", &Observed::select);
  module.def("begin_observing", &begin_observing);
  module.def("end_observing", &end_observing);
  module.def("release_records", &release_records);
}

void add_rules(py::module_& module) {
  using namespace gradops::ops::pointwise;
  py::class_<RuleDescription>(module, "Rule")
      .def_readonly("name", &RuleDescription::name)
      .def_readonly("family", &RuleDescription::family)
      .def_readonly("index", &RuleDescription::index)
      .def_readonly("operand_count", &RuleDescription::operand_count)
      .def_readonly("output_of", &RuleDescription::output_of)
      .def_readonly("has_wide_parameter", &RuleDescription::has_wide_parameter)
      .def_readonly("is_light", &RuleDescription::is_light)
      .def_readonly("stands_alone", &RuleDescription::stands_alone)
      .def_readonly("aliases", &RuleDescription::aliases)
      .def_readonly("parameters", &RuleDescription::parameters)
      .def_readonly("ops", &RuleDescription::ops);
  module.def("rules", &describe_rules);
  py::class_<GraphDescription::Node>(module, "GraphNode")
      .def_readonly("rule", &GraphDescription::Node::rule)
      .def_readonly("grad_mask", &GraphDescription::Node::grad_mask)
      .def_readonly("arguments", &GraphDescription::Node::arguments)
      .def_readonly("constant", &GraphDescription::Node::constant);
  py::class_<GraphDescription::Output>(module, "GraphOutput")
      .def_readonly("node", &GraphDescription::Output::node)
      .def_readonly("summed", &GraphDescription::Output::summed)
      .def_readonly("dropped", &GraphDescription::Output::dropped)
      .def_readonly("is_float", &GraphDescription::Output::is_float);
  py::class_<GraphDescription>(module, "Graph")
      .def_readonly("is_number", &GraphDescription::is_number)
      .def_readonly("nodes", &GraphDescription::nodes)
      .def_readonly("outputs", &GraphDescription::outputs)
      .def_readonly("needs_double", &GraphDescription::needs_double);
  module.def("describe_graph", &describe_graph);
  module.def("describe_gradients", &describe_gradients);
  module.def("describe_call", &describe_call);
}

namespace fuse = gradops::ops::fuse;

// Only torch can translate its exceptions, so an op throws them again. That of a hook is already set.
void with_python_errors(auto function) {
  try {
    function();
  } catch (const std::exception&) {
    if (PyErr_Occurred()) throw py::error_already_set();
    fuse::error_to_rethrow = std::current_exception();
    py::module_::import("torch").attr("ops").attr("gradops").attr("_rethrow")();
  }
}

// The function's own variables are gone when it returns, so only its results and what it has stored are computed.
py::object call_fused(py::handle function, py::handle args, py::handle kwargs, const fuse::Listener* listener) {
  fuse::Fusing fusing(listener);
  const auto result = py::reinterpret_steal<py::object>(PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr()));
  const std::optional<py::error_already_set> error = result ? std::nullopt : std::optional(py::error_already_set());
  if (fusing.has_pending()) {
    with_python_errors([&] {
      const py::gil_scoped_release no_gil;
      fusing.finish();
    });
  }
  if (error) throw *error;
  return result;
}

void add_fuse(py::module_& module) {
  using fuse::Settlement;
  py::class_<Settlement::Operand>(module, "FusedOperand")
      .def_readonly("shape", &Settlement::Operand::shape)
      .def_readonly("type", &Settlement::Operand::type)
      .def_readonly("is_differentiated", &Settlement::Operand::is_differentiated)
      .def_readonly("number", &Settlement::Operand::number);
  py::class_<Settlement::Run>(module, "FusedRun")
      .def_readonly("graph", &Settlement::Run::graph)
      .def_readonly("op", &Settlement::Run::op)
      .def_readonly("reason", &Settlement::Run::reason)
      .def_readonly("inputs", &Settlement::Run::inputs)
      .def_readonly("outputs", &Settlement::Run::outputs);
  py::class_<Settlement>(module, "Settlement")
      .def_readonly("cause", &Settlement::cause)
      .def_readonly("runs", &Settlement::runs)
      .def_readonly("has_fallen_back", &Settlement::has_fallen_back);
  module.def("call_fused", [](py::handle function, py::handle args, py::handle kwargs) {
    return call_fused(function, args, kwargs, nullptr);
  });
  module.def("explain_fused",
             [](py::handle function, py::handle args, py::handle kwargs, const fuse::Listener& listener) {
               return call_fused(function, args, kwargs, &listener);
             });
  module.def("call_traced", [](py::function function, py::tuple args) {
    py::object result;
    fuse::with_trace([&] { result = function(*args); });
    return result;
  });
  module.def("is_tracing", &fuse::is_tracing);
  module.def("is_fusing", &fuse::is_fusing);
  module.def("call_unfused", [](const char* cause, py::function function) {
    with_python_errors([&] { fuse::settle(cause); });
    py::object result;
    fuse::without_fusing([&] { result = function(); });
    return result;
  });
}

#ifdef GRADOPS_CUDA_SIMULATOR
void add_simulator(py::module_& module) {
  using namespace gradops::backends::simulator;
  py::class_<Launch>(module, "SimulatedLaunch")
      .def_readonly("kernel", &Launch::kernel)
      .def_property_readonly("blocks", [](const Launch& launch) { return launch.grid.blocks; })
      .def_property_readonly("threads", [](const Launch& launch) { return launch.grid.threads; })
      .def_property_readonly("shared_bytes", [](const Launch& launch) { return launch.grid.shared_bytes; })
      .def_property_readonly("argument", [](const Launch& launch) { return py::bytes(launch.argument); })
      .def_readonly("sectors", &Launch::sectors);
  module.def("fuse_blindly", &fuse::fuse_blindly);
  module.def("count_simulated_launches", &count_launches);
}
#endif

}  // namespace

PYBIND11_MODULE(_C, module) {
  using namespace gradops;
  using namespace gradops::backends;
  py::class_<ops::Description>(module, "Description")
      .def_readonly("name", &ops::Description::name)
      .def_readonly("overload", &ops::Description::overload)
      .def_readonly("kind", &ops::Description::kind)
      .def_readonly("operand_shapes", &ops::Description::operand_shapes)
      .def_readonly("output_shapes", &ops::Description::output_shapes)
      .def_readonly("is_linear_in_first", &ops::Description::is_linear_in_first);
  module.def("kernel_ops", &ops::describe_kernel_ops);
  vmap_level = py::object(py::module_::import("gradops._compat").attr("vmap_level")).release();
  ops::vmap_level = [] {
    const py::gil_scoped_acquire gil;
    return vmap_level().cast<int64_t>();
  };
  add_passes(module);
  add_patch(module);
  add_formulas(module);
  add_rules(module);
  add_fuse(module);
  audit::add_calls(module);
  audit::add_sentries(module);
#ifdef GRADOPS_CUDA_SIMULATOR
  add_simulator(module);
#endif
  module.def("instruction_set", [] { return cpu::current_target().name; });
  module.def("use_instruction_set", &cpu::use_target);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const cpu::Target& target : cpu::available_targets()) names.push_back(target.name);
    return names;
  });
}
