// Converts whole buffers between float32 and the 16-bit types. Compiled once for each instruction set.
#include "backends/cpu/halves.h"

#include <cstring>

namespace gradops::backends::cpu::GRADOPS_TARGET {
namespace {

template <class FromVector, auto kConvert, class From, class To> void convert(const From* from, To* to, int64_t count) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; i += kFloatLanes) {
    FromVector x;
    std::memcpy(&x, from + i, sizeof x);
    const auto y = kConvert(x);
    std::memcpy(to + i, &y, sizeof y);
  }
}

}  // namespace

constinit const HalfConversions kFloat16{convert<Halves, from_float16>, convert<Floats, to_float16>};
constinit const HalfConversions kBFloat16{convert<Halves, from_bfloat16>, convert<Floats, to_bfloat16>};

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
