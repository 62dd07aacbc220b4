// What the ops that run a graph in a loop share.
#pragma once

#include <mutex>

#include "kernels/loops/plan.h"
#include "ops/graph/stage.h"
#include "ops/pointwise/graph_op.h"

namespace gradops::ops::loops {

using graph::Graph;
using kernels::pointwise::Program;
using pointwise::GraphOp;

// The stages of a step, in the form that each kind of device takes.
struct Compiled {
  Compiled(const Graph& step, size_t states, bool is_whole);

  const graph::Stages stages;
  std::vector<std::unique_ptr<const Program>> owned;
  kernels::loops::LoopPrograms programs;
};

// Its operands are the inputs of its step. The operand in the place of a state is where that starts.
class LoopOp : public KernelOp {
 public:
  LoopOp(Op op, Derivative derivative, GraphOp::Pointer step, size_t states, Stack constants);

  const char* kind() const override { return "loops"; }
  void dispatch(Stack& stack, std::optional<c10::DispatchKeySet> below) const override;
  std::string identity() const override { return key; }
  bool hides_source() const override { return has_source_; }
  size_t weight() const { return 2 * step->weight() + 5 * sizeof(Program); }

  const Compiled& compiled(bool is_whole) const;
  // Tells the op of that name and those constants from every other.
  static std::string key_of(const char* name, Arguments constants);

  const GraphOp::Pointer step;
  const size_t states;
  const Stack constants;  // the last arguments of the schema
  const std::string key;
  const uint64_t serial;  // no other loop ever has it

 private:
  const bool has_source_;
  mutable std::once_flag is_compiled_[2];
  mutable std::optional<Compiled> compiled_[2];
};

}  // namespace gradops::ops::loops
