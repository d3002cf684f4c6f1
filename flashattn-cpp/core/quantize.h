// Validates calls of the quantiser and hands them to the stream's back end.
#pragma once

#include "core/stream.h"

namespace flashattn {

flashattn_plan plan_quantize(flashattn_stream& stream, const flashattn_quantize_args& args);

void run_quantize(flashattn_stream& stream, const flashattn_quantize_args& args,
                  Workspace workspace);

}  // namespace flashattn
