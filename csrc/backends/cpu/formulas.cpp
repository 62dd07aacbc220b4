// Makes a loop from the text of each common formula, at compile time. Compiled once for each instruction set.
#include <algorithm>
#include <array>

#include "all_rules.h"
#include "backends/cpu/kernels.h"
#include "compiled/step.h"
#include "kernels/pointwise/common_formulas.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {
namespace {

using std::string_view;

// Empty beyond the last.
constexpr string_view field(string_view text, string_view separator, int k) {
  const size_t end = text.find(separator);
  if (k == 0) return text.substr(0, end);
  return end == text.npos ? "" : field(text.substr(end + separator.size()), separator, k - 1);
}

// Such as -0.5 or $3. It is correctly rounded, since the digits fit a double.
constexpr double number_in(string_view word) {
  double digits = 0, unit = 1;
  for (const char letter : word) digits = letter >= '0' && letter <= '9' ? 10 * digits + (letter - '0') : digits;
  if (word.find_first_not_of("$-.0123456789") != word.npos || digits >= 0x1p53) throw "not a short plain number";
  for (size_t k = 0; k < field(word, ".", 1).size(); ++k) unit *= 10;
  return (word[0] == '-' ? -digits : digits) / unit;
}

template <class... A, class... B> rules::Family<A..., B...> operator+(rules::Family<A...>, rules::Family<B...>) {
  return {};
}
#define GRADOPS_ADD_FAMILY(name) +rules::name()
using AllRules = decltype(rules::Family<>() GRADOPS_FOR_EACH_FAMILY(GRADOPS_ADD_FAMILY));

template <class... Rules> constexpr int place_of(string_view name, rules::Family<Rules...>) {
  const string_view names[] = {Rules::info.name...};
  return std::ranges::find(names, name) - names;
}

template <int kCount, class Visit> GRADOPS_INLINE void for_each_index(Visit visit) {
  [&]<int... k>(std::integer_sequence<int, k...>)
      GRADOPS_LAMBDA { (visit(std::integral_constant<int, k>()), ...); }(std::make_integer_sequence<int, kCount>());
}

// The parts of a text are the count of inputs, the steps, and the outputs.
template <int kFormula> struct CommonFormula {
  static constexpr string_view kText = pointwise::kCommonFormulas[kFormula];
  static constexpr string_view part(int n) { return field(kText, "; ", n); }
  static constexpr string_view word(int n, int k) { return field(part(n), " ", k); }
  static constexpr int kInputs = number_in(part(0)), kSteps = std::ranges::count(kText, ';') - 1;
  static constexpr int kOutputs = std::ranges::count(part(kSteps + 1), '$');

  template <int kPart, int kWord, class V> GRADOPS_INLINE static V argument(const V* values) {
    constexpr double number = number_in(word(kPart, kWord));
    if constexpr (word(kPart, kWord)[0] == '$') {
      return values[int(number)];
    } else {
      return number;
    }
  }

  template <int kPart, class V> GRADOPS_INLINE static V step(const V* values) {
    using Rule = compiled::RuleAt<AllRules, place_of(word(kPart, 0), AllRules())>;
    static_assert(!rules::kHasWideParameter<Rule>);
    constexpr int count = std::ranges::count(part(kPart), ' ') - 1, grad_mask = number_in(word(kPart, 1));
    V arguments[count];
    for_each_index<count>([&](auto k) GRADOPS_LAMBDA { arguments[k] = argument<kPart, 2 + k>(values); });
    return compiled::step<Rule, grad_mask>(arguments);
  }

  template <class T> static void loop(const Source* inputs, char* const* outputs, int64_t count) {
    // The steps keep so many numbers that more registers would not fit.
    using V = math::Number<T, std::min(math::kRegistersPerNumber, 2)>;
    const T* from[kInputs];
    T* to[kOutputs];
    int64_t steps[kInputs];
    for_each_index<kInputs>([&](auto k) GRADOPS_LAMBDA {
      from[k] = reinterpret_cast<const T*>(inputs[k].first), steps[k] = inputs[k].advances ? V::lanes : 0;
    });
    for_each_index<kOutputs>([&](auto k) GRADOPS_LAMBDA { to[k] = reinterpret_cast<T*>(outputs[k]); });
    for (int64_t i = 0; i < count; i += V::lanes) {
      V values[kInputs + kSteps];
      for_each_index<kInputs>([&](auto k) GRADOPS_LAMBDA {
        fetch_ahead<sizeof(V)>(from[k]);
        values[k] = V::load(std::exchange(from[k], from[k] + steps[k]));
      });
      for_each_index<kSteps>([&](auto k) GRADOPS_LAMBDA { values[kInputs + k] = step<1 + k>(values); });
      for_each_index<kOutputs>([&](auto k) GRADOPS_LAMBDA {
        fetch_ahead<sizeof(V)>(to[k] + i);
        argument<kSteps + 1, 1 + k>(values).store(to[k] + i);
      });
    }
  }
};

template <class T, size_t... kFormula> constexpr auto loops_of(std::index_sequence<kFormula...>) {
  return std::array<FormulaKernel, sizeof...(kFormula)>{CommonFormula<kFormula>::template loop<T>...};
}

}  // namespace

FormulaKernel formula_kernel(int formula, bool is_double) {
  constexpr std::make_index_sequence<std::size(pointwise::kCommonFormulas)> all;
  return (is_double ? loops_of<double>(all) : loops_of<float>(all))[formula];
}

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
