// Runs elementwise kernels for check_accuracy.py, which is a process of another architecture. A request is a line of
// text and then the inputs. The answer is a byte that says whether there is such a kernel, and then its output.
#include <cstdio>
#include <map>
#include <string>
#include <vector>

#include "backends/cpu/kernels.h"

using namespace gradops;
using namespace gradops::backends::cpu;

int main() {
#define GRADOPS_FAMILY(name) {#name, portable::name()},
  const std::map<std::string, backends::pointwise::FamilyKernels<Kernel>> families{
      GRADOPS_FOR_EACH_FAMILY(GRADOPS_FAMILY)};
  char family[64];
  int rule, grad_mask, size, is_bfloat16, inputs;
  long count;
  double parameters[2];
  while (std::scanf("%63s %d %d %d %d %d %ld %lf %lf%*c", family, &rule, &grad_mask, &size, &is_bfloat16, &inputs,
                    &count, parameters, parameters + 1) == 9) {
    std::vector<char> data((inputs + 1) * count * size);
    if (std::fread(data.data(), count * size, inputs, stdin) != size_t(inputs)) return 1;
    Span span{.count = count, .outputs = {&data[inputs * count * size]}, .parameters = parameters};
    span.type = is_bfloat16 ? kernels::Type::kBFloat16 : kernels::Type::kFloat16;
    for (int k = 0; k < inputs; ++k) span.inputs[k] = &data[k * count * size], span.advances[k] = true;
    const auto precision = size == 8 ? kernels::kDouble : size == 4 ? kernels::kSingle : kernels::kHalf;
    const Kernel kernel = families.at(family)[rule].at(precision, grad_mask);
    std::putchar(kernel != nullptr);
    if (kernel) {
      kernel(span);
      std::fwrite(span.outputs[0], size, count, stdout);
    }
    std::fflush(stdout);
  }
}
