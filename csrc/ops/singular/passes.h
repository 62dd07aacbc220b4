// What a lasting source needs to know of whole backward passes. No op tells of their start, so Python does.
#pragma once

#include "ops/singular/node_kinds.h"

namespace gradops::ops::singular {

// The module sets these.
struct Interpreter {
  void (*report_passes)();         // from now on, with begin_pass and end_pass
  bool (*has_unpack_hook)(Node&);  // on a saved tensor of torch's node
};
inline Interpreter interpreter;

// The lasting ones, and the sources that a pass may make so.
inline std::atomic<int64_t> watches_for_passes = 0;
// Call it once a pass may matter. Most programs never get there.
void listen_to_passes();
// False if the next pass need not be reported.
bool awaits_pass();

// Watches all that follows a lasting source on the way to the roots. A gradient may be undefined.
void begin_pass(c10::ArrayRef<Edge> roots, c10::ArrayRef<Tensor> grads, bool creates_graph, bool has_inner_inputs);
void end_pass(bool creates_graph);

// Whether the node gets a gradient in the running pass from a node that should have a Watch, and has none.
bool precedes_unwatched(const Node& node);

// A call within the forward pass of a custom Function may have met a singular entry.
void note_hidden_source();

}  // namespace gradops::ops::singular
