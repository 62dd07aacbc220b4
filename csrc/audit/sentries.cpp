// The backward pass. A *sentry* is the audit's hook on an autograd node.
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/python_anomaly_mode.h>
#include <torch/csrc/autograd/python_cpp_function.h>

#include "audit/audit.h"
#include "audit/tensors.h"
#include "ops/patch/stabilize/python.h"
#include "ops/singular/watch.h"

namespace gradops::audit {
namespace sentries {

using torch::autograd::Node, torch::autograd::variable_list;

// What a finite gradient may still have to tell Python. _audit/traits.py has the same numbers.
enum Concerns { kZeros = 1, kZerosOfProduct = 2, kPole = 4, kReplay = 8 };

// Functions of _audit/hooks.py, and the keys of a node's metadata, which live as long as the process.
py::handle record_of_hidden_call, count_findings, judge_node, record_key, culprits_key;

py::dict metadata_of(Node& node) {
  return py::reinterpret_borrow<py::dict>(static_cast<torch::autograd::PyAnomalyMetadata*>(node.metadata())->dict());
}

py::object to_python(Node& node) {
  return py::reinterpret_steal<py::object>(torch::autograd::functionToPyObject(node.getptr()));
}

py::list to_python(const variable_list& tensors) {
  py::list all;
  for (const Tensor& x : tensors) all.append(py::reinterpret_steal<py::object>(THPVariable_Wrap(x)));
  return all;
}

// torch does not export that class.
bool is_custom_function(const Node& node) { return std::strstr(typeid(node).name(), "PyNode"); }

double entry_of(const Tensor& x, int64_t k) {
  return x.element_size() == 8 ? x.const_data_ptr<double>()[k] : x.const_data_ptr<float>()[k];
}

// Whether a slope may have vanished: an entry of the result is 0 where that of the gradient is not.
bool may_have_vanished(const Tensor& grad, const Tensor& result) {
  if (result.sizes() != grad.sizes() || !may_have(result, ops::singular::kZero)) return false;
  if (!grad.is_contiguous() || !result.is_contiguous() || grad.element_size() < 4 || result.dtype() != grad.dtype())
    return true;
  const auto search = [&]<class T>(const T* from, const T* to) {
    int found = 0;
#pragma omp simd reduction(| : found)
    for (int64_t k = 0; k < grad.numel(); ++k) found |= (to[k] == 0) & (from[k] != 0);
    return found;
  };
  return grad.element_size() == 8 ? search(grad.const_data_ptr<double>(), result.const_data_ptr<double>())
                                  : search(grad.const_data_ptr<float>(), result.const_data_ptr<float>());
}

// As follow_pole decides, but with the largest of a few entries of the gradient, which may only lower the level.
bool may_be_near_pole(const Tensor& grad, const Tensor& result) {
  if (grad.element_size() < 4 || result.element_size() < 4) return true;
  if (grad.numel() == 0 || result.numel() == 0) return false;
  double largest = 0;
  const int64_t count = grad.is_non_overlapping_and_dense() ? grad.numel() : 1;
  for (int64_t k = 0; k < count; k += count / 64 | 1) largest = std::max(largest, std::abs(entry_of(grad, k)));
  const double share = std::min(double(grad.numel()) / result.numel(), 1.);
  const double level = largest * share * (result.element_size() == 8 ? 0x1p24 : 0x1p9);
  return may_have(result, {std::max(level, 0x1p-126), math::kNan});
}

struct Sentry {
  ~Sentry() {
    const py::handle held[] = {record.release(), formula.release()};
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire gil;
    for (const py::handle x : held) x.dec_ref();
  }

  bool is_quiet(const variable_list& results, const variable_list& grads) const {
    const auto is_fine = [](const Tensor& x) { return !x.defined() || is_finite(x); };
    const auto is_plain = [](const Tensor& x) { return !x.defined() || is_legible(x); };
    if (!std::ranges::all_of(grads, is_plain) || !std::ranges::all_of(results, is_fine)) return false;
    if (output < 0 || !grads[output].defined()) return true;
    const bool has_factors = std::ranges::count_if(results, &Tensor::defined) > 1;
    const bool minds_zeros = concerns & kZeros || (concerns & kZerosOfProduct && has_factors);
    return std::ranges::none_of(results, [&](const Tensor& x) {
      return x.defined() && ((minds_zeros && may_have_vanished(grads[output], x)) ||
                             (concerns & kPole && may_be_near_pole(grads[output], x)));
    });
  }

  void after(const variable_list& results, const variable_list& grads) {
    static const py::handle is_awake = py::str("is_awake").release(), end_node = py::str("end_node").release();
    const bool has_quiet_numbers = is_quiet(results, grads);
    PyObject* culprits = PyDict_GetItem(metadata_of(node).ptr(), culprits_key.ptr());
    const bool is_calm = has_quiet_numbers && formula.is_none() && !record.attr(is_awake).cast<bool>() &&
                         !(culprits && PyObject_IsTrue(culprits));
    const bool is_last = !torch::autograd::get_current_graph_task_keep_graph();
    if (!is_calm || at::GradMode::is_enabled()) {
      judge_node(to_python(node), record, output < 0 ? py::object(py::none()) : py::int_(output), formula,
                 to_python(results), to_python(grads), is_calm, first_node, findings);
    }
    // The other nodes of the call may need its gradient for a replay. Its history would keep this node alive.
    const py::object grad = is_calm && output >= 0 && !is_alone && concerns & kReplay
                                ? py::reinterpret_steal<py::object>(THPVariable_Wrap(without_history(grads[output])))
                                : py::none();
    if (record.attr(end_node)(grad, is_last).cast<bool>()) ops::stabilize::release_records();
    if (is_last) formula = py::none();
  }

  Node& node;
  py::object record, formula;
  int output;  // the one that is the call's result, or -1
  int concerns;
  bool is_alone = false;    // the call has no other node
  uint64_t first_node = 0;  // of those that the latest run has made
  int64_t findings = -1;    // before that run, if it may have a backward pass of its own
};

// The one whose node has begun and not ended, in any of the engine's threads. The GIL guards it.
std::weak_ptr<Sentry> running;

struct Before final : torch::autograd::FunctionPreHook {
  explicit Before(std::shared_ptr<Sentry> sentry) : sentry(std::move(sentry)) {}
  variable_list operator()(const variable_list& grads) override {
    const py::gil_scoped_acquire gil;
    running = sentry, sentry->first_node = at::sequence_number::peek();
    if (is_custom_function(sentry->node)) sentry->findings = count_findings(sentry->record).cast<int64_t>();
    return grads;
  }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}

  const std::shared_ptr<Sentry> sentry;
};

struct After final : ops::singular::OwnHook {
  explicit After(std::shared_ptr<Sentry> sentry) : sentry(std::move(sentry)) {}
  variable_list operator()(const variable_list& results, const variable_list& grads) override {
    const py::gil_scoped_acquire gil;
    running.reset();
    return sentry->after(results, grads), results;
  }

  const std::shared_ptr<Sentry> sentry;
};

// Gives a sentry to the nodes of a call, whose numbers start at `first`, and to those of hidden calls that feed them.
// `inner` has the tensors within the wrappers of its `results`. Returns whether there is any node.
bool post_sentries(py::object record, py::handle results, py::handle inner, uint64_t first, int concerns,
                   py::object formula) {
  static const py::handle producers = py::str("producers").release(), nodes_to_run = py::str("nodes_to_run").release();
  ops::Tensors roots;
  find_tensors(results, roots);
  const size_t outer = roots.size();
  find_tensors(inner, roots);
  c10::SmallVector<std::pair<Node*, py::object>, 8> open;
  for (const Tensor& y : roots) {
    Node* node = y.grad_fn().get();
    if (node && (open.empty() || open.back().first != node)) open.emplace_back(node, record);
  }
  const bool has_roots = !open.empty();
  const uint64_t last = at::sequence_number::peek();
  int own_nodes = 0;
  std::shared_ptr<Sentry> latest;
  while (!open.empty()) {
    const auto [node, consumer] = open.pop_back_val();
    if (!node || node->num_outputs() == 0) continue;
    const py::dict metadata = metadata_of(*node);
    if (const py::handle known = PyDict_GetItem(metadata.ptr(), record_key.ptr())) {
      if (!known.is(consumer)) py::list(consumer.attr(producers)).append(known);
      continue;
    }
    const bool is_own = node->sequence_nr() >= first && node->sequence_nr() < last;
    const py::object owner = is_own ? record : record_of_hidden_call(to_python(*node), record);
    int output = -1;
    for (size_t k = 0; k < outer && is_own; ++k)
      output = roots[k].grad_fn().get() == node ? roots[k].output_nr() : output;
    const std::shared_ptr<Sentry> sentry(new Sentry{*node, owner, output < 0 ? py::none() : formula, output, concerns});
    node->add_pre_hook(std::make_unique<Before>(sentry));
    node->add_post_hook(std::make_unique<After>(sentry));
    metadata[record_key] = owner;
    if (is_own) ++own_nodes, latest = sentry;
    if (const std::string name = node->name(); is_own && name.starts_with("Gradops")) record.attr("note_node")(name);
    for (const torch::autograd::Edge& edge : node->next_edges()) open.emplace_back(edge.function.get(), owner);
  }
  if (own_nodes == 1) latest->is_alone = true;
  own_nodes ? void(record.attr(nodes_to_run) = own_nodes) : void(record.attr("release")());
  return has_roots;
}

// The `.grad` of each leaf behind the losses, except those that are seen to be finite.
py::list doubtful_gradients(py::handle losses) {
  ops::Tensors roots;
  find_tensors(losses, roots);
  std::vector<Node*> open;
  for (const Tensor& y : roots) open.push_back(y.grad_fn().get());
  std::unordered_set<Node*> seen{nullptr};
  variable_list found;
  while (!open.empty()) {
    Node* node = open.back();
    open.pop_back();
    if (!seen.insert(node).second) continue;
    for (const torch::autograd::Edge& edge : node->next_edges()) open.push_back(edge.function.get());
    const auto* leaf = node->num_outputs() ? nullptr : dynamic_cast<torch::autograd::AccumulateGrad*>(node);
    if (leaf && leaf->variable.grad().defined() && !is_finite(leaf->variable.grad()))
      found.push_back(leaf->variable.grad());
  }
  return to_python(found);
}

}  // namespace sentries

void add_sentries(py::module_& module) {
  using namespace sentries;
  module.def("start_sentries", [](py::function of_hidden_call, py::function count, py::function judge, py::str record,
                                  py::str culprits) {
    record_of_hidden_call = of_hidden_call.release(), count_findings = count.release(), judge_node = judge.release();
    record_key = record.release(), culprits_key = culprits.release();
  });
  module.def("doubtful_gradients", &doubtful_gradients);
  module.def("post_sentries", &post_sentries);
  module.def("take_running_record", [] {
    const std::shared_ptr<Sentry> sentry = std::exchange(running, {}).lock();
    return sentry ? sentry->record : py::none();
  });
}

}  // namespace gradops::audit
