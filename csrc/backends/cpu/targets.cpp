#include "backends/cpu/targets.h"

#include <algorithm>
#include <atomic>
#include <span>
#include <stdexcept>

namespace gradops::backends::cpu {
namespace {

#define GRADOPS_FAMILY_KERNELS(family) family(),
#define GRADOPS_ADD_TARGET(target)                                        \
  {                                                                       \
    using namespace target;                                               \
    targets.push_back({#target,                                           \
                       {GRADOPS_FOR_EACH_FAMILY(GRADOPS_FAMILY_KERNELS)}, \
                       kFloat16,                                          \
                       kBFloat16,                                         \
                       kRowCopies,                                        \
                       kSums,                                             \
                       run_matrices,                                      \
                       run_rows,                                          \
                       run_pairs,                                         \
                       formula_kernel});                                  \
  }

std::vector<Target> detect_targets() {
  std::vector<Target> targets;
  // __builtin_cpu_supports also asks whether the operating system saves the registers. Every CPU with AVX2 and FMA has
  // F16C, and every one with AVX-512 has all three.
#ifdef GRADOPS_WITH_avx512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl"))
    GRADOPS_ADD_TARGET(avx512)
#endif
#ifdef GRADOPS_WITH_avx2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) GRADOPS_ADD_TARGET(avx2)
#endif
#ifdef GRADOPS_WITH_portable
  GRADOPS_ADD_TARGET(portable)
#endif
  return targets;
}

std::vector<Target>& all_targets() {
  static std::vector<Target> targets = detect_targets();
  return targets;
}

std::atomic<size_t> current_index = 0;

// Intel's first CPUs with AVX-512, which lack VBMI, lower their clock for half a millisecond after each use of it.
bool is_slowed_by_avx512() {
#if defined(GRADOPS_WITH_avx512) && defined(GRADOPS_WITH_avx2)
  return available_targets()[0].name == "avx512" && !__builtin_cpu_supports("avx512vbmi");
#else
  return false;
#endif
}

}  // namespace

bool is_light(pointwise::KernelId id) { return available_targets()[0].families[id.family][id.rule].is_light; }

const std::vector<Target>& available_targets() { return all_targets(); }

void add_target(const Target& target) { all_targets().push_back(target); }

const Target& current_target() { return available_targets()[current_index]; }

const Target& target_for(const PointwisePlan& plan) {
  static const bool is_slowed = is_slowed_by_avx512();
  if (!is_slowed || current_index != 0) return current_target();
  // On so few elements the wider registers save under a microsecond, and the lower clock costs the model over ten.
  if (plan.count <= 2048) return available_targets()[1];
  if (kernels::is_half(plan.output_type)) return current_target();
  const bool suits_avx2 = plan.program ? std::ranges::all_of(std::span(plan.program->steps, plan.program->step_count),
                                                             is_light, &pointwise::Program::Step::kernel)
                                       : is_light(plan.kernel);
  return available_targets()[suits_avx2];
}

void use_target(const std::string& name) {
  std::string choices;
  for (size_t i = 0; i < available_targets().size(); ++i) {
    if (available_targets()[i].name == name) {
      current_index = i;
      return;
    }
    choices += (i ? ", " : "") + available_targets()[i].name;
  }
  throw std::invalid_argument("this CPU has no instruction set '" + name + "'; it can run " + choices);
}

}  // namespace gradops::backends::cpu
