// Lists of algorithms. Each header in an algorithms/ folder ends in its own, and the build joins them.
#pragma once

#include <type_traits>

namespace gradops::kernels {

template <class... Algorithms> struct List {
  template <class... More> constexpr List<Algorithms..., More...> operator+(List<More...>) const { return {}; }

  // A plan names its algorithm by this number.
  template <class Wanted> static constexpr int index_of() {
    static_assert((std::is_same_v<Wanted, Algorithms> || ...), "name the algorithm in the list at the end of its file");
    int index = 0;
    (void)((std::is_same_v<Wanted, Algorithms> || (++index, false)) || ...);
    return index;
  }

  // Calls Launch::run<Algorithm>(arguments...) for the algorithm with that number.
  template <class Launch, class... Arguments> static void launch(int index, const Arguments&... arguments) {
    (void)((index-- == 0 && (Launch::template run<Algorithms>(arguments...), true)) || ...);
  }
};

}  // namespace gradops::kernels
