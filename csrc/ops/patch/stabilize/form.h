// What a result remembers of how it was made, so that a later op can compute a whole formula in a stable way.
#pragma once

#include "ops/patch/stabilize/provenance.h"

namespace gradops::ops::stabilize {

// The tensor is scale f(argument) + offset, for the f that its kind names. The argument has the tensor's shape, so
// indexing and reshaping pass on to it.
enum class Kind {
  // These are never negative, and their logarithms are known.
  kExp,
  kPositive,           // e^argument too, but not as written
  kSizeOfDeterminant,  // likewise
  kSigmoid,
  kCosh,
  kSechSquared,
  kNdtr,
  kErfc,
  kVersine,  // 1 - cos
  // These have a logarithm only where they are positive.
  kOneMinusExp,
  kOnePlus,
  kDeterminant,  // its argument is the matrix, so nothing passes on to it

  kTanh,
  kTanhSquared,
  kErf,
  kCos,
  kSin,
  kLog,
  kStableLog,  // one that was rewritten
  kCosine,     // of two vectors. The argument is their angle
  kSquare,
  kSquares,      // their sum. The argument is its root
  kNorm,         // the root of such a sum, which is the argument
  kInverseNorm,  // has only a share
  kLeftVectors,  // of an SVD, whose matrix is the argument
  kRightVectors,
};

// How one tensor compares with the total of its rows, which is a sum of exponentials or a norm.
struct Total {
  Lazy share;               // softmax, or the unit vector
  c10::SymDimVector sizes;  // those of the total, if it keeps its dimensions
  c10::SymDimVector whole;  // those of the share
};

struct Form {
  Kind kind;
  Lazy argument;
  std::optional<TensorIdentity> identity;  // the tensor that it is a function of, where an identity needs that twice
  double scale = 1, offset = 0;
  Lazy components;  // of squares: along one more dimension at the end
  std::shared_ptr<const Total> total;
  bool is_transposed = false;
  std::shared_ptr<const Provenance> provenance;

  bool is_plain(Kind wanted) const { return kind == wanted && offset == 0; }
  bool is_positive() const { return kind <= Kind::kVersine && scale > 0 && offset >= 0; }
};

// Set within the calls that the formulas make themselves.
inline thread_local bool is_busy = false;

// Whether each number of a total meets the row that it came from.
bool is_aligned(const Form& form, const Tensor& total);

// A tensor may fit several formulas. The first form that completes one is taken.
using Forms = c10::SmallVector<Form, 1>;

// Those that still hold. They live as long as the tensor, and no copy of it has them.
c10::ArrayRef<Form> forms_of(const Tensor& x);
void remember(const Tensor& x, const std::shared_ptr<Mark>& mark, Forms forms, int depth, bool is_ordinary);

// How many tensors lie in a chain behind this one, each held by the next one's forms.
int depth_of(const Tensor& x);

TensorIdentity identity_of(const Tensor& x);
// x is this multiple of another tensor, which it does not hold.
void remember_multiple(const Tensor& x, TensorIdentity identity);
TensorIdentity new_identity();
// The same as comparing their identitys, but quick to say no.
bool same_value(const Tensor& a, const Tensor& b);

}  // namespace gradops::ops::stabilize
