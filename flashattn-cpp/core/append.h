// Validates appends and hands them to the stream's back end.
#pragma once

#include "core/stream.h"

namespace flashattn {

flashattn_plan plan_append(flashattn_stream& stream, const flashattn_append_args& args);

void run_append(flashattn_stream& stream, const flashattn_append_args& args, Workspace workspace);

}  // namespace flashattn
