// softmax, log_softmax and cross-entropy. docs/ops.md has the formulas.
#pragma once

#include "kernels/rows/exponentials.h"

namespace gradops::kernels::rows {

// Returns a function from an entry to its softmax probability ("share"). In a fully masked row all are 0.
template <class V, RowIo Io> GRADOPS_INLINE auto shares_of(Io& io) {
  Exponentials<V> sum(io);
  const auto term = sum.add_up_and_keep(io);
  sum.drop_if_masked();
  return [=](Entry<V> at) { return sum.share_of(at.first, term(at)); };
}

struct Softmax : LongFormula {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    io.map([share_of = shares_of<V>(io)](Entry<V> at) { return values(share_of(at)); });
  }
};

// p (grad - p . grad), with grad shifted to 0 at a dominant p. The second row is grad.
template <class V, class Io, class ShareOf> GRADOPS_INLINE void write_softmax_gradient(Io& io, ShareOf share_of) {
  const auto sums = fold<Sum>(io, [=](Entry<V> at) {
    const V p = share_of(at), minor = select(p > kDominant, 0, p);
    return values(select(p > kDominant, at.second, 0), chain(at.second, minor), minor);
  });
  const V shift = sums.at[0], mean = sums.at[1] - chain(shift, sums.at[2]);
  io.map([=](Entry<V> at) { return values(chain((at.second - shift) - mean, share_of(at))); });
}

// Takes the output and grad.
struct SoftmaxBackward {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    write_softmax_gradient<V>(io, [](Entry<V> at) { return at.first; });
  }
};

// Takes x and grad, and recomputes the softmax, since a half-precision output is too inaccurate.
struct SoftmaxOfHalvesBackward {
  GRADOPS_ROW_ALGORITHM run(Io& io) { write_softmax_gradient<V>(io, shares_of<V>(io)); }
};

// torch's formula, in which 1 - p inherits the rounding error of the output.
struct SoftmaxFromOutputBackward {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const V mean = fold<Sum>(io, [](V p, V grad) { return values(chain(grad, p)); }).at[0];
    io.map([=](V p, V grad) { return values(chain(grad - mean, p)); });
  }
};

// inf for a masked row, which makes all its logarithms -inf.
template <class V> GRADOPS_INLINE V log_of_divisor(const Exponentials<V>& sum) {
  return select(sum.is_masked(), math::kInfinity, sum.log_of_sum());
}

struct LogSoftmax : LongFormula {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    Exponentials<V> sum(io);
    sum.add_up(io);
    const V minus_logarithm = 0 - log_of_divisor(sum);
    io.map([=](V x) { return values(minus_logarithm - sum.gap_to(x)); });
  }
};

// g - p sum(g), for the g that `grad_of` gives. At a unique maximum, 1 - p comes from `excess`, to avoid cancellation.
template <class V, class Io, class GradOf> GRADOPS_INLINE void write_log_softmax_gradient(Io& io, GradOf grad_of) {
  Exponentials<V> sum(io);
  const auto term = sum.kept_terms(io);
  const auto sums = sum.template add_up<true>(io, [grad_of, top = sum.top](Entry<V> at) {
    return values(select(at.first != top, grad_of(at), 0), select(at.first != top, 0, grad_of(at)));
  });
  sum.drop_if_masked();
  const auto is_lone = sum.excess < 1;
  const V total = sums.at[2] + sums.at[3], taken = chain(select(is_lone, sums.at[2], total), sum.share_of_top());
  const V kept = select(sum.is_masked(), 0, select(is_lone, sum.excess * sum.share_of_top(), 1));
  io.map([=](Entry<V> at) {
    const V grad = grad_of(at);
    return values(select(at.first == sum.top, grad * kept - taken, grad - chain(total, term(at) * sum.over_sum)));
  });
}

// Takes x and grad.
struct LogSoftmaxBackward {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    write_log_softmax_gradient<V>(io, [](Entry<V> at) { return at.second; });
  }
};

// Takes the output y and grad, as torch does. For a dominant p, -expm1(y) gives 1 - p to full precision.
struct LogSoftmaxFromOutputBackward {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    constexpr double kLogOfDominant = -0.2876820724517809;
    const auto sums = fold<Sum>(io, [](V y, V grad) {
      const auto dominant = y > kLogOfDominant;
      return values(grad, select(dominant, 0, grad), select(dominant, y, 0), select(y == -math::kInfinity, 0, 1));
    });
    const V kept = select(sums.at[3] == 0, 0, 1), rest = -math::expm1_moderate(sums.at[2]);
    io.map([=](V y, V grad) {
      const auto dominant = y > kLogOfDominant;
      const V taken = chain(select(dominant, sums.at[1], sums.at[0]), math::decay(y).value());
      return values(grad * select(dominant, rest, kept) - taken);
    });
  }
};

// number(0) is a row's label, and option(0) the label to ignore. One that is out of range gives NaN.
template <class V> struct Label {
  V index;
  typename V::Mask is_ignored, is_valid;

  template <RowIo Io>
  GRADOPS_INLINE explicit Label(Io& io)
      : index(io.number(0)),
        is_ignored(index == io.option(0)),
        is_valid((index >= 0) & (index < static_cast<double>(io.length()))) {}

  GRADOPS_INLINE V checked(V x) const { return select(is_ignored, 0, select(is_valid, x, math::kNan)); }
};

// -log_softmax(x)[label]
struct LabelLoss : LongFormula {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const Label<V> label(io);
    const auto largest = fold<Max>(
        io, [=](Entry<V> at) { return values(at.first, select(at.index == label.index, at.first, -math::kInfinity)); });
    Exponentials<V> sum(largest.at[0]);
    sum.add_up(io);
    io.store(label.checked(sum.gap_to(largest.at[1]) + log_of_divisor(sum)), 0);
  }
};

// Takes x, label and grad. At the maximum, 1 - p comes from `excess`. Any other p is at most 1/2, so nothing cancels.
struct LabelLossBackward : LongFormula {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const Label<V> label(io);
    Exponentials<V> sum(io);
    const auto term = sum.add_up_and_keep(io);
    const V grad = label.checked(io.number(1)) * select(sum.is_masked(), 0, 1),
            of_top = -sum.excess * sum.share_of_top();
    io.map([=](Entry<V> at) {
      const V p = sum.share_of(at.first, term(at));
      return values(chain(grad, select(at.index == label.index, select(at.first == sum.top, of_top, p - 1), p)));
    });
  }
};

// A long row takes one pass in each direction. Its exponentials are scaled by the label's entry, which is known before
// the pass, and not by the maximum. A row with an entry too far above that one is *far*, and takes the passes above.
template <class V> struct LabelEntry : Label<V> {
  // Lifted's range, in float32, then has room for 2^24 terms of exp(kReach), and for one of exp(-104), the least float.
  static constexpr double kHeadroom = math::by_type<V>(24, 0), kReach = math::by_type<V>(48, 600);
  V own;

  template <RowIo Io> GRADOPS_INLINE explicit LabelEntry(Io& io) : Label<V>(io) {
    const V place = select(this->is_valid, this->index, 0);
    if constexpr (requires { io.element(place); }) {
      own = io.element(place);
    } else {
      own = fold<Max>(io, [=](Entry<V> at) {
              return values(select(at.index == place, at.first, -math::kInfinity));
            }).at[0];
    }
  }

  template <RowIo Io> GRADOPS_INLINE static V top_where(typename V::Mask is_far, Io& io) {
    return io.template fold<Max>(is_far, [](V x) { return values(x); }).at[0];
  }
};

// Gives the loss, and the odds against the label. Those are NaN for a far row.
struct LongLabelLoss {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const LabelEntry<V> label(io);
    const Lifted<V> lifted(label.own + label.kHeadroom);
    const auto rest = fold<Sum>(io, [lifted, index = label.index, limit = label.own + label.kReach](Entry<V> at) {
      return values(
          select(at.index == index, 0, select(at.first <= limit, lifted.below_top(at.first), math::kInfinity)));
    });
    const V odds = rest.at[0] / lifted.below_top(label.own);
    const auto is_far = ~((odds < math::kInfinity) & (abs(label.own) < 0x1p16));  // or the limit would be rounded
    Exponentials<V> sum(label.top_where(is_far, io));
    sum.add_up_where(io, is_far);
    io.store(label.checked(select(is_far, sum.gap_to(label.own) + log_of_divisor(sum), math::log1p(odds))), 0);
    io.store(select(is_far, math::kNan, odds), 1);
  }
};

// Takes x, label, grad and the odds.
struct LongLabelLossBackward {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const LabelEntry<V> label(io);
    const V odds = io.number(2);
    const auto is_far = odds != odds;
    Exponentials<V> sum(select(is_far, label.top_where(is_far, io), label.own + label.kHeadroom));
    sum.add_up_where(io, is_far);
    const V over_sum = select(is_far, sum.over_sum, 1 / (sum.lifted.below_top(label.own) * (1 + odds)));
    const V of_top = select(is_far, sum.share_of_top(), sum.lifted.of_top * over_sum);
    const V if_far = select(label.own == sum.top, -sum.excess * of_top, sum.lifted.below_top(label.own) * over_sum - 1);
    const V of_label = select(is_far, if_far, -odds / (1 + odds));
    const V grad = label.checked(io.number(1)) * select(is_far & sum.is_masked(), 0, 1);
    io.map([=, lifted = sum.lifted, top = sum.top, index = label.index](Entry<V> at) {
      const V p = select(at.first == top, of_top, lifted.below_top(at.first) * over_sum);
      return values(chain(grad, select(at.index == index, of_label, p)));
    });
  }
};

// The coefficient of a class in a loss with label smoothing, class weights or soft targets. The rows after x are the
// targets and the class weights. Options 1 to 3 are the factor of the target, the mass added to every class, and the
// mass added to the label's class. If option 3 is 0, the label adds nothing.
template <class V> struct Mixture : Label<V> {
  V of_target, of_all, of_label;

  template <RowIo Io>
  GRADOPS_INLINE explicit Mixture(Io& io)
      : Label<V>(io), of_target(io.option(1)), of_all(io.option(2)), of_label(io.option(3)) {}

  GRADOPS_INLINE V operator()(Entry<V> at) const {
    return at.third * (chain(of_target, at.second) + of_all + select(at.index == this->index, of_label, 0));
  }
};

// -sum(mixture log_softmax(x))
struct MixedLoss {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const Mixture<V> mixture(io);
    Exponentials<V> sum(io);
    const auto sums = sum.template add_up<false>(
        io, [=](Entry<V> at) { return values(chain(mixture(at), sum.gap_to(at.first)), mixture(at)); });
    io.store(mixture.checked(sums.at[2] + chain(sums.at[3], log_of_divisor(sum))), 0);
  }
};

struct MixedLossBackward {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const Mixture<V> mixture(io);
    const V grad = -mixture.checked(io.number(1));
    write_log_softmax_gradient<V>(io, [=](Entry<V> at) { return chain(grad, mixture(at)); });
  }
};

using softmax_algorithms = List<Softmax, SoftmaxBackward, SoftmaxOfHalvesBackward, SoftmaxFromOutputBackward,
                                LogSoftmax, LogSoftmaxBackward, LogSoftmaxFromOutputBackward, LabelLoss,
                                LabelLossBackward, LongLabelLoss, LongLabelLossBackward, MixedLoss, MixedLossBackward>;

}  // namespace gradops::kernels::rows
