// Validates attention calls and hands them to the stream's back end.
#pragma once

#include "core/stream.h"

namespace flashattn {

flashattn_plan plan_attention(flashattn_stream& stream, const flashattn_attention_args& args);

void run_attention(flashattn_stream& stream, const flashattn_attention_args& args,
                   Workspace workspace);

}  // namespace flashattn
