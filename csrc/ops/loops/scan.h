// `_scan(Tensor[] inputs, float[] numbers, str graph, str roles, int dims_after_time, bool reverse) -> Tensor[]`.
//
// The graph is one step. It has a letter in `roles` for each input. Its first outputs are the next states, and the op
// returns the last ones in their places. It stacks each other output, or sums it over the times if that has a Sum.
#pragma once

#include "ops/loops/loop_op.h"

namespace gradops::ops::loops {

enum Role : char {
  kState = 's',  // the states come first
  kKeptState =
      'k',          // its value before each step is one more result, after those of the graph. A gradient may read that
  kSequence = 'x',  // it has a dimension for the time
  kConstant = 'c',
};

class ScanOp final : public LoopOp {
 public:
  using Pointer = std::shared_ptr<const ScanOp>;

  static Pointer of(const GraphOp& step, std::string roles, int64_t dims_after_time, bool is_reversed);
  explicit ScanOp(Stack constants);

  c10::SymDimVector broadcast_shape(size_t operand, Arguments arguments) const override;
  Layouts lay_out(const Call& call) const override;
  void run(const Call& call, Tensors& results) const override;

  const std::string& roles;
  const int64_t dims_after_time;
  const bool is_reversed;

 private:
  ScanOp(const GraphOp::Pointer& step, const Stack& constants);
  c10::SymInt length_of(const Call& call) const;
};

}  // namespace gradops::ops::loops
