// What a tensor remembers of the call that made it, so that a later call can see a whole formula.
#pragma once

#include <torch/csrc/autograd/edge.h>

#include "ops/core/op.h"

namespace gradops::ops::stabilize {

using torch::autograd::Edge;

// Set while this code calls ops itself, so that those calls are not followed.
inline thread_local bool is_busy = false;

class Busy {
 public:
  explicit Busy(bool holds = true) : before_(std::exchange(is_busy, is_busy || holds)) {}
  Busy(const Busy&) = delete;
  ~Busy() { is_busy = before_; }

 private:
  bool before_;
};

// An operand as a call got it. It holds the memory and the history, but not the tensor: that would keep the tensor's
// own record and its Python object alive, and torch counts the references to a parameter.
class Held {
 public:
  Held() = default;
  explicit Held(const Tensor& x);

  // Whether the numbers are still there, as far as can be told without computing.
  bool is_intact() const;
  // With the operand's history. Only if it is intact.
  Tensor tensor() const;
  // Whether the model has let go of the memory.
  bool is_private() const;
  // As tensor(), with numbers that no model can overwrite. It is a copy, unless they are private.
  Tensor private_tensor() const;
  // Whether both have the same numbers and derivatives. Two equal views also do, though their histories differ.
  bool is_same(const Held& other) const;
  bool shares(const c10::StorageImpl* storage) const;

  // Those of its elements. 0 if nothing is held.
  size_t bytes() const { return parts_ ? parts_->bytes : 0; }
  void release() { parts_.reset(); }

  Edge edge;

 private:
  // Apart, since a record outlives them.
  struct Parts {
    uint64_t first_bytes() const;

    c10::VariableVersion counter;
    uint32_t version = 0;
    size_t bytes = 0;
    Tensor whole;  // in place of the rest, for a wrapper or a tensor with a tangent
    c10::Storage storage;
    c10::impl::SizesAndStrides shape;
    int64_t offset = 0;
    caffe2::TypeMeta type;
    uint64_t fingerprint = 0;
    Tensor copy;  // for all formulas that take the operand
    bool is_private = false;
  };
  std::unique_ptr<Parts> parts_;
};

struct Reading;
class Record;
using RecordPointer = c10::intrusive_ptr<Record>;

// A tensor among a call's arguments. It may be held, have a record, or both.
struct Operand {
  size_t position;
  enum Kind : uint8_t { kDifferentiable, kConstant, kBool } kind;
  RecordPointer origin;
  Held held;
};

// It lives in its tensor's BackendMeta, which torch reserves for other devices than the CPU and CUDA.
class Record final : public c10::BackendMeta {
 public:
  Record(const c10::OperatorHandle& op, const Reading& reading, bool is_direct);
  ~Record() override { release_resources(); }
  void release_resources() override;  // a weak reference may delay the destructor

  // Whether the tensor's numbers may have changed since the call.
  bool was_overwritten() const { return is_exposed_ || (counter_.enabled() && counter_.current_version() != version_); }
  // Whether it still has all the operands that it needs.
  bool is_alive() const;
  // Whether torch's op has saved its operands for the backward pass, so that no model may overwrite them.
  bool has_saved() const;
  // Attaches it to the call's result.
  void describe(const Tensor& x);

  const c10::OperatorHandle op;
  const Reading* reading;
  bool is_direct;  // the formula began with a call of gradops' own op, and is followed even without a patch
  c10::SmallVector<IValue, 3> arguments;  // with None for each operand, and a double for a tensor that acts as a number
  c10::SmallVector<Operand, 2> operands;
  // For recover.h, on a GPU. They are let go with the operands.
  Held result;
  mutable Tensor recovered;
  bool is_last = false;  // of a formula that is being rescued. Such a record holds all its operands
  size_t output = 0;
  int64_t rank = 0;  // of the first operand
  // Of a move: 1 if it only changes the batch of a tensor of matrices, -1 if it transposes them, and else 0.
  int matrix_change = 0;
  uint64_t serial = 0;  // the same for the outputs of one call
  int size = 1;         // in calls
  // Whether a function such as exp is among the calls. If not, they are only products and sums with numbers.
  bool has_function = false;
  bool has_unsummed_function = false;  // only such a one can cancel against an addend
  uint64_t hash = 0;                   // of the formula, whatever its tensors
  uint64_t born = ~uint64_t{0};        // when the oldest operand that it needs was held
  Edge edge;                           // of the result
  at::ScalarType type = at::kDouble;   // likewise

 private:
  friend Record* record_of(const Tensor& x);
  friend void note_write(const Tensor& x);
  c10::intrusive_ptr<BackendMeta> clone(const c10::intrusive_ptr<BackendMeta>&) const override;

  c10::VariableVersion counter_{c10::VariableVersion::DISABLED};
  uint32_t version_ = 0;
  const c10::StorageImpl* storage_ = nullptr;
  const void* thread_ = nullptr;
  size_t saving_hooks_ = 0;
  bool required_grad_ = false, had_grad_mode_ = false;
  mutable bool is_exposed_ = false;  // to writes that no version counts
};

// Null if x has none, or if that no longer describes it.
Record* record_of(const Tensor& x);

// Tells this thread's records of a write to the memory of x that no version counts.
void note_write(const Tensor& x);

// While there are none, calls are followed only under a patch.
inline std::atomic<int64_t> direct_records = 0;

}  // namespace gradops::ops::stabilize
