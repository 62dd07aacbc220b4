#pragma once

#include "ops/fuse/recorder.h"

namespace gradops::ops::fuse {

// Runs the recorder's tape, and fills its pending tensors. With `as_written`, it runs each call on its own.
void execute(Recorder& recorder, std::string_view cause, bool as_written);

}  // namespace gradops::ops::fuse
