// Validates the calls that summarise and select blocks of keys, and hands them to the stream's back
// end.
#pragma once

#include "core/stream.h"

namespace flashattn {

flashattn_plan plan_summarize(flashattn_stream& stream, const flashattn_summarize_args& args);

void run_summarize(flashattn_stream& stream, const flashattn_summarize_args& args,
                   Workspace workspace);

flashattn_plan plan_select(flashattn_stream& stream, const flashattn_select_args& args);

void run_select(flashattn_stream& stream, const flashattn_select_args& args, Workspace workspace);

}  // namespace flashattn
