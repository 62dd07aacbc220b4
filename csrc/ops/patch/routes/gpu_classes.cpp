#include "ops/patch/routes/gpu_classes.h"

#include <sstream>

namespace gradops::ops::patch {
namespace on_gpu {

// Of the first tensor. A symbolic size counts as large and aligned, since asking would bind a program to the answer.
struct Operand {
  int64_t elements, element_size = 4;
  int64_t length = 0;  // along `dim`, or else the last dimension
  bool is_last = true;
};
constexpr int64_t kSymbolic = int64_t{1} << 40;

struct Row : GpuClass {
  bool (*holds)(const Operand&) = nullptr;  // null for any call
};

constexpr bool kRouted = true, kInTorch = false, kBetterGradient = true;
constexpr double kNotTimed = 0;

// The first row that fits decides. The speed-ups are the least that benchmarks/gpu_calls.py gave on an H100, and each
// bound on a size is the least size that gained there. benchmarks/cuda_counts.py checks the classes with no timing.
const std::vector<Row> kRows{
    {{"softmax of rows that are not aligned to 16 bytes", "softmax log_softmax", kInTorch, 0.42},
     [](const Operand& x) { return x.is_last && x.length * x.element_size % 16 != 0; }},
    {{"softmax of halves over a short inner dimension", "softmax log_softmax", kInTorch, 0.82},
     [](const Operand& x) { return !x.is_last && x.element_size == 2 && x.length < 8192; }},
    {{"other softmax", "softmax log_softmax", kRouted, 0.99}},
    {{"cross_entropy of under 2^25 logits", "cross_entropy", kInTorch, 0.49},
     [](const Operand& x) { return x.elements < 1 << 25; }},
    {{"cross_entropy over 2,048 classes or more", "cross_entropy", kRouted, kNotTimed, kBetterGradient},
     [](const Operand& x) { return x.length >= 2048; }},
    {{"other cross_entropy", "cross_entropy", kRouted, 0.98}},
    {{"binary cross-entropy", "binary_cross_entropy_with_logits", kRouted, 0.76, kBetterGradient}},
    {{"norms and log-sums", "norm normalize cosine_similarity logsumexp logcumsumexp", kRouted, 0.95}},
    {{"cumprod", "cumprod", kRouted, kNotTimed, kBetterGradient}},

    {{"small matrices", "inv solve cholesky det eigvalsh svdvals", kRouted, 1.27}},
    {{"bmm of many matrices up to 8 x 8", "matmul", kRouted, 0.95},
     [](const Operand& x) { return x.elements >= 1 << 18 && x.length <= 8; }},
    {{"slogdet", "slogdet", kRouted, kNotTimed, kBetterGradient}},
    {{"gradients of eigh and svd", "eigh svd", kRouted, kNotTimed, kBetterGradient}},
    {{"cdist", "cdist", kInTorch, 0.36, kBetterGradient}},

    {{"Dirichlet draws", "Dirichlet", kInTorch, 0.36, kBetterGradient}},
    {{"under 2^22 other draws", "rsample", kInTorch, 0.36, kBetterGradient},
     [](const Operand& x) { return x.elements < 1 << 22; }},
    {{"other draws", "rsample", kRouted, 1.08, kBetterGradient}},

    {{"attention", "scaled_dot_product_attention", kRouted, 0.87, kBetterGradient}},
    {{"layers", "layer_norm group_norm batch_norm rms_norm lstm gru rnn_tanh rnn_relu ctc_loss", kRouted, kNotTimed,
      kBetterGradient}},

    {{"calls that could gain only speed", "mm matmul cholesky_solve cross maximum minimum where masked_fill", kInTorch,
      kNotTimed}},
    {{"activations, mul and div", "tanh gelu silu softplus mul div", kRouted, 0.76, kBetterGradient}},
    {{"polygamma and i0 of halves", "polygamma i0", kInTorch, kNotTimed, kBetterGradient},
     [](const Operand& x) { return x.element_size == 2; }},
    {{"other elementwise calls", "", kRouted, kNotTimed, kBetterGradient}},
};

thread_local const Row* first_met = nullptr;
std::atomic<bool> routes_all = false;

bool is_routed(const std::string& op, const Settings& settings, const Operand& x) {
  static const auto* rows_of = [] {
    auto* all = new std::unordered_map<std::string, std::vector<const Row*>>;
    for (const Row& row : kRows) {
      std::istringstream words(row.ops);
      for (std::string word; words >> word;) (*all)[word].push_back(&row);
    }
    return all;
  }();
  const Row* chosen = &kRows.back();
  if (const auto named = rows_of->find(op); named != rows_of->end()) {
    const auto fits = std::ranges::find_if(named->second, [&](const Row* row) { return !row->holds || row->holds(x); });
    if (fits != named->second.end()) chosen = *fits;
  }
  if (!first_met) first_met = chosen;
  return chosen->is_routed || settings.is_named || (settings.is_exact && op.ends_with("softmax")) || routes_all;
}

}  // namespace on_gpu

bool is_routed_on_gpu(const Route& route, const Settings& settings, Arguments arguments) {
  const auto number = [](const c10::SymInt& size) { return size.maybe_as_int().value_or(on_gpu::kSymbolic); };
  const Tensor& x = std::ranges::find_if(arguments, &IValue::isTensor)->toTensor();
  on_gpu::Operand operand{number(x.sym_numel()), x.element_size()};
  const IValue given = route.is_pointwise ? IValue() : stabilize::argument_named(route.aten, arguments, "dim");
  if (const int64_t dim = given.isInt() ? given.toInt() : -1; dim >= -x.dim() && dim < x.dim())
    operand.length = number(x.sym_size(dim)), operand.is_last = dim == -1 || dim == x.dim() - 1;
  return on_gpu::is_routed(table().ops[route.op].name, settings, operand);
}

bool is_routed_on_device(bool is_cuda, const std::string& op, int64_t elements) {
  return !(is_cuda || takes_all_devices_for_gpus) ||
         on_gpu::is_routed(op, settings_in_force(), {elements < 0 ? on_gpu::kSymbolic : elements});
}

std::vector<GpuClass> gpu_classes() { return {on_gpu::kRows.begin(), on_gpu::kRows.end()}; }

std::optional<GpuClass> take_gpu_class() {
  const GpuClass* met = std::exchange(on_gpu::first_met, nullptr);
  return met ? std::optional(*met) : std::nullopt;
}

void override_gpu_classes(bool routes_all, bool holds_for_all_devices) {
  on_gpu::routes_all = routes_all, takes_all_devices_for_gpus = holds_for_all_devices;
}

}  // namespace gradops::ops::patch
