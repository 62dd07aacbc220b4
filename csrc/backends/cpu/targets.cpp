#include "backends/cpu/targets.h"

#include <atomic>
#include <stdexcept>

namespace gradops::backends::cpu {
namespace {

#define GRADOPS_FAMILY_KERNELS(family) family(),
#define GRADOPS_ADD_TARGET(target)                                                                                    \
  {                                                                                                                   \
    using namespace target;                                                                                           \
    targets.push_back({#target, pointwise::joined({GRADOPS_FOR_EACH_FAMILY(GRADOPS_FAMILY_KERNELS)}), kFloat16,       \
                       kBFloat16, kRowCopies, kSums, run_matrices, run_rows, run_pairs, run_instructions, find_roots, \
                       target::has_magnitude, target::list_magnitudes, kProducts});                                   \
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

}  // namespace

bool is_light(pointwise::KernelId id) { return available_targets()[0].rules[id.rule].is_light; }

const std::vector<Target>& available_targets() { return all_targets(); }

void add_target(const Target& target) { all_targets().push_back(target); }

const Target& current_target() { return available_targets()[current_index]; }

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
