// What each instruction set's translation units export. They include no torch header, and so compile quickly.
#pragma once

#include "backends/backend.h"
#include "families.h"

namespace gradops::backends::cpu {

// A multiple of every instruction set's lanes.
constexpr int64_t kGroup = 32;

// What a kernel of floats or doubles loads at a time divides this.
constexpr int64_t kRowUnit = 16;

// Asks for bytes that a loop will reach later. For a short loop, the hardware does not look far enough ahead.
template <int kBytes> [[gnu::always_inline]] static inline void fetch_ahead(const void* at) {
#pragma GCC unroll 4
  for (int line = 0; line < kBytes; line += 64) __builtin_prefetch(static_cast<const char*>(at) + 2048 + line);
}

// Smaller tensors are often in the cache, where fetch_ahead costs up to a tenth of the time.
template <class T> bool is_large(const PointwisePlan& plan) {
  return plan.count * sizeof(T) * (plan.input_count + plan.output_count) >= 4 << 20;
}

// Contiguous data in the kernel's own type, or in `type` for a kernel of kHalf. `count` is a multiple of kGroup,
// and `row_length` of kRowUnit. A kernel of a light family also takes any number of rows that are longer than kRowUnit.
struct Span {
  int64_t count;
  const void* inputs[rules::kMostInputs];
  bool advances[rules::kMostInputs];  // if not, the input is kGroup copies of one number, never of 16 bits
  void* outputs[rules::kMostOutputs];
  const double* parameters;
  Type type;
  // Except for a kernel of kHalf or kInteger, the inputs may be rows with gaps of so many bytes between them.
  int64_t row_length, gaps[rules::kMostInputs];  // the length is 0 for no rows
  bool is_large;                                 // the tensors are unlikely to be in the cache
};

using Kernel = void (*)(const Span&);

// One input of a Span.
struct Source {
  const char* first;
  bool advances;
  int64_t gap = 0;
};

// Byte i of a program's slot is at first + (i & mask). The mask is 0 for kGroup copies of one number.
struct SlotAddress {
  char* first;
  int64_t mask;
};

// Consecutive instructions of a program, on `count` elements. That is a multiple of kGroup.
struct Instructions {
  const pointwise::Program::Step *begin, *end;
  const SlotAddress* slots;
  std::span<const uint8_t> fetched;  // the slots for fetch_ahead
  int64_t count;
  // For a scan: they run so many times, from the byte `at` on, and each time a row of `count` elements later. That
  // count may be any, and they may write up to kGroup elements past a row.
  int64_t times = 0, at = 0;
};

// Contiguous conversions of a 16-bit type, for a multiple of one register of floats.
struct HalfConversions {
  void (*widen)(const uint16_t* from, float* to, int64_t count);
  void (*narrow)(const float* from, uint16_t* to, int64_t count);
};

// Rows of elements of `size` bytes. Offsets and steps are in bytes too.
struct StridedRows {
  char* first;
  const char* end;  // of the tensor: reading up to here is safe
  const int64_t* offsets;
  int64_t count, length, step, size;
};

// What `gather` may write beyond the rows.
constexpr int64_t kSlack = 64;

// Between such rows and a buffer that holds them one after another.
struct RowCopies {
  void (*gather)(const StridedRows& from, char* to);
  void (*scatter)(const char* from, const StridedRows& to);
};

// How many terms of each sum `add_floats` takes fastest.
constexpr int64_t kLayersTogether = 4;

// Sums in double. Their order depends on the arguments alone, and not on the instruction set.
struct Sums {
  // Adds term i to sum i % period.
  void (*add_floats)(const float* terms, int64_t count, double* sums, int64_t period);
  // Each term goes to a sum of its own, and `errors` collects the rounding errors.
  void (*add_doubles)(const double* terms, double* sums, double* errors, int64_t count);
  // Sums an array of the shape (outer, length, inner) over its middle, in place, into one of (outer, inner).
  void (*fold)(double* array, int64_t outer, int64_t length, int64_t inner);
  // What fold would give for floats of the shape (rows, length, 1).
  template <class T> using SumRows = void (*)(const T* terms, double* sums, int64_t rows, int64_t length);
  std::pair<SumRows<float>, SumRows<double>> sum_rows;
};

// Buffers of `count` lanes, which is under 64 times kGroup, and a multiple of it. The bounds are in a and b, and the
// roots end up in x.
struct RootTile {
  void *x, *fx, *a, *b, *room;  // the room holds two more buffers
  int64_t count;
  void (*evaluate)(void* context, int64_t begin, int64_t end);  // computes fx from x
  void* context;
};

struct RowSchedule {
  bool along;  // the lanes hold neighbouring elements of one long row
  // Calls task(context, i) for each i under `count`, on many threads. Null if the threads share the rows instead.
  void (*share)(int64_t count, void* context, void (*task)(void* context, int64_t i));
};

#define GRADOPS_DECLARE_FAMILY(family) pointwise::FamilyKernels<Kernel> family();
#define GRADOPS_DECLARE_TARGET(target)                                           \
  namespace target {                                                             \
  GRADOPS_FOR_EACH_FAMILY(GRADOPS_DECLARE_FAMILY)                                \
  void run_matrices(const MatrixPlan&, int64_t begin, int64_t end);              \
  void run_rows(const RowPlan&, const RowSchedule&, int64_t begin, int64_t end); \
  void run_pairs(const PairPlan&, int64_t begin, int64_t end);                   \
  void run_instructions(const Instructions&, bool is_double);                    \
  void find_roots(const RootTile&, bool is_double);                              \
  extern const RowCopies kRowCopies;                                             \
  extern const Sums kSums;                                                       \
  extern const HalfConversions kFloat16, kBFloat16;                              \
  }
GRADOPS_DECLARE_TARGET(portable)
GRADOPS_DECLARE_TARGET(avx2)
GRADOPS_DECLARE_TARGET(avx512)
#undef GRADOPS_DECLARE_TARGET
#undef GRADOPS_DECLARE_FAMILY

}  // namespace gradops::backends::cpu
