// Validates backward calls and hands them to the stream's back end.
#pragma once

#include "core/stream.h"

namespace flashattn {

flashattn_plan plan_backward(flashattn_stream& stream, const flashattn_backward_args& args);

void run_backward(flashattn_stream& stream, const flashattn_backward_args& args,
                  Workspace workspace);

}  // namespace flashattn
