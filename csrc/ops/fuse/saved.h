// A fused run saves inputs that torch's ops would not have saved, so the function may go on to overwrite them.
#pragma once

#include <torch/csrc/autograd/edge.h>

#include "ops/core/op.h"

namespace gradops::ops::fuse {

// A tensor with the memory and the version counter of x, and this history.
Tensor alias_of(const Tensor& x, const torch::autograd::Edge& edge);

class SavedInputs {
 public:
  // Gives the tensor for a node to save in place of x.
  Tensor add(const Tensor& x, const torch::autograd::Edge& edge);
  // Gives those that lie in this memory a copy of it.
  void copy_those_in(const c10::Storage& storage);
  bool is_empty() const { return all_.empty(); }
  void clear() { all_.clear(); }

 private:
  struct Entry {
    const c10::StorageImpl* storage;
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> alias;
  };
  c10::SmallVector<Entry, 4> all_;
};

}  // namespace gradops::ops::fuse
