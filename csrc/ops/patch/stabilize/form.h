// What a result remembers of how it was made, so that a later op can compute a whole formula in a stable way.
#pragma once

#include "ops/patch/stabilize/provenance.h"

namespace gradops::ops::stabilize {

// The tensor is scale f(argument) + offset, for the f that its kind names. The argument has the tensor's shape, so
// indexing and reshaping pass on to it.
enum class Kind {
  // These are never negative, and their logarithms are known.
  kExp,
  kPositive,           // e^argument too, but the program did not call exp on it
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
  kDeterminant,  // its argument is the matrix, so indexing and reshaping do not carry over

  kTanh,
  kTanhSquared,
  kErf,
  kCos,
  kSin,
  kLog,
  kStableLog,  // a logarithm that was rewritten
  kCosine,     // of two vectors. The argument is their angle
  kSquare,
  kSquares,      // a sum of squares. The argument is its square root
  kNorm,         // the square root of such a sum. The argument is the sum
  kInverseNorm,  // has no argument, only total->share
  kLeftVectors,  // of an SVD, whose matrix is the argument
  kRightVectors,
};

// Marks a form as a row total (a sum of exponentials, or a norm), so that x / total can be rewritten.
struct Total {
  Lazy share;               // x / total: the softmax, or the unit vector
  c10::SymDimVector sizes;  // the shape of the total, with keepdim
  c10::SymDimVector whole;  // the shape of `share`
};

struct Form {
  Kind kind;
  Lazy argument;
  std::optional<TensorIdentity> identity;  // of the source tensor, for formulas that use it twice
  double scale = 1, offset = 0;
  Lazy components;  // of a sum of squares: the terms before squaring, stacked along a new last dimension
  std::shared_ptr<const Total> total;
  bool is_transposed = false;
  std::shared_ptr<const Provenance> provenance;

  bool is_plain(Kind wanted) const { return kind == wanted && offset == 0; }
  bool is_positive() const { return kind <= Kind::kVersine && scale > 0 && offset >= 0; }
};

// Set while this code calls ops itself, so that those calls are not followed.
inline thread_local bool is_busy = false;

// Whether broadcasting `total` lines each of its entries up with the row that it was reduced from.
bool is_aligned(const Form& form, const Tensor& total);

// A tensor may fit several formulas. The first form that completes one is taken.
using Forms = c10::SmallVector<Form, 1>;

// The forms of x that are still valid. They live as long as the tensor, and shallow copies do not get them.
c10::ArrayRef<Form> forms_of(const Tensor& x);
void remember(const Tensor& x, const std::shared_ptr<Mark>& mark, Forms forms, int depth, bool is_ordinary);

// The length of the chain of tensors that x keeps alive, each held by the forms of the next.
int depth_of(const Tensor& x);

TensorIdentity identity_of(const Tensor& x);
// Records that x is a multiple of the tensor that `identity` names, without keeping that tensor alive.
void remember_multiple(const Tensor& x, TensorIdentity identity);
TensorIdentity new_identity();
// The same as comparing their identities, with a fast path for unrelated tensors.
bool same_value(const Tensor& a, const Tensor& b);

}  // namespace gradops::ops::stabilize
