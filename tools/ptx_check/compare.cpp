// Runs both compilers' probes of one family. It prints a line for each that differs, and then how many there are.
#include <algorithm>
#include <cstring>
#include <iostream>
#include <sstream>
#include <string>

#include "inputs.h"
#include "probes.h"
#include "ptx_probes.h"

namespace gradops::ptx_check {
namespace {

constexpr int kTrials = 20000, kTrialsOfLongRule = 2000;

template <class T> bool same(T a, T b) { return std::memcmp(&a, &b, sizeof a) == 0 || (a != a && b != b); }

template <class T> std::string listed(const T* numbers, int count) {
  std::ostringstream text;
  text.precision(std::numeric_limits<T>::max_digits10);
  for (int k = 0; k < count; ++k) text << (k ? ", " : "") << numbers[k];
  return "(" + text.str() + ")";
}

// Empty if there is none.
template <class T> std::string difference_in(const Probe& cpu, const PtxProbe& ptx) {
  const int trials = cpu.stands_alone ? kTrialsOfLongRule : kTrials;
  Inputs<T> source;
  int count = 0;
  std::string first;
  for (int trial = 0; trial < trials; ++trial) {
    T inputs[rules::kMostInputs] = {}, expected[rules::kMostOutputs] = {}, got[rules::kMostOutputs] = {};
    double parameters[rules::kMostParameters] = {};
    source.draw(cpu, inputs, parameters);
    cpu.run(inputs, parameters, expected);
    void* arguments[] = {inputs, parameters, got};
    ptx.run(&arguments[0], &arguments[1], &arguments[2]);
    if (std::equal(got, got + cpu.output_count, expected, same<T>) || count++) continue;
    first = "inputs " + listed(inputs, cpu.input_count);
    if (const int given = cpu.info->parameter_count()) first += " and parameters " + listed(parameters, given);
    first +=
        " give " + listed(expected, cpu.output_count) + " on the CPU, " + listed(got, cpu.output_count) + " in PTX";
  }
  return count ? std::to_string(count) + " of " + std::to_string(trials) + " trials; " + first : "";
}

std::string difference(const Probe& cpu, const PtxProbe& ptx) {
  if (cpu.precision == kernels::kInteger) return difference_in<int64_t>(cpu, ptx);
  return cpu.precision == kernels::kDouble ? difference_in<double>(cpu, ptx) : difference_in<float>(cpu, ptx);
}

std::string title(const Probe& probe) {
  std::string text =
      std::string(probe.info->name) + (probe.grad_mask == rules::kForward ? ", forward" : ", backward in");
  for (int k = 0; k < rules::kMostOperands; ++k) {
    if (probe.grad_mask >> k & 1) text += std::string(" ") + probe.info->operands[k];
  }
  constexpr const char* kNames[kernels::kPrecisions] = {"float32", "float64", "int64", "half"};
  return text + ", " + kNames[probe.precision];
}

void compare_all() {
  // The compilers may even disagree about which kernels there are.
  std::vector<PtxProbe> unmatched(ptx_probes, ptx_probes + ptx_probe_count);
  const std::vector<Probe> probes = cpu_probes();
  for (const Probe& cpu : probes) {
    const auto ptx = std::ranges::find_if(unmatched, [&](const PtxProbe& other) {
      return other.rule == cpu.rule && other.grad_mask == cpu.grad_mask && other.precision == cpu.precision;
    });
    const std::string found = ptx == unmatched.end() ? "nvcc has no such kernel" : difference(cpu, *ptx);
    if (!found.empty()) std::cout << title(cpu) << ": " << found << "\n";
    if (ptx != unmatched.end()) unmatched.erase(ptx);
  }
  for (const PtxProbe& ptx : unmatched) {
    std::cout << "rule " << ptx.rule << ", pass " << ptx.grad_mask << ", precision " << ptx.precision
              << ": only nvcc has this kernel\n";
  }
  std::cout << probes.size() + unmatched.size() << "\n";
}

}  // namespace
}  // namespace gradops::ptx_check

int main() { gradops::ptx_check::compare_all(); }
